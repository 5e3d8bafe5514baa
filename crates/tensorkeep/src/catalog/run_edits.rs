//! What users do to a run as a whole: set its rules, annotate it, and remove it.

use serde::{Deserialize, Serialize};

use super::{Catalog, RunState};
use crate::schema::keep::Retention;
use crate::schema::log::{Change, RunAnnotation, RunRules};
use crate::schema::record::{self, Status};

/// The rules of the last `prune`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pruned {
    pub rules: RunRules,
    /// How many attempts had started by then.
    pub attempts: usize,
    /// If these rules have no `best`: the last `prune` that had, whose rule later attempts still inherit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ranked: Option<Box<Pruned>>,
}

impl RunState {
    pub(super) fn set_rules(&mut self, rules: RunRules) {
        let before = self.pruned.take().filter(|_| rules.keep.best.is_none());
        let ranked = before
            .and_then(|before| if before.rules.keep.best.is_some() { Some(Box::new(before)) } else { before.ranked });
        self.pruned = Some(Pruned { rules, attempts: self.attempts.len(), ranked });
    }

    /// The rules of the last `prune`, if it came after the attempt at this position had started.
    pub fn pruned_since(&self, attempt: Option<usize>) -> Option<&Retention> {
        let pruned = self.pruned.as_ref().filter(|pruned| attempt.is_none_or(|attempt| attempt < pruned.attempts));
        pruned.map(|pruned| &pruned.rules.keep)
    }

    pub fn tags(&self) -> &[String] {
        let of_attempts = self.listed_attempts().last().map(|attempt| &attempt.tags);
        self.annotation.as_ref().map(|given| &given.tags).or(of_attempts).map_or(&[], Vec::as_slice)
    }

    pub fn note(&self) -> Option<&String> {
        self.annotation.as_ref()?.note.as_ref()
    }

    /// The change that makes `keep` the rules of this run.
    pub fn ruling(&self, name: &str, keep: Retention) -> Change {
        let time = after(self.pruned.as_ref().map(|pruned| pruned.rules.time));
        Change::Keep { run: name.into(), rules: Box::new(RunRules { keep, time }) }
    }

    pub fn annotating(&self, name: &str, tags: Vec<String>, note: Option<String>) -> Change {
        let time = after(self.annotation.as_ref().map(|given| given.time));
        Change::AnnotateRun { run: name.into(), annotation: RunAnnotation { tags, note, time } }
    }
}

/// An edit is dated after the one that it replaces, whatever the clock says.
fn after(before: Option<i64>) -> i64 {
    record::now().as_microsecond().max(before.map_or(i64::MIN, |before| before.saturating_add(1)))
}

impl Catalog {
    /// The attempts stay, since records refer to them for their config. A new run of the same name inherits nothing.
    pub(super) fn remove_run(&mut self, name: &str) {
        let Some(run) = self.runs.get_mut(name) else { return };
        *run = RunState {
            is_removed: true,
            first_attempt: run.attempts.len(),
            attempts: std::mem::take(&mut run.attempts),
            held: std::mem::take(&mut run.held),
            next_sequence: run.next_sequence,
            first_sequence: run.first_sequence,
            restarted: run.restarted,
            status: Status::Finished,
            ..RunState::default()
        };
        let of_run = self.checkpoints.values_mut().filter(|saved| saved.record.run == name);
        of_run.filter(|saved| saved.is_uncopied_save()).for_each(|saved| saved.unlisted = true);
    }

    /// The runs that have not been removed, by name.
    pub fn listed_runs(&self) -> impl Iterator<Item = (&String, &RunState)> {
        self.runs.iter().filter(|(_, run)| !run.is_removed)
    }
}
