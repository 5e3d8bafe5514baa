//! A save that may still be in flight.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::catalog::Checkpoint;
use crate::util::error::{Error, Result};
use crate::util::parallel::POLL;
use crate::util::process::lock;
use crate::util::system::process_id;
use crate::util::watch::Watcher;

/// A save that may still be in flight. Clones refer to the same save.
#[derive(Clone)]
pub struct Pending {
    shared: Arc<PendingState>,
}

pub(super) struct PendingState {
    pid: u32,
    outcome: OnceLock<Result<Checkpoint>>,
    /// Warnings wait here for the next caller, since a watcher is called only on the caller's thread.
    warnings: Mutex<Vec<String>>,
    finished: Condvar,
    failure_was_seen: AtomicBool,
}

impl Watcher for PendingState {
    fn warning(&self, message: &str) {
        lock(&self.warnings).push(message.into());
    }

    fn is_in_background(&self) -> bool {
        true
    }
}

impl Pending {
    pub(super) fn new() -> Self {
        let shared = PendingState {
            pid: process_id(),
            outcome: OnceLock::new(),
            warnings: Mutex::default(),
            finished: Condvar::new(),
            failure_was_seen: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared) }
    }

    pub(super) fn watcher(&self) -> Arc<dyn Watcher> {
        self.shared.clone()
    }

    pub(super) fn finish(&self, outcome: Result<Checkpoint>) {
        let _guard = lock(&self.shared.warnings);
        let _ = self.shared.outcome.set(outcome);
        self.shared.finished.notify_all();
    }

    pub(super) fn has_warnings(&self) -> bool {
        !lock(&self.shared.warnings).is_empty()
    }

    pub(super) fn is_torn(&self) -> bool {
        self.shared.outcome.get().is_some_and(|outcome| outcome.as_ref().is_err_and(Error::is_torn))
    }

    /// Whether the save has ended, with success or failure.
    pub fn done(&self) -> bool {
        self.shared.outcome.get().is_some()
    }

    /// Waits until the checkpoint is durable, or returns `None` after `timeout`. An interruption leaves the save running.
    pub fn result(&self, timeout: Option<Duration>, watcher: &dyn Watcher) -> Result<Option<Checkpoint>> {
        let outcome = self.wait(timeout, watcher)?.cloned().transpose();
        outcome.inspect_err(|_| self.shared.failure_was_seen.store(true, Ordering::Relaxed))
    }

    pub(super) fn wait(&self, timeout: Option<Duration>, watcher: &dyn Watcher) -> Result<Option<&Result<Checkpoint>>> {
        let shared = &*self.shared;
        if shared.pid != process_id() {
            let forked = || Error::conflict("this save belongs to the parent process").hint("wait for it there");
            return shared.outcome.get().map(Some).ok_or_else(forked);
        }
        let started = Instant::now();
        loop {
            let left = timeout.map_or(POLL, |timeout| timeout.saturating_sub(started.elapsed()).min(POLL));
            let waited = shared.finished.wait_timeout_while(lock(&shared.warnings), left, |_| !self.done());
            let (warnings, outcome) = {
                let mut warnings = waited.unwrap_or_else(PoisonError::into_inner).0;
                (std::mem::take(&mut *warnings), shared.outcome.get())
            };
            warnings.iter().for_each(|warning| watcher.warning(warning));
            if outcome.is_some() || left.is_zero() {
                return Ok(outcome);
            }
            if watcher.interrupted() {
                return Err(Error::interrupted());
            }
        }
    }

    /// Marks the failure as reported, and returns whether this is the first time.
    pub(super) fn is_new(&self) -> bool {
        !self.shared.failure_was_seen.swap(true, Ordering::Relaxed)
    }
}
