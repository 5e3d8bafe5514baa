//! What the ranks of an attempt decide together: when to save, when to stop, and whether a call has failed.
//!
//! Rank 0 is the leader. It alone writes to the log, and it chooses what to restore. A single process is one rank.

mod barrier;
mod group;

use std::sync::{Arc, Mutex};

use barrier::Barrier;
use group::SingleProcess;
pub use group::{Job, ProcessGroup};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::ranks::{agree, from_leader};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::process::lock;
use crate::util::watch::Watcher;

/// One rank's view of its group. Every rank must make the same calls, apart from those that say otherwise.
pub(crate) struct Ranks {
    pub group: Arc<dyn ProcessGroup>,
    pid: u32,
    state: Mutex<RanksState>,
}

#[derive(Default)]
struct RanksState {
    barrier: Option<Arc<Barrier>>,
    /// The metric that the leader ranks checkpoints by.
    metric: Option<String>,
    /// Whether the leader's clock has called for a save, and whether all ranks have been told.
    timer_has_run_out: bool,
    all_know_of_timer: bool,
    own_signal: Option<i32>,
    /// A signal counts only once all ranks know of it, so that all stop at the same step.
    agreed_signal: Option<i32>,
    any_signal_came: bool,
    /// The failure that all ranks have learnt of in the middle of a load.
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

    fn calls(&self) -> &dyn crate::checkpoint::ranks::Communicator {
        if self.has_peers() { self.group.calls() } else { &SingleProcess }
    }

    /// What `find` returns on the leader. The other ranks do not call it.
    pub fn ask_leader<T: Serialize + DeserializeOwned>(&self, find: impl FnOnce() -> Result<T>) -> Result<T> {
        from_leader(self.calls(), find)
    }

    /// Fails on every rank if `outcome` is a failure on any.
    pub fn all_succeed<T>(&self, outcome: Result<T>) -> Result<T> {
        let report = outcome.as_ref().map(drop).map_err(Error::clone);
        agree(self.calls(), report, |reports| reports.map(drop)).and(outcome)
    }

    /// [`all_succeed`](Self::all_succeed) after a wait. A rank that was interrupted does not wait for the others too.
    pub fn all_waited(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if *error.kind() == ErrorKind::Interrupted => Err(error),
            outcome => self.all_succeed(outcome),
        }
    }

    /// Fails unless every rank has the same `settings`, which are names and values.
    pub fn check_alike(&self, settings: &[(&str, String)]) -> Result<()> {
        let values: Vec<String> = settings.iter().map(|(_, value)| value.clone()).collect();
        agree(self.calls(), Ok(values), |reports| {
            for (rank, values) in reports?.iter().enumerate() {
                if let Some(((name, first), own)) = settings.iter().zip(values).find(|((_, first), own)| first != *own)
                {
                    return Err(Error::invalid(format!("{name} is {first} on rank 0, but {own} on rank {rank}")).hint(
                        "give every rank the same, or pass group=False for a Checkpointer that is one process's own",
                    ));
                }
            }
            Ok(())
        })
    }

    /// Makes it possible to save for a cause that only some ranks see.
    pub fn enable_barrier(&self) {
        if !self.is_alone() {
            lock(&self.state).barrier.get_or_insert_with(|| Barrier::new(self.group.clone()));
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

    /// Turns what this rank sees at a tick into what all act on. With `wants_this_tick`, it waits for the others.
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
        let [is_among_best, timer_has_run_out] = self.any([own.is_among_best, has_run_out])?;
        lock(&self.state).all_know_of_timer = timer_has_run_out;
        Ok(Decision { is_among_best, timer_has_run_out })
    }

    /// For each claim, whether any rank makes it. A signal to any rank becomes that of all.
    pub fn any<const N: usize>(&self, claims: [bool; N]) -> Result<[bool; N]> {
        let report = (claims.to_vec(), lock(&self.state).own_signal);
        let (made, signal) = agree(self.calls(), Ok(report), |reports| {
            let reports = reports?;
            let is_made = |claim| reports.iter().any(|(claims, _)| claims.get(claim) == Some(&true));
            Ok(((0..N).map(is_made).collect::<Vec<_>>(), reports.iter().filter_map(|(_, signal)| *signal).max()))
        })?;
        if let Some(signal) = signal {
            lock(&self.state).adopt(signal);
        }
        Ok(std::array::from_fn(|claim| made.get(claim) == Some(&true)))
    }

    pub fn reset_timer(&self) {
        let mut state = lock(&self.state);
        (state.timer_has_run_out, state.all_know_of_timer) = (false, false);
    }

    /// Any one rank may call this.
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
        let loaded = crate::util::error::catch_panic(load);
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

    /// Disconnects. Only the leader learns that the mirror is behind, so after a good end the others wait to hear it.
    pub fn leave(&self, ends_well: bool, outcome: Result<()>) -> Result<()> {
        let mut heard = Ok(());
        if self.has_peers() && ends_well && lock(&self.state).all_are_closing {
            let only_storage = |error: Error| if error.is_storage() { Err(error) } else { Ok(()) };
            heard = self.all_succeed(outcome.clone().or_else(only_storage)).or_else(only_storage);
        }
        self.disconnect();
        outcome.and(heard)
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
