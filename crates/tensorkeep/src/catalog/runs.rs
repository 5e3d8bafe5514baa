//! One run in the catalog: its attempts, the order of its checkpoints, and who may write to it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::retention::{self, Candidate, Reason};
use super::run_edits::Pruned;
use super::{Catalog, CheckpointEntry, add_tags};
use crate::schema::keep::{Best, Retention};
use crate::schema::log::{Change, RunAnnotation};
use crate::schema::record::{self, Config, Environment, Labels, Record, Start, Status};
use crate::storage::ProcessId;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Id;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RunState {
    /// In the order in which they started.
    pub attempts: Vec<AttemptState>,
    /// The checkpoints whose content is held, by sequence number.
    pub held: BTreeSet<(u64, Id)>,
    /// Each attempt that tracked a load, and the checkpoint that it loaded.
    pub inputs: Vec<(Id, Id)>,
    #[serde(rename = "next_place")]
    pub next_sequence: u64,
    /// Checkpoints before this sequence number are from before a restart.
    #[serde(rename = "first_place")]
    pub first_sequence: u64,
    /// The start time of the attempt that last restarted the run. It identifies that restart across stores.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted: Option<Timestamp>,
    /// The newest attempt that saved or restarted. Older ones may not save.
    pub owner: Option<usize>,
    pub status: Status,
    pub created: Option<Timestamp>,
    pub updated: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pruned: Option<Pruned>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotation: Option<RunAnnotation>,
    /// Whether it was removed, and nothing has started or been saved under its name since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_removed: bool,
    /// The attempts before this position are from before a removal.
    #[serde(default, skip_serializing_if = "record::is_default")]
    pub first_attempt: usize,
    /// Whether a copy of one of its former checkpoints has ended its last removal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_revived: bool,
}

/// An attempt, with the config, labels and tags that the run had from its start on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AttemptState {
    pub id: Id,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    pub status: Status,
    pub environment: Environment,
    pub keep: Option<Retention>,
    pub config: Arc<Config>,
    pub labels: Arc<Labels>,
    pub tags: Vec<String>,
    /// Whether it wrote to another store and was only copied here. Such an attempt never takes the run over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git_dirty: Option<bool>,
}

impl RunState {
    pub(super) fn start(&mut self, start: Start) {
        let mut tags = self.tags().to_vec();
        add_tags(&mut tags, start.tags);
        if let Some(annotation) = &mut self.annotation {
            annotation.tags.clone_from(&tags);
        }
        let before = self.listed_attempts().last();
        let attempt = AttemptState {
            id: start.id,
            started: start.started,
            ended: None,
            status: Status::Running,
            environment: start.environment,
            keep: start.keep,
            config: start.config.map(Arc::new).or(before.map(|before| before.config.clone())).unwrap_or_default(),
            labels: start.labels.map(Arc::new).or(before.map(|before| before.labels.clone())).unwrap_or_default(),
            tags,
            foreign: false,
            process: start.process,
            git_dirty: start.git_dirty,
        };
        if start.restart {
            (self.first_sequence, self.owner) = (self.next_sequence, Some(self.attempts.len()));
            (self.restarted, self.pruned) = (Some(start.started), None);
        }
        self.attempts.push(attempt);
        (self.status, self.is_removed) = (Status::Running, false);
        self.touch(start.started);
    }

    pub(super) fn end(&mut self, attempt: Id, status: Status, ended: Timestamp) {
        let Some(position) = self.position(attempt) else { return };
        (self.attempts[position].status, self.attempts[position].ended) = (status, Some(ended));
        if self.sets_run_status(position) {
            self.status = status;
        }
        self.touch(ended);
    }

    /// Returns the position of the attempt whose settings the checkpoint has.
    pub(super) fn commit(&mut self, record: &Record, copied: bool) -> Option<usize> {
        self.touch(record.created);
        let position = record.attempt.and_then(|attempt| self.position(attempt));
        self.is_removed &= record.tracker.is_none();
        if !copied {
            return position;
        }
        self.hold(record.id, record.sequence);
        // A tracked save never takes the run over.
        if position.is_some() && record.tracker.is_none() {
            (self.owner, self.status) = (self.owner.max(position), Status::Running);
        }
        position.or(self.last_attempt())
    }

    pub(super) fn rewind(&mut self, id: Id, from: u64, to: u64) {
        self.held.remove(&(from, id));
        self.hold(id, to);
    }

    pub(super) fn hold(&mut self, id: Id, sequence: u64) {
        self.is_removed = false;
        self.held.insert((sequence, id));
        self.next_sequence = self.next_sequence.max(sequence.saturating_add(1));
    }

    fn touch(&mut self, time: Timestamp) {
        self.created.get_or_insert(time);
        self.updated = Some(time);
    }

    pub fn position(&self, attempt: Id) -> Option<usize> {
        self.attempts.iter().rposition(|known| known.id == attempt)
    }

    /// Its attempts since it was last removed.
    pub fn listed_attempts(&self) -> &[AttemptState] {
        self.attempts.get(self.first_attempt..).unwrap_or_default()
    }

    fn last_attempt(&self) -> Option<usize> {
        (self.first_attempt..self.attempts.len()).next_back()
    }

    /// The rules of the attempt that saved last, or of a `prune` since its start. `None` keeps all.
    pub fn keep(&self) -> Option<&Retention> {
        let attempt = self.owner.or(self.last_attempt());
        self.pruned_since(attempt).or_else(|| self.attempts.get(attempt?)?.keep.as_ref())
    }

