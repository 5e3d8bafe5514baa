//! Metrics that are reported for a step after its save has begun, as validation results usually are.

use std::sync::Mutex;

use super::{Attempt, LoopState};
use crate::chunks::Context;
use crate::schema::record::{Annotation, Metrics};
use crate::util::error::Result;
use crate::util::id::Id;
use crate::util::process::lock;

/// Adds late metrics to the checkpoint of the attempt's last step, without waiting for a save in flight.
#[derive(Default)]
pub(super) struct LateMetrics(Mutex<Target>);

#[derive(Default)]
enum Target {
    #[default]
    None,
    /// The save is in flight, and adds these once it has committed.
    Saving(Metrics),
    Saved(Id),
}

/// What became of late metrics.
enum Added {
    /// The step has no checkpoint in this run.
    Nowhere,
    ToSaveInFlight,
    /// The flag says whether the log has changed.
    ToCheckpoint(bool),
}

impl LateMetrics {
    pub fn begin_save(&self) {
        *lock(&self.0) = Target::Saving(Metrics::new());
    }

    /// Sets the checkpoint that gets late metrics, after a restore or a failed save.
    pub fn direct_to(&self, checkpoint: Option<Id>) {
        *lock(&self.0) = checkpoint.map_or(Target::None, Target::Saved);
    }

    pub fn finish_save(&self, context: &Context, checkpoint: Id) {
        // The lock is held, so that a value that is reported meanwhile is written after the one that it replaces.
        let mut target = lock(&self.0);
        if let Target::Saving(metrics) = std::mem::replace(&mut *target, Target::Saved(checkpoint)) {
            annotate(context, checkpoint, &metrics);
        }
    }

    fn add(&self, context: &Context, metrics: &Metrics) -> Added {
        let checkpoint = match &mut *lock(&self.0) {
            Target::Saved(checkpoint) => *checkpoint,
            Target::Saving(waiting) => {
                waiting.extend(metrics.clone());
                return Added::ToSaveInFlight;
            }
            Target::None => return Added::Nowhere,
        };
        Added::ToCheckpoint(annotate(context, checkpoint, metrics))
    }
}

impl Attempt {
    /// Gives `metrics` to the checkpoint of `step`, and returns whether the run has one.
    pub(super) fn annotate_saved(&self, step: u64, metrics: &Metrics) -> Result<bool> {
        if metrics.is_empty() || !self.enabled || self.follows || !self.state()?.has_checkpoint_at(step) {
            return Ok(false);
        }
        self.annotate_newest(metrics)
    }

    fn annotate_newest(&self, metrics: &Metrics) -> Result<bool> {
        match self.writer.late_metrics.add(&self.context, metrics) {
            Added::Nowhere => return Ok(false),
            Added::ToSaveInFlight => {
                let LoopState { in_flight, best_scores, .. } = &mut *self.state()?;
                if let Some((_, details)) = in_flight {
                    if let Some(best_scores) = best_scores
                        && !details.metrics.contains_key(&best_scores.rule().by)
                    {
                        best_scores.insert(metrics);
                    }
                    details.metrics.extend(metrics.clone());
                }
            }
            Added::ToCheckpoint(has_changed) => self.rank_again(has_changed)?,
        }
        Ok(true)
    }

    /// Treats a tick of an earlier, saved step as a late result, unless that checkpoint has one of the metrics already.
    ///
    /// Returns whether it did. Otherwise the loop itself has gone back, as one that counts from 0 in each epoch does.
    pub(super) fn annotate_earlier(&self, step: u64, metrics: &Metrics) -> Result<bool> {
        self.look_up_scores()?;
        let state = self.state()?;
        if metrics.is_empty() || !self.enabled || self.follows || state.closed || state.step <= Some(step) {
            return Ok(false);
        }
        let lacks_all = |known: &Metrics| metrics.keys().all(|name| !known.contains_key(name));
        let in_flight = state.in_flight.as_ref().filter(|(_, details)| details.step == Some(step));
        let in_flight_lacks_all = in_flight.map(|(_, details)| lacks_all(&details.metrics));
        let is_among_best = state.best_scores.as_ref().is_some_and(|best_scores| best_scores.rank(metrics).is_some());
        drop(state);
        if let Some(lacks_all) = in_flight_lacks_all {
            return Ok(lacks_all && self.annotate_newest(metrics)?);
        }
        let saved = self.context.peek_whole(|catalog| {
            let dropped = catalog.checkpoints.values().filter(|saved| !saved.held && saved.record.attempt == self.id());
            let saved =
                dropped.chain(catalog.resumable(self.run())).rfind(|saved| saved.record.details.step == Some(step))?;
            Some((saved.record.id, saved.held, lacks_all(&saved.record.details.metrics)))
        })?;
        let warn = |what: &str| {
            if is_among_best && self.context.is_first_time(format!("earlier step of {}", self.run())) {
                self.context.watcher.warning(&format!(
                    "the metrics of the earlier step {step} are among the best, but {what}\n\
                     hint: save a step before it is scored, and keep it for long enough"
                ));
            }
        };
        match saved {
            Some((checkpoint, is_held, true)) => {
                if !is_held {
                    warn("its checkpoint has been dropped");
                }
                self.rank_again(annotate(&self.context, checkpoint, metrics)).map(|()| true)
            }
            Some(_) => Ok(false),
            None => {
                warn("it was never saved, so the present state is saved under its number");
                Ok(false)
            }
        }
    }

    fn rank_again(&self, has_changed: bool) -> Result<()> {
        if has_changed {
            // A save in flight has scores that the log lacks. They are all looked up again when it ends.
            let mut state = self.state()?;
            if state.in_flight.as_ref().is_none_or(|(pending, _)| pending.done()) {
                state.forget_scores();
            }
            drop(state);
            self.writer.apply_retention(&self.context);
        }
        Ok(())
    }
}

/// Returns whether the log has changed. A failure only warns, since the checkpoint itself is safe.
fn annotate(context: &Context, checkpoint: Id, metrics: &Metrics) -> bool {
    if metrics.is_empty() {
        return false;
    }
    let annotated = context.transact(|catalog| {
        let saved = catalog.resolve(&checkpoint.to_string())?;
        let known = &saved.record.details.metrics;
        let mut metrics = metrics.clone();
        metrics.retain(|name, value| known.get(name).map(|known| known.to_bits()) != Some(value.to_bits()));
        if metrics.is_empty() {
            return Ok((Vec::new(), false));
        }
        catalog.check_editable(saved)?;
        let annotation = Annotation { metrics, ..Annotation::default() };
        Ok((vec![saved.annotating(annotation)], true))
    });
    annotated.unwrap_or_else(|error| {
        context.watcher.warning(&error.context(format!("the metrics {metrics:?} were not recorded")).to_string());
        false
    })
}
