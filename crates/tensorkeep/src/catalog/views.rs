//! Runs and checkpoints as callers see them. Their JSON is that of `--json` and of the Python records.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use super::retention::Reason;
use super::{Catalog, CheckpointEntry, RunState};
use crate::schema::record::{Config, Environment, Kind, Labels, Metrics, Status, label, number_as_json};
use crate::util::error::Result;
use crate::util::id::{Digest, Id};

/// The record of a checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its id, which is the same in every store.
    pub id: Id,
    /// The run that it belongs to.
    pub run: String,
    /// How many steps of training were finished.
    pub step: Option<u64>,
    /// The name given when it was saved.
    pub name: Option<String>,
    /// What it holds.
    pub kind: Kind,
    /// When it was saved.
    pub created: Timestamp,
    /// In JSON, those that are not finite are `"NaN"`, `"Infinity"` or `"-Infinity"`.
    #[serde(serialize_with = "non_finite_as_text")]
    pub metrics: Metrics,
    /// The checkpoints that it was made from.
    pub parents: Vec<Id>,
    /// The library whose objects it holds.
    pub framework: Option<String>,
    /// Where its files came from: a path, or a URL without login and query.
    pub path: Option<String>,
    /// Identifies its files by their content. See [`Files::digest`](crate::Files::digest).
    pub digest: Option<Digest>,
    /// Its run's tags when it was saved, unless it was annotated with others.
    pub tags: Vec<String>,
    /// Its run's config when it was saved.
    pub config: Arc<Config>,
    /// Its run's labels when it was saved.
    pub labels: Arc<Labels>,
    /// The raw bytes of its tensors or files.
    pub size: u64,
    /// The bytes that saving it added to the store.
    pub added: u64,
    /// Whether its content is present.
    pub held: bool,
    /// Free text from an annotation.
    pub note: Option<String>,
    /// Whether it is exempt from retention and removal.
    pub pinned: bool,
    /// The versions of models that point at it and are not archived, such as `chat:3`.
    pub versions: Vec<String>,
    /// Whether the last restore or check that read it found damage.
    pub damaged: bool,
    /// Whether any of its tensors holds a NaN.
    pub has_nan: bool,
    /// The attempt that saved it.
    #[serde(skip)]
    pub attempt: Option<Id>,
}

impl Checkpoint {
    /// A name for messages, such as `gpt2@1200 (3fa9c1d2)`.
    pub fn label(&self) -> String {
        label(self.id, &self.run, self.step, self.name.as_deref())
    }

    /// Whether the store ever held its content. If not, it is only a record of files that are elsewhere.
    pub fn is_copied(&self) -> bool {
        self.held || self.added > 0
    }
}

fn non_finite_as_text<S: Serializer>(metrics: &Metrics, serializer: S) -> Result<S::Ok, S::Error> {
    if !serializer.is_human_readable() {
        return metrics.serialize(serializer);
    }
    serializer.collect_map(metrics.iter().map(|(name, number)| (name, number_as_json(*number))))
}

/// Why a held checkpoint is kept, and whether it is its run's latest or best.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RetentionStatus {
    /// Whether `RUN@latest` names it.
    pub latest: bool,
    /// Whether `RUN@best` names it.
    pub best: bool,
    /// Why it is kept. With no reason, the run's next save drops it.
    pub kept: Vec<Reason>,
}

/// A named line of work.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// Its name.
    pub name: String,
    /// How it stands.
    pub status: Status,
    /// Whether a process is working on it. A run whose process was killed is still `running`, but not alive.
    pub alive: bool,
    /// When it began.
    pub created: Timestamp,
    /// When an attempt last started, saved or ended.
    pub updated: Timestamp,
    /// The settings that were given last.
    pub config: Arc<Config>,
    /// The class names that were given last.
    pub labels: Arc<Labels>,
    /// The tags of all its attempts, or those that it was annotated with.
    pub tags: Vec<String>,
    /// Free text from an annotation.
    pub note: Option<String>,
    /// Oldest first.
    pub attempts: Vec<AttemptRecord>,
    /// The checkpoints of other runs that its own were made from, oldest first.
    pub inputs: Vec<Checkpoint>,
    /// Its held checkpoints, and the saves that were tracked without a copy, oldest first.
    pub outputs: Vec<Checkpoint>,
}

