//! Faults, power cuts, interleavings and damage, by the thousand. `docs/internals/reliability.md` describes the method.

#![allow(clippy::expect_used, clippy::panic, clippy::print_stdout, clippy::unwrap_used)]

mod content;
mod damage;
mod faults;
mod file_systems;
mod forged;
mod forgery;
mod forks;
mod interleavings;
mod memory;
mod missing_log;
mod narrow;
mod network;
mod oracle;
#[cfg(target_os = "linux")]
mod power;
mod purges;
mod random;
mod ranks;
mod rivals;
mod scheduler;
mod starts;
mod travel;
mod work;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// `quick` in an ordinary test run, and `whole` with `TENSORKEEP_SOAK=1`.
fn share<T>(quick: T, whole: T) -> T {
    if std::env::var_os("TENSORKEEP_SOAK").is_some_and(|value| value == "1") { whole } else { quick }
}

/// Runs `case` with each seed below `count`, on all cores, until one fails. Returns the sum of what it returns.
fn each_seed(count: u64, case: impl Fn(u64) -> u64 + Sync) -> u64 {
    let (next, sum) = (AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&seed| seed < count) {
            let Ok(counted) = catch_unwind(AssertUnwindSafe(|| case(seed))) else {
                next.store(count, Relaxed);
                panic!("seed {seed} failed");
            };
            sum.fetch_add(counted, Relaxed);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    sum.into_inner()
}
