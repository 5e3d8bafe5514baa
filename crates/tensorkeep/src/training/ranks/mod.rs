//! What the ranks of an attempt decide together: when to save, when to stop, and whether a call has failed.
//!
//! Rank 0 is the leader. It alone writes to the log, and it chooses what to restore. A single process is one rank.

mod barrier;
mod group;

use std::sync::{Arc, Mutex};

use barrier::TickBarrier;
use group::SingleProcess;
pub use group::{Job, ProcessGroup};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::ranks::{Communicator, agree, from_leader};
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
use crate::util::process::lock;
use crate::util::watch::Watcher;

/// One rank's view of its group. Methods that exchange messages are collective: every rank must call them, in order.
pub(crate) struct Ranks {
    pub group: Arc<dyn ProcessGroup>,
    pid: u32,
    state: Mutex<RanksState>,
}

#[derive(Default)]
struct RanksState {
    barrier: Option<Arc<TickBarrier>>,
    /// The metric that the leader ranks checkpoints by.
    metric: Option<String>,
    /// Whether the leader's clock has called for a save, and whether all ranks have been told.
    timer_has_run_out: bool,
    all_know_of_timer: bool,
    own_signal: Option<i32>,
    /// A signal counts only once all ranks know of it, so that all stop at the same step.
    agreed_signal: Option<i32>,
    any_signal_came: bool,
    /// The failure that `check_load` has already reported to all ranks during the current load.
    load_failure: Option<Error>,
    all_are_closing: bool,
    is_closed: bool,
}

/// What the ranks have decided at a tick.
#[derive(Default)]
pub(crate) struct Decision {
    pub is_among_best: bool,
    pub timer_has_run_out: bool,
}

impl Ranks {
    pub fn new(group: Option<Arc<dyn ProcessGroup>>) -> Self {
        let group = group.unwrap_or_else(|| Arc::new(SingleProcess));
        Self { group, pid: std::process::id(), state: Mutex::default() }
    }

    pub fn rank(&self) -> usize {
        self.group.calls().rank()
    }

    pub fn is_alone(&self) -> bool {
        self.group.size() == 1
    }

    /// Whether there are other ranks, and this process may talk to them.
    pub fn has_peers(&self) -> bool {
        !self.is_alone() && self.pid == std::process::id() && !lock(&self.state).is_closed
    }

    fn calls(&self) -> &dyn Communicator {
        if self.has_peers() { self.group.calls() } else { &SingleProcess }
    }

    /// Runs `find` on the leader only, and returns its result on every rank.
    pub fn ask_leader<T: Serialize + DeserializeOwned>(&self, find: impl FnOnce() -> Result<T>) -> Result<T> {
        from_leader(self.calls(), find)
    }

    /// Fails on every rank if `outcome` is a failure on any.
    pub fn all_succeed<T>(&self, outcome: Result<T>) -> Result<T> {
        let report = outcome.as_ref().map(drop).map_err(Error::clone);
        agree(self.calls(), report, |reports| reports.map(drop)).and(outcome)
    }

