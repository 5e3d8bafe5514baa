//! A failure, a lost reply and a crash at every call of every kind of work, and a second crash during the recovery.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorkeep::{Result, Store};

use crate::memory::{Fate, Memory};
use crate::starts::{self, Start};
use crate::work::{Process, WRITING, Work};
use crate::{each_seed, share};

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Once(Fate),
    /// Nothing more reaches the storage, not even tidying up.
    Crash,
}

/// Runs `work` with handles that meet `fault` at call `point`. Returns whether there were so many calls.
pub fn struck(
    memory: &Memory,
    fault: Fault,
    point: usize,
    work: impl FnOnce(&(dyn Fn() -> Result<Store> + Sync)),
) -> bool {
    let calls = Arc::new(AtomicUsize::new(0));
    work(&|| {
        let calls = calls.clone();
        memory.gated(move |_, _| match (calls.fetch_add(1, SeqCst), fault) {
            (call, Fault::Once(fate)) if call == point => fate,
            (call, Fault::Crash) if call >= point => Fate::Failed,
            _ => Fate::Done,
        })
    });
    calls.load(SeqCst) > point
}

pub fn perform(start: &Start, works: &[Work], fault: Fault, point: usize) -> bool {
    struck(&start.memory, fault, point, |open| {
        let mut process = Process::new(0, 7, &start.oracle, open);
        works.iter().for_each(|&work| _ = process.perform(work));
    })
}

/// Calls `case` with the points from `first` on, `stride` apart, until it returns `None`. Adds up the rest.
pub fn at_points(first: u64, stride: usize, case: impl FnMut(usize) -> Option<u64>) -> u64 {
    (first as usize % stride..).step_by(stride).map_while(case).sum()
}

#[test]
fn at_every_call() {
    let faults = [Fault::Once(Fate::Failed), Fault::Once(Fate::Unanswered), Fault::Once(Fate::Late), Fault::Crash];
    let mut cases = Vec::new();
    for (start, work) in starts::ALL.iter().flat_map(|start| WRITING.map(|work| (start, work))) {
        cases.extend(faults.map(|fault| (start, work, fault)));
    }
    let count = each_seed(cases.len() as u64, |seed| {
        let (start, work, fault) = cases[seed as usize];
        at_points(seed * 7, share(23, 1), |point| {
            let start = start.copy();
            perform(&start, &[work], fault, point).then(|| start.oracle.check_fully(&start.memory)).map(|()| 1)
        })
    });
    assert!(count > 300);
    println!("{count} faults");
}

#[test]
fn and_again_during_recovery() {
    let count = each_seed(WRITING.len() as u64, |seed| {
        let work = WRITING[seed as usize];
        at_points(seed + 9, share(29, 1), |first| {
            let crashed = starts::RICH.copy();
            let recover = |second| {
                let start = crashed.copy();
                let was_reached = perform(&start, &[work, Work::CleanUp], Fault::Crash, second);
                was_reached.then(|| start.oracle.check(&start.memory.open())).map(|()| 1)
            };
            perform(&crashed, &[work], Fault::Crash, first).then(|| at_points(first as u64, share(31, 1), recover))
        })
    });
    assert!(count > 50);
    println!("{count} pairs of crashes");
}

#[test]
fn a_repair_that_crashes_twice_still_ends_well() {
    let whole = starts::aged(false);
    let damaged = whole.copy();
    let mut shelf = damaged.memory.shelf();
    for directory in ["packs/", "log/000000000/000000000001"] {
        let key = shelf.objects.keys().find(|key| key.starts_with(directory)).unwrap().clone();
        shelf.objects.remove(&key);
    }
    drop(shelf);
    let repair = |start: &Start, point| {
        let work = |open: &(dyn Fn() -> Result<Store> + Sync)| {
            _ = open().and_then(|store| store.repair(Some(&whole.memory.open()), false));
        };
        struck(&start.memory, Fault::Crash, point, work)
    };
    let count = each_seed(2, |half| {
        at_points(half * share(20, 1), share(41, 2), |first| {
            let crashed = damaged.copy();
            let again = |second| {
                let start = crashed.copy();
                repair(&start, second).then(|| {
                    repair(&start, usize::MAX);
                    start.oracle.check_fully(&start.memory);
                    1
                })
            };
            repair(&crashed, first).then(|| at_points(first as u64, share(43, 5), again))
        })
    });
    assert!(count > 5);
    println!("{count} pairs of crashes in a repair");
}
