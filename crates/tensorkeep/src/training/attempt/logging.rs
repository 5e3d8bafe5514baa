//! An attempt's points, and where on the run's line they belong.

use std::time::SystemTime;

use super::Attempt;
use crate::checkpoint::save::SavingAttempt;
use crate::curves::{Recorder, origin_of};
use crate::schema::history::BranchId;
use crate::schema::record::Metrics;
use crate::util::error::Result;
use crate::util::id::Id;

impl Attempt {
    /// Records points without a tick. The step defaults to the last tick, and without ticks it counts up.
    ///
    /// Only those of rank 0 are kept. Trouble with the storage is a warning.
    pub fn log(&self, metrics: Metrics, step: Option<u64>) -> Result<()> {
        self.writer.recorder.log(&pairs(&metrics), step)
    }

    /// What takes the attempt's points. It still does so after the attempt has ended.
    pub fn recorder(&self) -> &Recorder {
        &self.writer.recorder
    }

    /// Writes the points now. Otherwise that is done every few seconds, and with each save.
    pub fn flush_history(&self) -> Result<()> {
        self.writer.recorder.flush()
    }

    /// The metric that ranks checkpoints. A tick needs its value at once.
    pub fn ranking_metric(&self) -> Option<String> {
        self.ranks.metric().or_else(|| self.ranked_by())
    }

    pub(super) fn record(&self, step: u64, metrics: &Metrics) -> Result<()> {
        if metrics.is_empty() { Ok(()) } else { self.writer.recorder.log_at(&pairs(metrics), step, SystemTime::now()) }
    }

    pub(super) fn branch_id(&self) -> BranchId {
        BranchId { attempt: Some(self.writer.start.id), number: Some(self.writer.branch()) }
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.context.peek(|catalog| catalog.next_sequence(self.run()))
    }

    /// Begins a branch after a restore. Without a `step`, it has taken no more than weights from `checkpoint`.
    pub(super) fn log_from(&self, checkpoint: Option<Id>, step: Option<u64>) -> Result<()> {
        let origin =
            self.context.peek(|catalog| Some(origin_of(&catalog.checkpoints.get(&checkpoint?)?.record, step?)));
        self.writer.recorder.begin_branch(self.branch_id(), origin, step.unwrap_or(0), self.next_sequence());
        self.flush_history()
    }

    pub(super) fn close_history(&self) -> Result<()> {
        // With a mirror, an attempt that has only logged is not in the log yet.
        if self.writer.recorder.is_used() && !self.writer.has_begun() {
            let _ = self.writer.begin(&self.context);
        }
        self.writer.recorder.close()
    }
}

fn pairs(metrics: &Metrics) -> Vec<(&str, f64)> {
    metrics.iter().map(|(name, value)| (name.as_str(), *value)).collect()
}
