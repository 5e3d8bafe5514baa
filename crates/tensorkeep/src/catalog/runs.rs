//! One run in the catalog: its attempts, the order of its checkpoints, and who may write to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::retention::{self, Candidate, Reason};
use super::{Catalog, CheckpointEntry, add_tags};
use crate::schema::keep::{Best, Keep};
use crate::schema::log::Change;
use crate::schema::record::{self, Config, Environment, Labels, Record, Start, Status};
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
}

/// An attempt, with the config, labels and tags that the run had from its start on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AttemptState {
    pub id: Id,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    pub status: Status,
    pub environment: Environment,
    pub keep: Option<Keep>,
    pub config: Arc<Config>,
    pub labels: Arc<Labels>,
    pub tags: Vec<String>,
    /// Whether it wrote to another store and was only copied here. Such an attempt never takes the run over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
}

impl RunState {
    pub(super) fn start(&mut self, start: Start) {
        let before = self.attempts.last();
        let mut tags = before.map(|before| before.tags.clone()).unwrap_or_default();
        add_tags(&mut tags, start.tags);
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
        };
        if start.restart {
            (self.first_sequence, self.owner) = (self.next_sequence, Some(self.attempts.len()));
            self.restarted = Some(start.started);
        }
        self.attempts.push(attempt);
        self.status = Status::Running;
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
        if !copied {
            return position;
        }
        self.hold(record.id, record.sequence);
        // A tracked save never takes the run over.
        if position.is_some() && record.tracker.is_none() {
            (self.owner, self.status) = (self.owner.max(position), Status::Running);
        }
        position.or(self.attempts.len().checked_sub(1))
    }

    pub(super) fn rewind(&mut self, id: Id, from: u64, to: u64) {
        self.held.remove(&(from, id));
        self.hold(id, to);
    }

    pub(super) fn hold(&mut self, id: Id, sequence: u64) {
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

    /// The rules of the attempt that saved last. `None` keeps all.
    pub fn keep(&self) -> Option<&Keep> {
        self.owner.map_or(self.attempts.last(), |owner| self.attempts.get(owner))?.keep.as_ref()
    }

    /// Fails if an attempt that started after `attempt` has taken the run.
    pub fn check_owner(&self, name: &str, attempt: Id) -> Result<()> {
        let Some(owner) = self.owner.filter(|&owner| self.position(attempt).is_some_and(|own| own < owner)) else {
            return Ok(());
        };
        let AttemptState { environment, started, .. } = &self.attempts[owner];
        let message =
            format!("run {name:?} was taken over by an attempt started at {started:.0} on {}", environment.host);
        Err(Error::new(ErrorKind::RunTakenOver, message)
            .hint("stop this process, or give each job a run name of its own"))
    }
}

impl Catalog {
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

    /// Why `keep` keeps each [`resumable`](Self::resumable) checkpoint.
    pub fn reasons(&self, run: &str, keep: &Keep) -> Vec<(Id, Vec<Reason>)> {
        let candidates: Vec<_> = self.resumable(run).map(CheckpointEntry::candidate).collect();
        self.resumable(run).map(|saved| saved.record.id).zip(retention::reasons(&candidates, keep)).collect()
    }

    /// The checkpoints that `keep` drops once the `coming` ones have been saved, oldest first.
    pub fn expired(&self, run: &str, keep: &Keep, coming: &[Candidate]) -> Vec<Id> {
        let candidates: Vec<_> =
            self.resumable(run).map(CheckpointEntry::candidate).chain(coming.iter().copied()).collect();
        let judged = self.resumable(run).zip(retention::reasons(&candidates, keep));
        judged.filter(|(_, reasons)| reasons.is_empty()).map(|(saved, _)| saved.record.id).collect()
    }

    /// The most recent `best` rule since the run's last restart. The rule of an attempt that has only opened the run
    /// counts only if there is no other.
    pub fn best_rule(&self, run: &str) -> Option<&Best> {
        let run = self.runs.get(run)?;
        let restart = run.attempts.iter().rposition(|attempt| Some(attempt.started) == run.restarted);
        let rules = run.attempts.iter().enumerate().skip(restart.unwrap_or(0)).filter_map(|(position, attempt)| {
            let was_applied = attempt.foreign || run.owner.is_some_and(|owner| position <= owner);
            Some((was_applied, attempt.keep.as_ref()?.best.as_ref()?))
        });
        rules.max_by_key(|(was_applied, _)| *was_applied).map(|(_, rule)| rule)
    }

    /// The change that makes a checkpoint its run's latest.
    pub fn rewinding(&self, saved: &CheckpointEntry) -> Result<Change> {
        saved.held_content()?;
        let (sequence, time) = (self.next_sequence(&saved.record.run), Some(record::now()));
        Ok(Change::Rewind { checkpoint: saved.record.id, sequence, time })
    }

    /// The run's best checkpoint by the metric of its `Keep`. It is a damaged one only if no intact one has a score.
    pub fn best(&self, run: &str) -> Option<&CheckpointEntry> {
        let best = self.runs.get(run)?.keep()?.best.as_ref()?;
        let among = |damaged: bool| {
            let held = self.held_in_order(run).filter(|saved| saved.damaged == damaged);
            best.rank(held.map(|saved| (saved, &saved.record.details.metrics))).first().map(|(saved, _)| *saved)
        };
        among(false).or_else(|| among(true))
    }
}

impl CheckpointEntry {
    pub fn candidate(&self) -> Candidate<'_> {
        let Record { details, created, has_nan, .. } = &self.record;
        let (pinned, registered) = (self.pinned, !self.versions.is_empty());
        Candidate { details, created: *created, has_nan: *has_nan, pinned, registered, damaged: self.damaged }
    }
}
