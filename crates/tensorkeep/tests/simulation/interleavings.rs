//! Writers, ranks, cleaners and readers in one store, with long pauses, crashes, lost replies and late deletes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::random::Random;
use crate::scheduler::Scheduler;
use crate::starts::{self, Start};
use crate::work::Process;
use crate::work::Work::{self, *};
use crate::{each_seed, share};

const ROLES: [&[Work]; 10] = [
    &[Save, Save, Drop],
    &[Save, Drop, CleanUp],
    &[Train],
    &[SaveFromRanks, Drop],
    &[CleanUp],
    &[CleanUp, Drop],
    &[Compact],
    &[Compact, Save, Drop, CleanUp],
    &[Load, Load, PushOut, Verify],
    &[PushIn, Repair, Load],
];

/// Returns how many calls it took.
fn run_schedule(seed: u64) -> u64 {
    let mut random = Random(seed);
    let Start { memory, oracle } = if seed % 50 == 49 { &starts::LARGE } else { random.pick(&*starts::ALL) }.copy();
    let count = 3 + random.below(3);
    let scheduler = Arc::new(Scheduler::new(memory.clone(), count, Random(random.next())));
    let play = |number: usize, role: &[Work], seed: u64| {
        let open = || {
            let scheduler = scheduler.clone();
            memory.gated(move |kind, key| scheduler.call(number, kind, key))
        };
        let mut process = Process::new(number, seed, &oracle, open);
        for _ in 0..if role == [Train] { 2 } else { 3 } {
            let work = *process.random.pick(role);
            if scheduler.begin(number, &format!("{work:?}")) || process.random.one_in(4) {
                process.restart();
            }
            process.perform(work);
        }
    };
    let passed = std::thread::scope(|scope| {
        let start = |number| {
            let (role, seed, play, scheduler) = (*random.pick(&ROLES), random.next(), &play, &scheduler);
            scope.spawn(move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| play(number, role, seed)));
                scheduler.end(number);
                outcome.is_ok()
            })
        };
        Vec::from_iter((0..count).map(start)).into_iter().all(|thread| thread.join().unwrap())
    });
    let trace = scheduler.trace();
    let passed = passed && catch_unwind(AssertUnwindSafe(|| oracle.check_fully(&memory))).is_ok();
    // Names are random and decide some orders, so a seed alone may not bring a failure back.
    assert!(passed, "the schedule was:\n{}", trace.join("\n"));
    trace.len() as u64
}

#[test]
fn every_acknowledged_checkpoint_loads_exactly() {
    let count = share(400, 100_000);
    println!("{count} schedules, {} calls", each_seed(count, run_schedule));
}
