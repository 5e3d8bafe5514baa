//! A store that was copied without its log.

use std::collections::BTreeSet;

use tensorkeep::{Attempt, Details, Filter, Keep, Options, Result, Store};

use crate::content::Recipe;
use crate::faults::{Fault, at_points, struck};
use crate::starts::{self, Start};
use crate::{each_seed, share};

fn content_of(start: &Start) -> BTreeSet<String> {
    let is_content = |key: &&String| key.starts_with("packs/") || key.starts_with("manifests/");
    start.memory.shelf().objects.keys().filter(is_content).cloned().collect()
}

fn train(store: Store) -> Result<()> {
    let attempt = Attempt::start(&store, "new", Options { keep: Some(Keep::last(1)), ..Options::default() })?;
    for step in 0..2 {
        let (state, mut bytes) = Recipe::of(&[step, 1]).state();
        attempt.save(&state, &mut bytes, attempt.plan_save(Details::default())?.unwrap())?;
    }
    Ok(())
}

#[test]
fn nothing_is_deleted_and_a_repair_recovers_every_checkpoint() {
    let count = each_seed(starts::ALL.len() as u64 - 1, |seed| {
        let harmed = starts::ALL[seed as usize + 1].copy();
        harmed.memory.shelf().objects.retain(|key, _| !key.starts_with("log/"));
        at_points(seed, share(7, 1), |point| {
            let start = harmed.copy();
            let was_reached = struck(&start.memory, Fault::Crash, point, |open| _ = open().and_then(train));
            let store = start.memory.open();
            assert!(!store.verify().unwrap().ok);
            assert!(store.gc().unwrap_err().is_damage());
            assert!(content_of(&start).is_superset(&content_of(&harmed)));

            store.repair(None, false).unwrap();
            store.gc().unwrap();
            let held = store.checkpoints(&Filter::default()).unwrap();
            let read = |id: String| Recipe::read(&store.reader(&id).unwrap()).unwrap();
            let held = Vec::from_iter(held.iter().map(|checkpoint| read(checkpoint.id.to_string())));
            assert!(start.oracle.promises().kept.iter().all(|(_, recipe)| held.contains(recipe)));
            was_reached.then_some(1)
        })
    });
    assert!(count > 20);
    println!("{count} stores without a log");
}
