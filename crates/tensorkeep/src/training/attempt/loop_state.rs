//! The progress of an attempt's loop: its step, and whether the live state still belongs to that step.

use std::time::Instant;

use super::Pending;
use super::best_scores::BestScores;
use super::staging::IdleBuffer;
use crate::schema::record::{Details, Metrics};
use crate::util::error::Error;
use crate::util::id::Id;

/// The lock on this is never held while waiting, nor while calling the watcher.
pub(super) struct LoopState {
    /// The step of the last tick, save or restore.
    pub step: Option<u64>,
    /// The metrics of the last tick, while its step is unsaved.
    pub unsaved: Option<Metrics>,
    /// Whether the last tick repeated the step, as those between two optimizer steps do.
    pub is_repeated: bool,
    /// Whether a restore has begun to load since the step was reached, and has not finished.
    pub has_failed_restore: bool,
    /// Whether the attempt may save. A run that has checkpoints must first be restored or restarted.
    pub may_write: bool,
    pub has_worked: bool,
    pub closed: bool,
    pub last_save: Instant,
    pub parents: Vec<Id>,
    pub best_scores: Option<BestScores>,
    pub in_flight: Option<(Pending, Details)>,
    pub saves_begun: u64,
    pub torn_saves: u64,
    /// Whether the last save was torn, so that the next step is saved in its place.
    pub owes_save: bool,
    /// Its failure, if that was only a warning. A wait raises it, unless another save has begun by then.
    pub unraised_tear: Option<Error>,
    /// The step of the last restore, or 0.
    pub first_step: u64,
    /// The staging memory, while no snapshot has it.
    pub idle_buffer: IdleBuffer,
}

impl LoopState {
    pub fn new(may_write: bool) -> Self {
        Self {
            step: None,
            unsaved: None,
            is_repeated: false,
            has_failed_restore: false,
            may_write,
            has_worked: false,
            closed: false,
            last_save: Instant::now(),
            parents: Vec::new(),
            best_scores: None,
            in_flight: None,
            saves_begun: 0,
            torn_saves: 0,
            owes_save: false,
            unraised_tear: None,
            first_step: 0,
            idle_buffer: IdleBuffer::default(),
        }
    }

    pub fn begin_from(&mut self, step: Option<u64>, parents: Vec<Id>) {
        self.move_to(step);
        (self.parents, self.may_write, self.first_step) = (parents, true, step.unwrap_or(0));
        self.forget_scores();
    }

    /// Sets the step after a save or a restore. Neither leaves anything unsaved.
    pub fn move_to(&mut self, step: Option<u64>) {
        (self.step, self.unsaved, self.last_save) = (step, None, Instant::now());
        (self.is_repeated, self.has_failed_restore, self.owes_save) = (false, false, false);
        self.unraised_tear = None;
    }

    /// Notes a tick, and returns whether it saves. `is_due` is what the schedule and the metrics call for.
    pub fn note_tick(&mut self, step: u64, metrics: Metrics, is_due: bool) -> bool {
        let before = self.step.replace(step);
        self.is_repeated = before.unwrap_or(0) == step;
        self.has_failed_restore &= self.is_repeated;
        let is_due = is_due && !self.has_failed_restore;
        match &mut self.unsaved {
            Some(known) if before == Some(step) => known.extend(metrics),
            None if before == Some(step) && !is_due => {}
            unsaved => *unsaved = Some(metrics),
        }
        is_due
    }

    /// Whether `step` is the last one, and has been saved or restored.
    pub fn has_checkpoint_at(&self, step: u64) -> bool {
        self.step == Some(step) && self.unsaved.is_none()
    }

    /// Whether a save has ended, and its result has not been collected yet.
    pub fn has_result(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|(pending, _)| pending.done())
    }

    pub fn forget_scores(&mut self) {
        if let Some(best_scores) = &mut self.best_scores {
            best_scores.scores = None;
        }
    }

    /// The warning for a loop that ends with its last step unsaved.
    pub fn left_unsaved(&self, run: &str) -> Option<String> {
        let step = self.unsaved.as_ref().and(self.step)?;
        let cause = if self.has_failed_restore {
            "a restore failed after that step, and may have overwritten part of the state\n\
             hint: save before restoring an older checkpoint"
        } else {
            "the state may already hold part of the next step\n\
             hint: a resume goes on from the last checkpoint; only a Checkpointer that is closed with no exception saves its last step"
        };
        Some(format!("step {step} of run {run:?} is not saved: {cause}"))
    }
}
