//! A fork while another thread is in the middle of a save.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use crate::content::Recipe;
use crate::memory::Fate;
use crate::starts::RICH;

/// Whether `work` returns `true` in a forked child, within some seconds.
fn in_child(work: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only `work`, and leaves without unwinding or running any destructor of the parent's.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(false);
            libc::_exit(i32::from(!worked));
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

#[test]
fn a_child_uses_its_parents_handle_whatever_that_was_doing() {
    for point in (1..).step_by(3) {
        let (start, calls, meeting) = (RICH.copy(), Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(2)));
        let (counted, stall) = (calls.clone(), meeting.clone());
        let gate = move |_: &str, _: &str| {
            if counted.fetch_add(1, SeqCst) == point {
                stall.wait();
                stall.wait();
            }
            Fate::Done
        };
        let store = start.memory.gated(gate).unwrap();
        let was_reached = std::thread::scope(|scope| {
            let saving = scope.spawn(|| Recipe::of(&[20]).save(&store, "parent").unwrap());
            while calls.load(SeqCst) <= point && !saving.is_finished() {
                std::thread::yield_now();
            }
            let was_reached = calls.load(SeqCst) > point;
            if was_reached {
                meeting.wait();
                let worked = in_child(|| store.get("b").is_ok());
                meeting.wait();
                assert!(worked, "the child hung or failed at call {point}");
            }
            was_reached
        });
        if !was_reached {
            return assert!(point > 20);
        }
    }
}
