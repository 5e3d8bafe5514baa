//! One start of a run: a training loop that resumes, ticks, saves and closes.

mod active_save;
mod best_scores;
mod distributed_restore;
mod environment;
mod heartbeat;
mod late_metrics;
mod logging;
mod loop_state;
mod mirrored;
mod pending;
mod purged;
mod resume;
mod rules;
mod saving;
mod schedule;
mod staging;
mod start;
mod tick;
mod transfer;
mod writer;

use std::sync::{Arc, Mutex, MutexGuard};

pub use active_save::Contents;
pub(crate) use active_save::{ActiveSave, decline_save};
use best_scores::BestScores;
use loop_state::LoopState;
pub use pending::Pending;
pub use resume::Resumed;
pub use schedule::Every;
pub use staging::{Snapshot, StagingBuffer};
pub use start::{Options, StartOptions};
pub use tick::Due;
pub use transfer::Transfer;
pub(crate) use writer::AttemptWriter;

use super::mirroring::MirrorWorker;
use super::ranks::Ranks;
use crate::catalog::Branch;
use crate::checkpoint::save::SavingAttempt;
use crate::chunks::Context;
use crate::replication::Mirror;
use crate::schema::record::{Metrics, Status};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Id;
use crate::util::process::lock;

/// One start of a run. It decides when to save, has one save in flight at a time, and drops what `keep` does not keep.
///
/// It belongs to the process that started it, and is meant for one thread at a time.
pub struct Attempt {
    context: Context,
    writer: Arc<AttemptWriter>,
    mirror: Option<Mirror>,
    mirror_worker: Option<MirrorWorker>,
    every: Option<Every>,
    enabled: bool,
    /// Whether this is a rank other than 0. Only rank 0 writes to the log.
    follows: bool,
    ranks: Ranks,
    pid: u32,
    state: Mutex<LoopState>,
}

impl Attempt {
    fn run(&self) -> &str {
        &self.writer.start.run
    }

    fn restart_is_unrecorded(&self) -> bool {
        self.writer.start.restart && !self.writer.has_begun()
    }

    fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }

    fn state(&self) -> Result<MutexGuard<'_, LoopState>> {
        if self.is_forked() {
            return Err(Error::conflict(format!(
                "run {:?} is being written by the parent of this forked process",
                self.run()
            ))
            .hint("save in the parent, or start another run here"));
        }
        Ok(lock(&self.state))
    }

    /// The step of the last tick, save or restore: 0 at first.
    pub fn step(&self) -> Result<u64> {
        Ok(self.state()?.step.unwrap_or(0))
    }

    /// The step of the last tick, save or restore, if there was one.
    pub fn position(&self) -> Result<Option<u64>> {
        Ok(self.state()?.step)
    }

    /// The attempt's id, once its start is in the log.
    pub fn id(&self) -> Option<Id> {
        self.writer.has_begun().then_some(self.writer.start.id)
    }

    /// Whether a save has ended, and [`wait`](Self::wait) has not yet reported its result.
    pub fn has_result(&self) -> bool {
        self.state().is_ok_and(|state| state.has_result())
    }

    /// The metric that the attempt ranks checkpoints by. An inherited one is known only once the start is recorded.
    fn ranked_by(&self) -> Option<String> {
        Some(self.writer.keep()?.best.as_ref()?.by.clone()).filter(|_| self.enabled)
    }

    /// Waits for the save in flight. A failure still records `step`, or closing would save under an older step.
    fn wait_at(&self, step: Option<u64>, metrics: &Metrics) -> Result<()> {
        let waited = self.wait_to_go_on();
        if let (Err(error), Some(step)) = (&waited, step)
            && *error.kind() != ErrorKind::RunTakenOver
        {
            self.note_tick(&mut *self.state()?, step, metrics.clone(), false);
        }
        waited
    }

    /// Runs before a tick or save. It checks that the attempt may write, records its start, and passes on warnings.
    fn prepare(&self, metrics: &Metrics) -> Result<()> {
        let (may_write, has_worked) = {
            let state = self.state()?;
            if state.closed {
                return Err(Error::conflict(format!("the checkpointer of run {:?} is closed", self.run()))
                    .hint("open a new one"));
            }
            (state.may_write, state.has_worked)
        };
        if !may_write
            && let Some(latest) = self.context.read_or_empty(|catalog| {
                Ok(catalog.resumable(self.run()).next_back().map(|saved| saved.record.label()))
            })?
        {
            return Err(Error::conflict(format!("run {:?} already has checkpoints, up to {latest}", self.run()))
                .hint("call restore() first to continue it, or pass restart=True to start over"));
        }
        let in_flight = self.state()?.in_flight.as_ref().map(|(pending, _)| pending.clone());
        if let Some(pending) = in_flight.filter(Pending::has_warnings) {
            pending.wait(Some(std::time::Duration::ZERO), &*self.context.watcher)?;
        }
        if let Some(mirror_worker) = &self.mirror_worker {
            mirror_worker.pass_on_warnings(&*self.context.watcher);
            if !may_write {
                mirror_worker.check_run_is_new(&*self.context.watcher)?;
            }
        }
        if !has_worked && self.enabled && !self.follows {
            self.writer.begin(&self.context)?;
            self.writer.look_for_purged(&self.context);
            let warning = lock(&self.writer.warning_for_first_tick).take();
            if let Some(warning) = warning {
                self.context.watcher.warning(&warning);
            }
        }
        if !has_worked {
            self.writer.recorder.enter_loop(self.branch_id(), self.next_sequence());
        }
        self.writer.recorder.pass_on_warnings();
        self.look_up_scores()?;
        let mut state = self.state()?;
        (state.may_write, state.has_worked) = (true, true);
        let warning = state.best_scores.as_mut().and_then(|best_scores| best_scores.observe(metrics));
        drop(state);
        if let Some(warning) = warning {
            self.context.watcher.warning(&warning);
        }
        Ok(())
    }

    fn look_up_scores(&self) -> Result<()> {
        let Some(rule) = self.writer.keep().and_then(|keep| keep.best.as_ref()) else { return Ok(()) };
        if !self.enabled || self.follows {
            return Ok(());
        }
        if self.state()?.best_scores.get_or_insert_with(|| BestScores::new(rule.clone())).scores.is_some() {
            return Ok(());
        }
        let origin = self.state()?.parents.first().copied();
        let next = Branch { attempt: self.writer.start.id, number: self.writer.branch(), origin };
        let ranked = self.context.peek_whole(|catalog| {
            let abandoned = catalog.abandoned(self.run(), Some(next));
            let intact =
                catalog.resumable(self.run()).filter(|saved| !saved.damaged && !abandoned.contains(&saved.record.id));
            rule.rank(intact.map(|saved| ((), &saved.record.details.metrics)))
        })?;
        let scores: Vec<f64> = ranked.into_iter().map(|((), score)| score).collect();
        if let Some(best_scores) = &mut self.state()?.best_scores {
            best_scores.scores = Some(scores);
        }
        Ok(())
    }

    /// Whether the last ticked step is yet to be saved. After a failed restore it no longer can be.
    pub fn has_unsaved(&self) -> bool {
        self.enabled
            && self.state().is_ok_and(|state| state.unsaved.is_some() && !state.closed && !state.has_failed_restore)
    }

    /// Whether any rank [has an unsaved step](Self::has_unsaved). All ranks ask this as they are about to stop.
    pub fn needs_last_save(&self) -> Result<bool> {
        let [has_unsaved] = self.ranks.any_rank([self.has_unsaved()])?;
        self.ranks.expect_all_to_close();
        Ok(has_unsaved)
    }

    /// Waits for the save in flight, records how the attempt ended, and waits for the mirror. It saves nothing itself.
    pub fn close(&self, status: Status) -> Result<()> {
        self.ranks.leave(status != Status::Failed, self.close_this_rank(status))
    }

    fn close_this_rank(&self, status: Status) -> Result<()> {
        let waited = self.wait_for_save();
        if waited.as_ref().is_err_and(|error| *error.kind() == ErrorKind::Interrupted) || self.is_forked() {
            return waited;
        }
        self.look_up_scores()?;
        let mut state = self.state()?;
        if std::mem::replace(&mut state.closed, true) {
            return waited;
        }
        lock(&state.idle_buffer).take();
        let is_scored_elsewhere = self.writer.keep().is_some_and(|keep| keep.unscored.is_some());
        let expects_metric =
            state.has_worked && status == Status::Finished && !self.writer.keep_is_default && !is_scored_elsewhere;
        let warnings = [
            state.best_scores.as_ref().and_then(BestScores::never_reported).filter(|_| expects_metric),
            state.left_unsaved(self.run()).filter(|_| self.enabled && !self.follows && waited.is_ok()),
        ];
        drop(state);
        warnings.iter().flatten().for_each(|warning| self.context.watcher.warning(warning));
        let closed = self.close_history();
        if self.writer.has_begun()
            && let Err(error) =
                self.writer.end(&self.context.for_run(self.run()), if waited.is_ok() { status } else { Status::Failed })
        {
            let error = error.context(format!("could not record that run {:?} has ended", self.run()));
            self.context.watcher.warning(&error.to_string());
        }
        waited
            .and(closed)
            .and(self.mirror_worker.as_ref().map_or(Ok(()), |worker| worker.close(&*self.context.watcher)))
    }
}