/// One start of a run.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct AttemptRecord {
    /// Its id.
    pub id: Id,
    /// How it stands.
    pub status: Status,
    /// When it started.
    pub started: Timestamp,
    /// When it ended, if that is known.
    pub ended: Option<Timestamp>,
    /// Where and how it started.
    #[serde(flatten)]
    pub environment: Environment,
    /// Whether files that git tracks had uncommitted changes, if that is known.
    pub git_dirty: Option<bool>,
}

/// Which checkpoints to list.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Only those of this run.
    pub run: Option<String>,
    /// Only those with all of these tags.
    pub tags: Vec<String>,
    /// Only those of this framework.
    pub framework: Option<String>,
    /// Also those of which only the record is left.
    pub dropped: bool,
}

impl Catalog {
    pub fn view(&self, saved: &CheckpointEntry) -> Checkpoint {
        let record = saved.record.clone();
        let settings = saved.settings.and_then(|attempt| self.runs.get(&record.run)?.attempts.get(attempt));
        Checkpoint {
            id: record.id,
            run: record.run,
            step: record.details.step,
            name: record.details.name,
            kind: record.kind,
            created: record.created,
            metrics: record.details.metrics,
            parents: record.details.parents,
            framework: record.details.framework,
            path: record.path,
            digest: record.digest,
            tags: saved.tags.clone(),
            config: settings.map(|attempt| attempt.config.clone()).unwrap_or_default(),
            labels: settings.map(|attempt| attempt.labels.clone()).unwrap_or_default(),
            size: record.size,
            added: record.added,
            held: saved.held,
            note: saved.note.clone(),
            pinned: saved.pinned,
            versions: saved.version_labels(),
            damaged: saved.damaged,
            has_nan: record.has_nan,
            attempt: record.attempt,
        }
    }

    /// The checkpoints that match `filter`, newest first.
    pub fn list(&self, filter: &Filter) -> Vec<Checkpoint> {
        let passes = |saved: &&CheckpointEntry| {
            (saved.held || saved.is_uncopied_save() || (filter.dropped && !saved.unlisted))
                && filter.run.as_ref().is_none_or(|run| *run == saved.record.run)
                && filter.tags.iter().all(|tag| saved.tags.contains(tag))
                && (filter.framework.is_none() || filter.framework == saved.record.details.framework)
        };
        let mut found: Vec<_> = self.checkpoints.values().filter(passes).collect();
        found.sort_by_key(|saved| Reverse((saved.entry, saved.record.sequence)));
        found.into_iter().map(|saved| self.view(saved)).collect()
    }

    /// Whether its run was removed after its attempt had started.
    fn is_of_removed_run(&self, saved: &CheckpointEntry) -> bool {
        let run = self.runs.get(&saved.record.run);
        run.is_some_and(|run| run.is_removed || saved.settings.is_some_and(|attempt| attempt < run.first_attempt))
    }

    /// The inputs of the runs that `wanted` picks, in no order and perhaps repeated.
    pub fn inputs(&self, wanted: impl Fn(&str) -> bool) -> HashMap<&str, Vec<&CheckpointEntry>> {
        let mut inputs: HashMap<&str, Vec<&CheckpointEntry>> = HashMap::new();
        let is_wanted = |saved: &&CheckpointEntry| wanted(&saved.record.run) && !self.is_of_removed_run(saved);
        for CheckpointEntry { record, .. } in self.checkpoints.values().filter(is_wanted) {
            let parents = record.details.parents.iter().filter_map(|parent| self.checkpoints.get(parent));
            inputs.entry(&record.run).or_default().extend(parents.filter(|parent| parent.is_foreign_to(&record.run)));
        }
        for (name, run) in self.runs.iter().filter(|(name, _)| wanted(name)) {
            inputs.entry(name).or_default().extend(run.inputs.iter().filter_map(|(_, id)| self.checkpoints.get(id)));
        }
        inputs
    }

