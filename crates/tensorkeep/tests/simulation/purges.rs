//! Scratch space that deletes every file which was old at the last save.

use tensorkeep::{Attempt, Details, Filter, Keep, Options, Result, Store};

use crate::content::Recipe;
use crate::faults::{Fault, at_points, perform};
use crate::memory::Memory;
use crate::starts::{self, Start};
use crate::work::{WRITING, Work};
use crate::{each_seed, share};

/// Most of it is frozen, and so shared with what is old.
fn recipe_at(step: u64) -> Recipe {
    Recipe::of(&[step as u8, 1, 2])
}

fn train(store: &Store, steps: u64) -> Result<()> {
    let attempt = Attempt::start(store, "run", Options { keep: Some(Keep::last(2)), ..Options::default() })?;
    if let Some(resumed) = attempt.resume(|reader| Recipe::read(&reader))? {
        assert!(resumed.skipped.is_empty());
        assert_eq!(resumed.loaded, recipe_at(attempt.step()?));
    }
    for step in (attempt.step()? + 1..).take(steps as usize) {
        let (state, mut bytes) = recipe_at(step).state();
        let details = attempt.plan_save(Details { step: Some(step), ..Details::default() })?.unwrap();
        attempt.save(&state, &mut bytes, details)?;
    }
    Ok(())
}

fn age(memory: &Memory) {
    let mut shelf = memory.shelf();
    shelf.old = Some(shelf.objects.keys().cloned().collect());
}

fn purge(memory: &Memory) {
    let mut shelf = memory.shelf();
    let old = shelf.old.replace(Default::default()).unwrap();
    shelf.objects.retain(|key, _| !old.contains(key));
}

fn aged(start: &Start) -> Start {
    let start = start.copy();
    train(&start.memory.open(), 3).unwrap();
    age(&start.memory);
    start
}

/// The run's newest is step `last`.
fn assert_goes_on(memory: &Memory, last: u64) {
    assert_eq!(memory.open().get("run").unwrap().step, Some(last));
    train(&memory.open(), 3).unwrap();
    let held = memory.open().checkpoints(&Filter { run: Some("run".into()), ..Filter::default() }).unwrap();
    assert_eq!(Vec::from_iter(held.iter().map(|checkpoint| checkpoint.step.unwrap())), [last + 3, last + 2]);
}

#[test]
fn the_newest_checkpoint_outlives_a_purge_whatever_crashed_before_or_after_its_save() {
    let count = each_seed(2 * WRITING.len() as u64, |seed| {
        let (start, work, crashes_first) = (aged(&starts::RICH), WRITING[seed as usize / 2], seed % 2 == 0);
        at_points(seed, share(17, 1), |point| {
            let start = start.copy();
            let mut was_reached = crashes_first && perform(&start, &[work], Fault::Crash, point);
            train(&start.memory.open(), 1).unwrap();
            was_reached |= !crashes_first && perform(&start, &[work, Work::CleanUp], Fault::Crash, point);
            purge(&start.memory);
            assert_goes_on(&start.memory, 4);
            was_reached.then_some(1)
        })
    });
    assert!(count > 30);
    println!("{count} purges");
}

#[test]
fn a_run_outlives_one_purge_after_another_and_its_space_comes_back() {
    let memory = aged(&Start::default()).memory;
    for round in 0..5 {
        train(&memory.open(), 1).unwrap();
        purge(&memory);
        assert_goes_on(&memory, 4 + 4 * round);
        let report = memory.open().verify().unwrap();
        assert!(report.ok, "{report:?}");
        assert_eq!(memory.shelf().objects.keys().filter(|key| key.starts_with("manifests/")).count(), 2);
        age(&memory);
    }
}

#[test]
fn missing_entries_are_damage_unless_a_sound_summary_covers_them_all() {
    let memory = aged(&Start::default()).memory;
    train(&memory.open(), 3).unwrap();
    purge(&memory);
    assert!(memory.open().verify().unwrap().ok);
    let keys = Vec::from_iter(memory.shelf().objects.keys().cloned());
    let entries = Vec::from_iter(keys.iter().filter(|key| key.starts_with("log/")));
    for lost in [entries[entries.len() - 2], keys.iter().find(|key| key.starts_with("summaries/catalog")).unwrap()] {
        let harmed = memory.copy();
        harmed.shelf().objects.remove(lost);
        assert!(!harmed.open().verify().unwrap().ok, "without {lost}");
        assert!(harmed.open().gc().unwrap_err().is_damage());
    }
}
