//! Races that random schedules are too unlikely to meet.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::content::Recipe;
use crate::memory::Fate;
use crate::oracle::Oracle;
use crate::starts::Start;
use crate::work::{Process, Work};

/// Makes a base of version 2, which the first compaction means to turn into a difference.
fn overtake(Start { memory, oracle }: &Start) {
    let (store, kept) = (memory.open(), oracle.promises().kept.clone());
    for (id, _) in &kept[..2] {
        oracle.release(*id);
        store.remove(&[id.to_string()]).unwrap();
    }
    for recipe in [4, 2, 5].map(|version| Recipe::of(&[version])) {
        oracle.acknowledge(recipe.save(&store, "b").unwrap().id, recipe);
    }
    store.compact(false).unwrap();
}

#[test]
fn a_compaction_is_overtaken_by_one_with_other_bases() {
    let whole = Start::default().saving("a", &[&[0], &[1], &[2], &[3]]);
    let is_reached = |&point: &usize| {
        let (start, calls) = (Arc::new(whole.copy()), Arc::new(AtomicUsize::new(0)));
        let (rival, counted) = (start.clone(), calls.clone());
        let store = start.memory.gated(move |_, _| {
            if counted.fetch_add(1, SeqCst) == point {
                overtake(&rival);
            }
            Fate::Done
        });
        store.unwrap().compact(false).unwrap();
        start.oracle.check_fully(&start.memory);
        calls.load(SeqCst) > point
    };
    assert!((0..).take_while(is_reached).count() > 20);
}

/// The other job takes every pack that no entry names, as it does in a bucket once the pack is an hour old.
#[test]
fn a_slow_save_to_a_bucket_commits_beside_a_job_that_keeps_cleaning_up() {
    let start = Start::default().saving("a", &[&[0]]);
    start.memory.shelf().is_bucket = true;
    let memory = start.memory.clone();
    let slow = start.memory.gated(move |kind, key| {
        if kind == "upload" && key.starts_with("manifests/") {
            assert!(Process::new(1, 1, &Oracle::default(), || Ok(memory.open())).perform(Work::Train));
        }
        Fate::Done
    });
    let recipe = Recipe::of(&[7, 8, 9]);
    start.oracle.acknowledge(recipe.save(&slow.unwrap(), "slow").unwrap().id, recipe);
    start.oracle.check_fully(&start.memory);
}
