//! The thread that keeps a mirror up to date, tries again while it is down, and lets others wait for it.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::sync::{MirrorSync, POINTS_INTERVAL, SyncOutcome, TrackedRules};
use crate::chunks::Context;
use crate::replication::Mirror;
use crate::training::attempt::AttemptWriter;
use crate::util::error::{Error, Result, catch_panic};
use crate::util::parallel::{POLL, new_thread, no_thread};
use crate::util::process::lock;
use crate::util::retry;
use crate::util::watch::Watcher;

/// The pauses between tries double from the first to the last. A new checkpoint ends a pause.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A wait gives up after this many failures, or after one that comes past the timeout. A storage retries too.
const TRIES: u32 = 3;
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a first tick waits to hear whether the mirror has the run already.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// How often the thread looks for what other processes have saved, pinned, registered or annotated.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// A handle to the thread, which ends when this is dropped. In a forked child every method does nothing.
pub(crate) struct MirrorWorker {
    pub mirror: Mirror,
    shared: Arc<WorkerState>,
}

/// The state that the thread shares with its callers.
pub(crate) struct WorkerState {
    pid: u32,
    state: Mutex<SyncStatus>,
    changed: Condvar,
}

#[derive(Default)]
struct SyncStatus {
    /// Requests are numbered. These are the last one that was made, the last that succeeded, and the last that failed.
    requested: u64,
    settled: u64,
    failed: u64,
    /// Why the mirror is behind, until a round succeeds.
    failure: Option<Error>,
    refusal: Option<Error>,
    refusal_was_seen: bool,
    /// Whether the thread must still check that the mirror does not have the run.
    is_run_unchecked: bool,
    warnings: Vec<String>,
    /// The warnings so far. Without this, each round would repeat them.
    warned: HashSet<String>,
    progress: Option<(&'static str, u64, u64)>,
    stopped: bool,
}

/// Queues what the thread reports until the next caller collects it.
impl Watcher for WorkerState {
    fn progress(&self, task: &'static str, done: u64, total: u64) {
        lock(&self.state).progress = Some((task, done, total));
    }

    fn warning(&self, message: &str) {
        let mut state = lock(&self.state);
        if state.warned.insert(message.into()) {
            state.warnings.push(message.into());
        }
    }

    fn interrupted(&self) -> bool {
        lock(&self.state).stopped
    }
}

impl WorkerState {
    fn state(&self) -> Option<MutexGuard<'_, SyncStatus>> {
        (self.pid == std::process::id()).then(|| lock(&self.state))
    }

    /// Says that there may be something new to send. Returns the number of this request.
    pub fn request_sync(&self) -> u64 {
        let Some(mut state) = self.state() else { return 0 };
        state.requested += 1;
        self.changed.notify_all();
        state.requested
    }

    fn work(&self, mut sync: MirrorSync, mirror: &Mirror) {
        let (mut tried, mut pause, mut failures) = (0, None, 0);
        loop {
            let timeout = pause.unwrap_or(POLL_INTERVAL);
            let is_idle = |state: &mut SyncStatus| state.requested == tried && !state.stopped;
            let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, is_idle);
            let state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let is_run_unchecked = state.is_run_unchecked;
            if state.stopped {
                return;
            }
            let was_requested = tried != state.requested;
            tried = state.requested;
            drop(state);
            if !was_requested && pause.is_none() && !sync.is_tracking() {
                // The next round does the same, and reports a failure.
                let _ = catch_panic(|| sync.update_while_idle());
                continue;
            }
            let outcome = catch_panic(|| {
                if is_run_unchecked {
                    return sync.check_run_is_new();
                }
                if was_requested {
                    sync.look_for_losses();
                }
                let outcome = sync.sync_once()?;
                sync.send_new_points(if was_requested { Duration::ZERO } else { POINTS_INTERVAL }).map(|()| outcome)
            });

            let mut state = lock(&self.state);
            failures = if outcome.is_err() { failures + 1 } else { 0 };
            match outcome {
                Ok(SyncOutcome::More) => {
                    state.is_run_unchecked &= !is_run_unchecked;
                    pause = Some(Duration::ZERO);
                }
                Ok(SyncOutcome::Settled) => {
                    (state.settled, pause) = (tried, None);
                    if state.failure.take().is_some() {
                        state.warnings.push(format!("the mirror {mirror} has caught up"));
                    }
                }
                Ok(SyncOutcome::Refused(error)) => (state.settled, state.refusal, pause) = (tried, Some(error), None),
                Err(error) => {
                    if state.failure.is_none() {
                        let cause = error.message();
                        state.warnings.push(format!(
                            "the mirror {mirror} is falling behind: {cause}\n\
                             hint: checkpoints are still saved locally, and the upload will be retried"
                        ));
                    }
                    (state.failed, state.failure) = (tried, Some(error));
                    pause = retry::pauses(FIRST_PAUSE, LONGEST_PAUSE).take(failures).last();
                }
            }
            self.changed.notify_all();
        }
    }
}