    /// What `RUN@best` goes by. The metric of a `prune` outlasts attempts that have none.
    pub fn ranked_by(&self) -> Option<&Best> {
        self.keep().and_then(|keep| keep.best.as_ref()).or_else(|| self.pruned_since(None)?.best.as_ref())
    }

    /// Fails if an attempt that started after `attempt` has taken the run.
    pub fn check_owner(&self, name: &str, attempt: Id) -> Result<()> {
        let Some(owner) = self.owner.filter(|&owner| self.position(attempt).is_some_and(|own| own < owner)) else {
            return Ok(());
        };
        let AttemptState { environment, started, .. } = &self.attempts[owner];
        let message = format!("run {name:?} was taken over by a job started at {started:.0} on {}", environment.host);
        Err(Error::new(ErrorKind::RunTakenOver, message)
            .hint("stop this process, or give each job a run name of its own"))
    }
}

impl Catalog {
    pub fn attempt(&self, start: &Start) -> Option<&AttemptState> {
        let run = self.runs.get(&start.run)?;
        run.attempts.get(run.position(start.id)?)
    }

    /// The sequence number that makes a checkpoint its run's latest, even if lost entries are restored later.
    pub fn next_sequence(&self, run: &str) -> u64 {
        self.runs.get(run).map_or(0, |run| run.next_sequence).saturating_add(self.lost_count)
    }

    /// The held checkpoints of a run since its last restart, oldest first.
    pub fn held_in_order(&self, run: &str) -> impl DoubleEndedIterator<Item = &CheckpointEntry> {
        let held = self.runs.get(run).into_iter().flat_map(|run| run.held.range((run.first_sequence, Id::MIN)..));
        held.filter_map(|(_, id)| self.checkpoints.get(id))
    }

    /// Like [`held_in_order`](Self::held_in_order) without tracked files. Resuming and retention consider only these.
    pub fn resumable(&self, run: &str) -> impl DoubleEndedIterator<Item = &CheckpointEntry> {
        self.held_in_order(run).filter(|saved| saved.record.tracker.is_none())
    }

    /// Why `keep` keeps each [`resumable`](Self::resumable) checkpoint once the `coming` ones have been saved.
    pub fn reasons(&self, run: &str, keep: &Retention, coming: &[Candidate]) -> Vec<(Id, Vec<Reason>)> {
        let next = coming.first().and_then(|first| first.branch);
        let abandoned = if keep.best.is_some() { self.abandoned(run, next) } else { HashSet::new() };
        let held = self
            .resumable(run)
            .map(|saved| Candidate { abandoned: abandoned.contains(&saved.record.id), ..saved.candidate() });
        let candidates: Vec<_> = held.chain(coming.iter().copied()).collect();
        self.resumable(run).map(|saved| saved.record.id).zip(retention::reasons(&candidates, keep)).collect()
    }

    /// The checkpoints that `keep` drops once the `coming` ones have been saved, oldest first.
    pub fn expired(&self, run: &str, keep: &Retention, coming: &[Candidate]) -> Vec<Id> {
        self.reasons(run, keep, coming)
            .into_iter()
            .filter(|(_, reasons)| reasons.is_empty())
            .map(|(id, _)| id)
            .collect()
    }

    /// The most recent rules with a `best` since the run's last restart. Those of an attempt that has only opened the
    /// run count only if there are no others.
    pub fn best_rules(&self, run: &str) -> Option<&Retention> {
        let run = self.runs.get(run)?;
        let restart = run.attempts.iter().rposition(|attempt| Some(attempt.started) == run.restarted);
        let attempts = run.attempts.iter().enumerate().skip(restart.unwrap_or(0).max(run.first_attempt));
        let of_attempts = attempts.filter_map(|(position, attempt)| {
            let was_applied = attempt.foreign || run.owner.is_some_and(|owner| position <= owner);
            Some((was_applied, position + 1, attempt.keep.as_ref()?))
        });
        let prunes = run.pruned.iter().map(|pruned| pruned.ranked.as_deref().unwrap_or(pruned));
        let all = of_attempts.chain(prunes.map(|pruned| (true, pruned.attempts, &pruned.rules.keep)));
        let ranked = all.filter(|(.., keep)| keep.best.is_some());
        ranked.max_by_key(|(was_applied, order, _)| (*was_applied, *order)).map(|(.., keep)| keep)
    }

    /// The change that makes a checkpoint its run's latest.
    pub fn rewinding(&self, saved: &CheckpointEntry) -> Result<Change> {
        saved.held_content()?;
        let (sequence, time) = (self.next_sequence(&saved.record.run), Some(record::now()));
        Ok(Change::Rewind { checkpoint: saved.record.id, sequence, time })
    }

    /// The best checkpoint of the run's present line. It is a damaged one only if no intact one has a score.
    pub fn best(&self, run: &str) -> Option<&CheckpointEntry> {
        let (best, abandoned) = (self.runs.get(run)?.ranked_by()?, self.abandoned(run, None));
        let among = |damaged: bool| {
            let held = self
                .held_in_order(run)
                .filter(|saved| saved.damaged == damaged && !abandoned.contains(&saved.record.id));
            best.rank(held.map(|saved| (saved, &saved.record.details.metrics))).first().map(|(saved, _)| *saved)
        };
        among(false).or_else(|| among(true))
    }
}

impl CheckpointEntry {
    pub fn candidate(&self) -> Candidate<'_> {
        let Record { details, created, has_nan, .. } = &self.record;
        let (pinned, registered) = (self.pinned, !self.versions.is_empty());
        Candidate {
            details,
            created: *created,
            has_nan: *has_nan,
            pinned,
            registered,
            damaged: self.damaged,
            abandoned: false,
            branch: None,
        }
    }
}
