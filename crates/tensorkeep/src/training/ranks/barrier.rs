//! Lets any rank request a tick at which all ranks meet and decide together. Other ticks exchange no messages.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use super::{Job, ProcessGroup};
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
use crate::util::parallel::POLL;
use crate::util::process::lock;
use crate::util::watch::Watcher;

/// How long messages that are on their way may still arrive, once a rank is gone.
const GRACE: Duration = Duration::from_secs(2);

/// A thread on each rank asks the others, many times a second, whether any wants to meet.
///
/// If one does, all ranks pause their ticks for a moment, and choose the first tick that no rank has passed.
pub(super) struct TickBarrier {
    group: Arc<dyn ProcessGroup>,
    state: Mutex<BarrierState>,
    changed: Condvar,
    spawned: Once,
}

#[derive(Default)]
struct BarrierState {
    ticks_passed: u64,
    chosen_ticks: BTreeSet<u64>,
    is_wanted: bool,
    /// No tick may pass while the ranks choose, since it could be the chosen one.
    is_choosing: bool,
    failure: Option<Error>,
    is_stopped: bool,
}

impl TickBarrier {
    pub fn new(group: Arc<dyn ProcessGroup>) -> Arc<Self> {
        Arc::new(Self { group, state: Mutex::default(), changed: Condvar::new(), spawned: Once::new() })
    }

    /// Returns whether all ranks meet at this tick. With `is_urgent` they do, unless a rank has passed it already.
    pub fn pass_tick(self: &Arc<Self>, is_wanted: bool, is_urgent: bool, watcher: &dyn Watcher) -> Result<bool> {
        let mut spawned = Ok(());
        self.spawned.call_once(|| {
            let barrier = self.clone();
            spawned = self.group.spawn(Job::new(true, move || barrier.poll()));
        });
        if let Err(error) = spawned {
            // The threads of the other ranks would wait for this one.
            lock(&self.state).failure = Some(error.clone());
            self.group.close();
            return Err(error);
        }
        let mut state = self.wait_while(watcher, |state| state.is_choosing)?;
        if (is_wanted || is_urgent) && state.chosen_ticks.is_empty() {
            state.is_wanted = true;
            self.changed.notify_all();
            if is_urgent {
                drop(state);
                state = self.wait_while(watcher, |state| state.is_choosing || state.chosen_ticks.is_empty())?;
                if let Some(failure) = state.failure.clone().filter(|_| state.chosen_ticks.is_empty()) {
                    return Err(failure);
                }
            }
        }
        state.ticks_passed += 1;
        let tick = state.ticks_passed;
        Ok(state.chosen_ticks.remove(&tick))
    }

    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.is_stopped = true;
        state.failure.get_or_insert_with(|| Error::new(ErrorKind::RankFailed, "this rank has left the others"));
        self.changed.notify_all();
    }

    /// Waits while `condition` holds, or until the polling thread has failed.
    fn wait_while(
        &self,
        watcher: &dyn Watcher,
        condition: impl Fn(&BarrierState) -> bool,
    ) -> Result<MutexGuard<'_, BarrierState>> {
        let goes_on = |state: &BarrierState| state.failure.is_none() && condition(state);
        loop {
            let state = self.wait_at_most(POLL, goes_on);
            if !goes_on(&state) {
                return Ok(state);
            }
            drop(state);
            if watcher.interrupted() {
                return Err(Error::interrupted());
            }
        }
    }

    fn wait_at_most(&self, limit: Duration, goes_on: impl Fn(&BarrierState) -> bool) -> MutexGuard<'_, BarrierState> {
        let waited = self.changed.wait_timeout_while(lock(&self.state), limit, |state| goes_on(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn poll(&self) {
        let Err(failure) = catch_panic(|| self.poll_until_stopped()) else { return };
        lock(&self.state).failure = Some(failure);
        self.changed.notify_all();
        // Only the neighbours of a lost rank notice the loss. Closing passes it on to the ranks that wait for them.
        drop(self.wait_at_most(GRACE, |state| !state.is_stopped));
        self.group.close();
    }

    fn poll_until_stopped(&self) -> Result<()> {
        let interval = Duration::from_millis(50 + self.group.size() as u64);
        loop {
            let state = self.wait_at_most(interval, |state| !state.is_wanted && !state.is_stopped);
            if state.is_stopped {
                return Ok(());
            }
            let is_wanted = state.is_wanted;
            drop(state);
            if self.group.maximum(is_wanted.into())? > 0 {
                self.choose_tick()?;
            }
        }
    }

    fn choose_tick(&self) -> Result<()> {
        let mut state = lock(&self.state);
        state.is_choosing = true;
        let next = state.ticks_passed + 1;
        drop(state);
        let chosen = self.group.maximum(next)?;
        let mut state = lock(&self.state);
        state.chosen_ticks.insert(chosen);
        (state.is_choosing, state.is_wanted) = (false, false);
        self.changed.notify_all();
        Ok(())
    }
}
