//! Metrics that are reported for a step after its save has begun, as validation results usually are.

use std::sync::Mutex;

use crate::chunks::Context;
use crate::schema::record::{Annotation, Metrics};
use crate::util::id::Id;
use crate::util::process::lock;

/// Gets late metrics to the checkpoint of the attempt's last step, without waiting for a save in flight.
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
pub(super) enum Added {
    /// The step has no checkpoint in this run.
    Nowhere,
    ToSaveInFlight,
    /// Holds whether the log has changed.
    ToCheckpoint(bool),
}

impl LateMetrics {
    pub fn begin_save(&self) {
        *lock(&self.0) = Target::Saving(Metrics::new());
    }

    /// After a restore or a failed save.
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

    pub fn add(&self, context: &Context, metrics: &Metrics) -> Added {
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