impl MirrorWorker {
    /// The thread does nothing until a sync is requested, which `writer` does after each save.
    pub fn start(
        local: &Context,
        mirror: Mirror,
        writer: &Arc<AttemptWriter>,
        rules: Option<TrackedRules>,
    ) -> Result<Self> {
        let shared =
            Arc::new(WorkerState { pid: std::process::id(), state: Mutex::default(), changed: Condvar::new() });
        let sync = MirrorSync::new(local.watched(shared.clone()), mirror.clone(), writer.clone(), rules);
        let (state, location) = (shared.clone(), mirror.clone());
        let thread = new_thread("tensorkeep-mirror")?;
        thread.spawn(move || state.work(sync, &location)).map_err(no_thread)?;
        writer.set_mirror_worker(shared.clone());
        let (local, late) = (local.clone(), mirror.clone());
        writer.recorder.set_mirror(move || late.open(&local));
        Ok(Self { mirror, shared })
    }

    pub fn request_sync(&self) {
        self.shared.request_sync();
    }

    pub fn has_warnings(&self) -> bool {
        self.shared.state().is_some_and(|state| !state.warnings.is_empty())
    }

    pub fn pass_on_warnings(&self, watcher: &dyn Watcher) {
        let warnings = self.shared.state().map(|mut state| std::mem::take(&mut state.warnings));
        warnings.iter().flatten().for_each(|warning| watcher.warning(warning));
    }

    /// Fails if the mirror has refused this attempt, because its run belongs to another.
    pub fn check_allowed(&self) -> Result<()> {
        let Some(mut state) = self.shared.state() else { return Ok(()) };
        state.refusal_was_seen = state.refusal.is_some();
        state.refusal.clone().map_or(Ok(()), Err)
    }

    /// Fails if the mirror has checkpoints of the run. If it does not answer soon, a later save fails instead.
    pub fn check_run_is_new(&self, watcher: &dyn Watcher) -> Result<()> {
        if let Some(mut state) = self.shared.state() {
            state.is_run_unchecked = true;
        }
        let (request, started) = (self.shared.request_sync(), Instant::now());
        let is_answered = |state: &SyncStatus| !state.is_run_unchecked || state.settled.max(state.failed) >= request;
        self.wait_until(watcher, |state| is_answered(state) || started.elapsed() > FIRST_CHECK_TIMEOUT)?;
        self.check_allowed()
    }

    /// Waits until the thread is idle, and clears a refusal by [`check_run_is_new`](Self::check_run_is_new).
    pub fn wait_until_idle(&self, watcher: &dyn Watcher) -> Result<()> {
        self.wait_until(watcher, |state| state.settled.max(state.failed) >= state.requested)?;
        if let Some(mut state) = self.shared.state().filter(|state| state.is_run_unchecked) {
            (state.is_run_unchecked, state.refusal, state.refusal_was_seen) = (false, None, false);
        }
        Ok(())
    }

    /// Returns once the mirror has all that it should, and fails if it stays out of reach.
    pub fn wait(&self, watcher: &dyn Watcher) -> Result<()> {
        let (started, mut tries) = (Instant::now(), 0);
        loop {
            let request = self.shared.request_sync();
            self.wait_until(watcher, |state| state.settled.max(state.failed) >= request)?;
            let is_behind = |state: &MutexGuard<SyncStatus>| state.settled < request && !state.stopped;
            let Some(failure) = self.shared.state().filter(is_behind).and_then(|state| state.failure.clone()) else {
                return self.check_allowed();
            };
            tries += 1;
            if tries == TRIES || started.elapsed() > WAIT_TIMEOUT {
                let hint = "the local store has every checkpoint; to upload them, start the run again or use `tensorkeep push`";
                return Err(failure.context(format!("the mirror {} is behind", self.mirror)).hint(hint));
            }
            let again = Instant::now() + FIRST_PAUSE * tries;
            self.wait_until(watcher, |state| state.settled >= request || Instant::now() > again)?;
        }
    }

    fn wait_until(&self, watcher: &dyn Watcher, is_over: impl Fn(&SyncStatus) -> bool) -> Result<()> {
        while let Some(state) = self.shared.state() {
            let goes_on = |state: &mut SyncStatus| !is_over(state) && !state.stopped;
            let waited = self.shared.changed.wait_timeout_while(state, POLL, goes_on);
            let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            let progress = state.progress.take();
            drop(state);
            if let Some((task, done, total)) = progress {
                watcher.progress(task, done, total);
            }
            self.pass_on_warnings(watcher);
            if !wait.timed_out() {
                break;
            }
            if watcher.interrupted() {
                return Err(Error::interrupted());
            }
        }
        Ok(())
    }

    /// Waits for the mirror, unless the caller has already seen it refuse, and then stops the thread.
    pub fn close(&self, watcher: &dyn Watcher) -> Result<()> {
        let was_refused = self.shared.state().is_none_or(|state| state.refusal_was_seen);
        let waited = if was_refused { Ok(()) } else { self.wait(watcher) };
        self.stop();
        waited
    }

    /// Ends the thread, and with it any transfer.
    pub fn stop(&self) {
        if let Some(mut state) = self.shared.state() {
            state.stopped = true;
            self.shared.changed.notify_all();
        }
    }
}

impl Drop for MirrorWorker {
    fn drop(&mut self) {
        self.stop();
    }
}
