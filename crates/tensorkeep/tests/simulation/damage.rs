//! Bit flips, truncations and deletions in every kind of stored object.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensorkeep::{Error, ErrorKind, Id, Store};

use crate::content::Recipe;
use crate::memory::{Fate, Memory};
use crate::oracle::Oracle;
use crate::random::Random;
use crate::starts::{self, Start};
use crate::{each_seed, share};

const KINDS: [&str; 7] = ["packs/", "packs/", "packs/", "manifests/", "log/", "summaries/", "tensorkeep.json"];

/// Returns the key of the object, and whether it is still there.
fn harm(memory: &Memory, random: &mut Random) -> (String, bool) {
    let (objects, kind) = (&mut memory.shelf().objects, *random.pick(&KINDS));
    let key = random.pick(&Vec::from_iter(objects.keys().filter(|key| key.starts_with(kind)).cloned())).clone();
    let bytes = Arc::make_mut(objects.get_mut(&key).unwrap());
    // Without its final newline, the marker says the same.
    let place = random.below(bytes.len() - usize::from(key.ends_with(".json")));
    match random.below(5) {
        0 => _ = objects.remove(&key),
        1 => bytes.truncate(place),
        _ => bytes[place] ^= 1 << random.below(8),
    }
    let is_there = objects.contains_key(&key);
    (key, is_there)
}

/// The paths that cannot be read in each checkpoint that does not load: none if it does not even open.
fn unreadable(store: &Store, oracle: &Oracle) -> BTreeMap<Id, Vec<String>> {
    let expect = |error: Error| assert!(matches!(error.kind(), ErrorKind::Damaged | ErrorKind::NotFound), "{error:?}");
    let broken = |(id, recipe): &(Id, Recipe)| {
        let Ok(reader) = store.reader(&id.to_string()).map_err(expect) else { return Some((*id, Vec::new())) };
        assert_eq!(Recipe::stated_by(&reader), *recipe);
        let fails = |&tensor: &usize| recipe.read_tensor(&reader, tensor).map_err(expect).is_err();
        let paths: Vec<_> = (0..recipe.0.len()).filter(fails).map(|tensor| format!("w/{tensor}")).collect();
        (!paths.is_empty()).then_some((*id, paths))
    };
    oracle.promises().kept.iter().filter_map(broken).collect()
}

fn check_verify(memory: &Memory, broken: &BTreeMap<Id, Vec<String>>, (key, is_there): (String, bool)) {
    let report = memory.open().verify().unwrap();
    let is_needless = key.starts_with("summaries") && (!is_there || key.ends_with("reserve"));
    let was_last =
        !is_there && key.starts_with("log") && memory.shelf().objects.range(key.clone().."m".into()).count() == 0;
    assert!(is_needless || was_last || report.problems.len() + report.notes.len() > 0, "{key} went unnoticed");
    // Of a checkpoint whose entry is lost, not even the id is known.
    if !key.starts_with("log") {
        let paths = |id| report.tensors.get(&id).cloned().unwrap_or_default();
        assert_eq!(BTreeMap::from_iter(report.damaged.iter().map(|one| (one.id, paths(one.id)))), *broken, "{key}");
    }
}

/// Damage must not spread, neither to a new save nor through clean-up. A save of the same bytes heals it for good.
fn work_on(memory: &Memory, oracle: &Oracle, random: &mut Random) {
    let (store, mut again) = (memory.open(), Vec::new());
    for (_, recipe) in oracle.promises().kept.iter().filter(|_| random.one_in(2)) {
        again.push(recipe.save(&store, "again").unwrap().id.to_string());
        assert_eq!(Recipe::read(&memory.open().reader("again").unwrap()).unwrap(), *recipe);
    }
    let before = unreadable(&memory.open(), oracle);
    let refused = |error: Error| assert!(error.is_damage(), "{error:?}");
    let _ = store.remove(&again).map_err(refused);
    let _ = store.gc().map_err(refused);
    let _ = store.compact(false).map_err(refused);
    assert_eq!(unreadable(&memory.open(), oracle), before);
}

fn check_repair(Start { memory, oracle }: &Start, mirror: &Memory) {
    let before = memory.shelf().objects.clone();
    let repaired = memory.open().repair(Some(&mirror.open()), false).unwrap();
    assert!(repaired.ok, "{repaired:?}");
    for (key, bytes) in before.iter().filter(|(key, _)| key.contains('/') && !key.starts_with("summaries")) {
        assert_eq!(memory.shelf().objects.get(key), Some(bytes), "the repair destroyed {key}");
    }
    oracle.check_fully(memory);
}

#[test]
fn no_value_is_wrong_and_verify_and_repair_are_exact() {
    let stores = [starts::aged(false), starts::aged(true)];
    let count = each_seed(share(120, 10_000), |seed| {
        let (whole, mut random) = (&stores[usize::from(seed % 8 == 0)], Random(seed));
        let start = whole.copy();
        let harmed = harm(&start.memory, &mut random);
        // A flip can make the marker name a newer format. The error then says what to do.
        if let Err(error) = start.memory.gated(|_, _| Fate::Done) {
            assert!(error.hint_text().unwrap().contains("delete it"), "{error:?}");
            start.memory.shelf().objects.remove("tensorkeep.json");
        }
        let broken = unreadable(&start.memory.open(), &start.oracle);
        check_verify(&start.memory.copy(), &broken, harmed);
        if random.one_in(2) {
            work_on(&start.memory, &start.oracle, &mut random);
        }
        check_repair(&start, &whole.memory);
        u64::from(!broken.is_empty())
    });
    assert!(count > 30);
    println!("{} cases of damage, of which {count} cost a checkpoint until the repair", share(120, 10_000));
}