    /// The runs that `wanted` picks, by name. The log cannot tell which are `alive`, so none is.
    pub fn view_runs(&self, wanted: impl Fn(&str) -> bool) -> Vec<Run> {
        let mut inputs = self.inputs(&wanted);
        let mut outputs: HashMap<&str, Vec<&CheckpointEntry>> = HashMap::new();
        for saved in self.checkpoints.values().filter(|saved| saved.held || saved.is_uncopied_save()) {
            outputs.entry(&saved.record.run).or_default().push(saved);
        }
        let view = |(name, run): (&String, _)| {
            let [inputs, outputs] =
                [&mut inputs, &mut outputs].map(|all| all.remove(name.as_str()).unwrap_or_default());
            self.view_run(name, run, inputs, outputs)
        };
        self.listed_runs().filter(|(name, _)| wanted(name)).map(view).collect()
    }

    fn view_run(
        &self,
        name: &str,
        run: &RunState,
        mut inputs: Vec<&CheckpointEntry>,
        mut outputs: Vec<&CheckpointEntry>,
    ) -> Run {
        outputs.sort_by_key(|saved| (saved.record.sequence, saved.copied, saved.entry));
        inputs.sort_by_key(|saved| (saved.entry, saved.record.id));
        inputs.dedup_by_key(|saved| saved.record.id);
        let last = run.listed_attempts().last();
        let attempts = run.listed_attempts().iter().map(|attempt| AttemptRecord {
            id: attempt.id,
            status: attempt.status,
            started: attempt.started,
            ended: attempt.ended,
            environment: attempt.environment.clone(),
            git_dirty: attempt.git_dirty,
        });
        Run {
            name: name.into(),
            status: run.status,
            alive: false,
            created: run.created.unwrap_or_default(),
            updated: run.updated.unwrap_or_default(),
            config: last.map(|attempt| attempt.config.clone()).unwrap_or_default(),
            labels: last.map(|attempt| attempt.labels.clone()).unwrap_or_default(),
            tags: run.tags().into(),
            note: run.note().cloned(),
            attempts: attempts.collect(),
            inputs: inputs.into_iter().map(|saved| self.view(saved)).collect(),
            outputs: outputs.into_iter().map(|saved| self.view(saved)).collect(),
        }
    }

    pub fn standings(&self, name: &str) -> Result<HashMap<Id, RetentionStatus>> {
        let run = self.run(name)?;
        let id = |saved: &CheckpointEntry| saved.record.id;
        let (latest, best) = (self.held_in_order(name).next_back().map(id), self.best(name).map(id));
        let mut reasons: HashMap<_, _> = match run.keep() {
            Some(keep) => self.reasons(name, keep, &[]).into_iter().collect(),
            None => self.held_in_order(name).map(|saved| (id(saved), vec![Reason::All])).collect(),
        };
        for saved in self.held_in_order(name).filter(|saved| saved.record.tracker.is_some()) {
            reasons.insert(id(saved), vec![Reason::Tracked]);
        }
        let status = |&(_, id): &(u64, Id)| {
            let mut kept = reasons.remove(&id).unwrap_or_else(|| vec![Reason::BeforeRestart]);
            // This is reported even if no rule would drop it, since it also prevents removal.
            let is_registered = self.checkpoints.get(&id).is_some_and(|saved| !saved.versions.is_empty());
            if is_registered && !kept.contains(&Reason::Registered) {
                kept.insert(0, Reason::Registered);
            }
            (id, RetentionStatus { latest: latest == Some(id), best: best == Some(id), kept })
        };
        Ok(run.held.iter().map(status).collect())
    }
}
