//! The thread that feeds a mirror, tries again while it is down, and lets others wait for it.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::sync::{Feed, TrackedRules, Turn};
use crate::chunks::Context;
use crate::replication::Mirror;
use crate::training::attempt::Writer;
use crate::util::error::{Error, Result, catch_panic};
use crate::util::parallel::{POLL, new_thread, no_thread};
use crate::util::process::lock;
use crate::util::retry;
use crate::util::watch::Watcher;

/// The pauses between tries double from the first to the last. A new checkpoint ends a pause.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LAST_PAUSE: Duration = Duration::from_secs(60);

/// A wait gives up after so many failures, or after one that comes this late: a storage has retries of its own.
const TRIES: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(10);

/// How long a first tick waits to hear whether the mirror has the run already.
const GLANCE: Duration = Duration::from_secs(5);

/// How often the thread looks for what other processes have saved, pinned, registered or annotated.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

/// Belongs to the process that started it: in a forked child every method does nothing. Dropping it ends the thread.
pub(crate) struct Feeder {
    pub mirror: Mirror,
    shared: Arc<Signal>,
}

/// What the thread and the others share.
pub(crate) struct Signal {
    pid: u32,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Requests are numbered. These are the last one made, the last one met, and the last one that met a failure.
    asked: u64,
    settled: u64,
    failed: u64,
    /// Why the mirror is behind, until a turn succeeds.
    failure: Option<Error>,
    refusal: Option<Error>,
    refusal_was_seen: bool,
    /// Whether nobody has looked yet if the mirror has the run.
    is_blind: bool,
    warnings: Vec<String>,
    /// Each turn would repeat what the two stores disagree on.
    warned: HashSet<String>,
    progress: Option<(&'static str, u64, u64)>,
    stopped: bool,
}

/// Holds back what the thread reports for the next caller.
impl Watcher for Signal {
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

impl Signal {
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (self.pid == std::process::id()).then(|| lock(&self.state))
    }

    /// Says that there may be something new to send. Returns the number of this request.
    pub fn ask(&self) -> u64 {
        let Some(mut state) = self.state() else { return 0 };
        state.asked += 1;
        self.changed.notify_all();
        state.asked
    }

    fn work(&self, mut feed: Feed, mirror: &Mirror) {
        let (mut tried, mut pause, mut failures) = (0, None, 0);
        loop {
            let nap = pause.unwrap_or(LOOK_INTERVAL);
            let is_idle = |state: &mut State| state.asked == tried && !state.stopped;
            let waited = self.changed.wait_timeout_while(lock(&self.state), nap, is_idle);
            let state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let is_blind = state.is_blind;
            if state.stopped {
                return;
            }
            let was_asked = tried != state.asked;
            tried = state.asked;
            drop(state);
            if !was_asked && pause.is_none() && !feed.is_tracking() {
                // The next turn does the same, and reports a failure.
                let _ = catch_panic(|| feed.update_between_turns());
                continue;
            }
            let turn = catch_panic(|| {
                if is_blind {
                    return feed.check_run_is_new();
                }
                if was_asked {
                    feed.look_for_losses();
                }
                feed.turn()
            });

            let mut state = lock(&self.state);
            failures = if turn.is_err() { failures + 1 } else { 0 };
            match turn {
                Ok(Turn::More) => (state.is_blind, pause) = (state.is_blind && !is_blind, Some(Duration::ZERO)),
                Ok(Turn::Settled) => {
                    (state.settled, pause) = (tried, None);
                    if state.failure.take().is_some() {
                        state.warnings.push(format!("the mirror {mirror} has caught up"));
                    }
                }
                Ok(Turn::Refused(error)) => (state.settled, state.refusal, pause) = (tried, Some(error), None),
                Err(error) => {
                    if state.failure.is_none() {
                        let cause = error.message();
                        state.warnings.push(format!(
                            "the mirror {mirror} is falling behind: {cause}\n\
                             hint: checkpoints are still saved locally, and it is tried again"
                        ));
                    }
                    (state.failed, state.failure) = (tried, Some(error));
                    pause = retry::pauses(FIRST_PAUSE, LAST_PAUSE).take(failures).last();
                }
            }
            self.changed.notify_all();
        }
    }
}

impl Feeder {
    /// It does nothing until it is first asked to, which `writer` does after each save.
    pub fn start(local: &Context, mirror: Mirror, writer: &Arc<Writer>, rules: Option<TrackedRules>) -> Result<Self> {
        let shared = Arc::new(Signal { pid: std::process::id(), state: Mutex::default(), changed: Condvar::new() });
        let feed = Feed::new(local.watched(shared.clone()), mirror.clone(), writer.clone(), rules);
        let (signal, name) = (shared.clone(), mirror.clone());
        let thread = new_thread("tensorkeep-mirror")?;
        thread.spawn(move || signal.work(feed, &name)).map_err(no_thread)?;
        writer.feeds(shared.clone());
        Ok(Self { mirror, shared })
    }