    /// Like [`all_succeed`](Self::all_succeed), but an interrupted rank returns at once, without telling the others.
    pub fn all_succeed_unless_interrupted(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if *error.kind() == ErrorKind::Interrupted => Err(error),
            outcome => self.all_succeed(outcome),
        }
    }

    /// Fails unless every rank has the same `settings`, which are names and values.
    pub fn check_same_settings(&self, settings: &[(&str, String)]) -> Result<()> {
        let values: Vec<String> = settings.iter().map(|(_, value)| value.clone()).collect();
        agree(self.calls(), Ok(values), |reports| {
            for (rank, values) in reports?.iter().enumerate() {
                if let Some(((name, first), own)) = settings.iter().zip(values).find(|((_, first), own)| first != *own)
                {
                    return Err(Error::invalid(format!("{name} is {first} on rank 0, but {own} on rank {rank}")).hint(
                        "pass the same value on every rank, or pass group=False to give each process its own Checkpointer",
                    ));
                }
            }
            Ok(())
        })
    }

    /// Lets the ranks save for a reason that only some of them see: a signal, a timer or a metric.
    pub fn enable_barrier(&self) {
        if !self.is_alone() {
            lock(&self.state).barrier.get_or_insert_with(|| TickBarrier::new(self.group.clone()));
        }
    }

    /// Tells every rank the leader's `metric`. Only the leader knows of a `best` rule that the run had before.
    pub fn share_metric(&self, metric: Option<String>) -> Result<()> {
        let metric = self.ask_leader(|| Ok(metric))?;
        if metric.is_some() {
            self.enable_barrier();
        }
        lock(&self.state).metric = metric;
        Ok(())
    }

    pub fn metric(&self) -> Option<String> {
        lock(&self.state).metric.clone()
    }

    /// Combines this rank's reasons to save with those of the others. `wants_this_tick` asks all to meet at this tick.
    pub fn decide_at_tick(&self, own: Decision, wants_this_tick: bool, watcher: &dyn Watcher) -> Result<Decision> {
        let mut state = lock(&self.state);
        state.all_are_closing = false;
        let Some(barrier) = state.barrier.clone() else {
            return Ok(if self.is_alone() { own } else { Decision::default() });
        };
        state.timer_has_run_out |= own.timer_has_run_out && self.rank() == 0;
        let (has_run_out, all_know) = (state.timer_has_run_out, state.all_know_of_timer);
        let is_urgent = wants_this_tick || state.own_signal.is_some();
        drop(state);
        if !barrier.pass_tick(has_run_out && !all_know, is_urgent, watcher)? {
            return Ok(Decision { is_among_best: false, timer_has_run_out: all_know });
        }
        let [is_among_best, timer_has_run_out] = self.any_rank([own.is_among_best, has_run_out])?;
        lock(&self.state).all_know_of_timer = timer_has_run_out;
        Ok(Decision { is_among_best, timer_has_run_out })
    }

    /// Returns, for each flag, whether any rank has set it. All ranks also adopt a signal that any has received.
    pub fn any_rank<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let report = (flags.to_vec(), lock(&self.state).own_signal);
        let (any_set, signal) = agree(self.calls(), Ok(report), |reports| {
            let reports = reports?;
            let is_set = |flag| reports.iter().any(|(flags, _)| flags.get(flag) == Some(&true));
            Ok(((0..N).map(is_set).collect::<Vec<_>>(), reports.iter().filter_map(|(_, signal)| *signal).max()))
        })?;
        if let Some(signal) = signal {
            lock(&self.state).adopt(signal);
        }
        Ok(std::array::from_fn(|flag| any_set.get(flag) == Some(&true)))
    }

    pub fn reset_timer(&self) {
        let mut state = lock(&self.state);
        (state.timer_has_run_out, state.all_know_of_timer) = (false, false);
    }

    /// Records a signal that this rank has received. The others learn of it when they next meet.
    pub fn note_signal(&self, signal: i32) {
        let mut state = lock(&self.state);
        state.own_signal.get_or_insert(signal);
        if self.is_alone() {
            state.adopt(signal);
        }
    }

    pub fn signal(&self) -> Option<i32> {
        lock(&self.state).agreed_signal
    }

    pub fn take_signal(&self) -> Option<i32> {
        let mut state = lock(&self.state);
        state.own_signal = None;
        state.agreed_signal.take()
    }

    pub fn any_signal_came(&self) -> bool {
        lock(&self.state).any_signal_came
    }

    /// Runs `load` on every rank, and fails on all if it fails on any.
    pub fn load_together<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        let loaded = catch_panic(load);
        let known = lock(&self.state).load_failure.take();
        match known {
            Some(failure) => loaded.and(Err(failure)),
            None => self.all_succeed(loaded),
        }
    }

    /// Within [`load_together`](Self::load_together): fails if the load of another rank has failed by now.
    pub fn check_load(&self) -> Result<()> {
        let outcome = self.all_succeed(Ok(()));
        lock(&self.state).load_failure = outcome.clone().err();
        outcome
    }

    /// Notes that every rank has reached its end, so that [`leave`](Self::leave) may wait for them.
    pub fn expect_all_to_close(&self) {
        lock(&self.state).all_are_closing = true;
    }

    /// Disconnects. After a normal end, the ranks first share storage errors: only the leader sees those of the mirror.
    pub fn leave(&self, ends_well: bool, outcome: Result<()>) -> Result<()> {
        let mut from_others = Ok(());
        if self.has_peers() && ends_well && lock(&self.state).all_are_closing {
            let only_storage = |error: Error| if error.is_storage() { Err(error) } else { Ok(()) };
            from_others = self.all_succeed(outcome.clone().or_else(only_storage)).or_else(only_storage);
        }
        self.disconnect();
        outcome.and(from_others)
    }

    fn disconnect(&self) {
        if self.has_peers() {
            let mut state = lock(&self.state);
            state.is_closed = true;
            if let Some(barrier) = &state.barrier {
                barrier.stop();
            }
            drop(state);
            self.group.close();
        }
    }
}

impl RanksState {
    fn adopt(&mut self, signal: i32) {
        self.agreed_signal.get_or_insert(signal);
        self.any_signal_came = true;
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.disconnect();
    }
}