    pub fn ask(&self) {
        self.shared.ask();
    }

    pub fn has_news(&self) -> bool {
        self.shared.state().is_some_and(|state| !state.warnings.is_empty())
    }

    pub fn pass_on_warnings(&self, watcher: &dyn Watcher) {
        let warnings = self.shared.state().map(|mut state| std::mem::take(&mut state.warnings));
        warnings.iter().flatten().for_each(|warning| watcher.warning(warning));
    }

    /// Fails if the run in the mirror has turned out to be another's.
    pub fn check_allowed(&self) -> Result<()> {
        let Some(mut state) = self.shared.state() else { return Ok(()) };
        state.refusal_was_seen = state.refusal.is_some();
        state.refusal.clone().map_or(Ok(()), Err)
    }

    /// Fails if the mirror has checkpoints of the run. If it does not answer soon, that comes out at a later save.
    pub fn check_run_is_new(&self, watcher: &dyn Watcher) -> Result<()> {
        self.shared.state().into_iter().for_each(|mut state| state.is_blind = true);
        let (request, started) = (self.shared.ask(), Instant::now());
        let is_answered = |state: &State| !state.is_blind || state.settled.max(state.failed) >= request;
        self.until(watcher, |state| is_answered(state) || started.elapsed() > GLANCE)?;
        self.check_allowed()
    }

    /// Returns once the thread has nothing in hand, and forgets what stopped a loop that had not restored.
    pub fn rest(&self, watcher: &dyn Watcher) -> Result<()> {
        self.until(watcher, |state| state.settled.max(state.failed) >= state.asked)?;
        if let Some(mut state) = self.shared.state().filter(|state| state.is_blind) {
            (state.is_blind, state.refusal, state.refusal_was_seen) = (false, None, false);
        }
        Ok(())
    }

    /// Returns once the mirror has all that it should, and fails if it stays out of reach.
    pub fn wait(&self, watcher: &dyn Watcher) -> Result<()> {
        let (started, mut tries) = (Instant::now(), 0);
        loop {
            let request = self.shared.ask();
            self.until(watcher, |state| state.settled.max(state.failed) >= request)?;
            let is_behind = |state: &MutexGuard<State>| state.settled < request && !state.stopped;
            let Some(failure) = self.shared.state().filter(is_behind).and_then(|state| state.failure.clone()) else {
                return self.check_allowed();
            };
            tries += 1;
            if tries == TRIES || started.elapsed() > PATIENCE {
                let hint =
                    "the local store has every checkpoint; the next start sends them, and so does `tensorkeep push`";
                return Err(failure.context(format!("the mirror {} is behind", self.mirror)).hint(hint));
            }
            let again = Instant::now() + FIRST_PAUSE * tries;
            self.until(watcher, |state| state.settled >= request || Instant::now() > again)?;
        }
    }

    fn until(&self, watcher: &dyn Watcher, is_over: impl Fn(&State) -> bool) -> Result<()> {
        while let Some(state) = self.shared.state() {
            let goes_on = |state: &mut State| !is_over(state) && !state.stopped;
            let waited = self.shared.changed.wait_timeout_while(state, POLL, goes_on);
            let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            let progress = state.progress.take();
            drop(state);
            progress.inspect(|&(task, done, total)| watcher.progress(task, done, total));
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

    /// Waits, unless the caller has been told already that this is futile, and stops.
    pub fn close(&self, watcher: &dyn Watcher) -> Result<()> {
        let is_futile = self.shared.state().is_none_or(|state| state.refusal_was_seen);
        let waited = if is_futile { Ok(()) } else { self.wait(watcher) };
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

impl Drop for Feeder {
    fn drop(&mut self) {
        self.stop();
    }
}
