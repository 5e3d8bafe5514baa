//! One round of updating a mirror: send metadata, agree on the order, apply retention there, and send one checkpoint.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::catalog::{Catalog, CheckpointEntry};
use crate::chunks::Context;
use crate::curves;
use crate::replication::Mirror;
use crate::replication::fetch::{holds, mark_damaged};
use crate::replication::history::{HistoryEntry, Placement, RunHistory};
use crate::replication::reconcile::{Histories, append_if_any};
use crate::replication::records::Records;
use crate::replication::transfer::Transfer;
use crate::replication::update::RunMetadata;
use crate::schema::log::Change;
use crate::schema::record::Start;
use crate::training::attempt::AttemptWriter;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Id;

/// How often points are sent between two saves.
pub(super) const POINTS_INTERVAL: Duration = Duration::from_secs(30);

/// Chooses the tracked files to drop from the mirror. It is also given those that the local store has dropped.
pub(crate) type TrackedRules = Box<dyn Fn(&Catalog, &HashSet<Id>) -> Vec<Id> + Send + Sync>;

pub(crate) struct MirrorSync {
    local: Context,
    mirror: Mirror,
    writer: Arc<AttemptWriter>,
    /// `None` for a training loop, which mirrors all but tracked files.
    tracked_rules: Option<TrackedRules>,
    /// The same attempt, as the mirror has it.
    remote: Option<AttemptWriter>,
    /// The checkpoints that were held locally in any round, and those that could not be read.
    seen: HashSet<Id>,
    damaged: HashSet<Id>,
    sent_the_newest: bool,
    /// The length of the local log when there was last nothing to do.
    settled_at: Option<u64>,
    /// The length of the local log when the mirror was last updated between rounds.
    updated_at: Option<u64>,
    /// When points were last sent, and how many flushes there had been by then.
    points_sent: (Instant, u64),
}

/// How a round ended.
pub(super) enum SyncOutcome {
    More,
    Settled,
    /// The mirror is reachable, but this attempt may not write to its run.
    Refused(Error),
}

impl MirrorSync {
    pub fn new(
        local: Context,
        mirror: Mirror,
        writer: Arc<AttemptWriter>,
        tracked_rules: Option<TrackedRules>,
    ) -> Self {
        let (remote, seen, damaged, sent_the_newest, settled_at, updated_at) = Default::default();
        let points_sent = (Instant::now(), 0);
        Self {
            local,
            mirror,
            writer,
            tracked_rules,
            remote,
            seen,
            damaged,
            sent_the_newest,
            settled_at,
            updated_at,
            points_sent,
        }
    }

    fn run(&self) -> &str {
        &self.writer.start.run
    }

    pub(super) fn is_tracking(&self) -> bool {
        self.tracked_rules.is_some()
    }

    fn history(&self, catalog: &Catalog) -> RunHistory {
        if self.is_tracking() {
            RunHistory::of(catalog, self.run())
        } else {
            RunHistory::resumable(catalog, self.run())
        }
    }

    /// Refuses a run that the mirror has already. It is for a loop that began with neither a restore nor a restart.
    pub(super) fn check_run_is_new(&self) -> Result<SyncOutcome> {
        let mirror = self.mirror.ensure(&self.local)?;
        let theirs = mirror.read(|catalog| Ok(self.history(catalog)))?;
        Ok(theirs.head().map_or(SyncOutcome::More, |latest| {
            let (run, mirror, latest) = (self.run(), &self.mirror, &latest.label);
            let error =
                Error::conflict(format!("run {run:?} already has checkpoints in the mirror {mirror}, up to {latest}"));
            SyncOutcome::Refused(error.hint("call restore() first to continue it, or pass restart=True to start over"))
        }))
    }

    /// Passes on what other processes have pinned, registered or annotated, without waiting for the next save.
    pub(super) fn update_while_idle(&mut self) -> Result<()> {
        self.send_new_points(POINTS_INTERVAL)?;
        // Polling a bucket every few seconds would cost money.
        if self.settled_at.is_none() || self.local.storage.is_remote() {
            return Ok(());
        }
        let entries = Some(self.local.read_or_empty(|catalog| Ok(catalog.next))?);
        if entries != self.settled_at && entries != self.updated_at {
            let mirror = self.mirror.open(&self.local)?;
            RunMetadata::of(self.run(), &self.local, &mirror).send_to_mirror(&mirror)?;
            self.updated_at = entries;
        }
        Ok(())
    }

    /// Sends the points that have been written, unless it has done so within `interval`.
    pub(super) fn send_new_points(&mut self, interval: Duration) -> Result<()> {
        let (when, flushes) = self.points_sent;
        // Other processes may have joined a tracked attempt.
        let may_have_new = self.is_tracking() || flushes != self.writer.recorder.flushes();
        if self.remote.is_none() || when.elapsed() < interval || !may_have_new {
            return Ok(());
        }
        self.send_points(&self.mirror.open(&self.local)?)
    }

    /// A failure is only a warning, so that it keeps no checkpoint from the mirror.
    fn send_points(&mut self, mirror: &Context) -> Result<()> {
        let flushes = self.writer.recorder.flushes();
        let sent = curves::copy::copy(&self.local, mirror, self.run());
        self.points_sent = (Instant::now(), if sent.is_ok() { flushes } else { self.points_sent.1 });
        sent.map(drop).or_else(|error| curves::copy::warn_of_failure(&self.local, self.run(), error))
    }

    /// Forces a full round if the mirror has lost a checkpoint. An unreachable mirror does not count as a loss.
    pub(super) fn look_for_losses(&mut self) {
        let is_settled = |catalog: &Catalog| self.settled_at == Some(catalog.next);
        let Some(ours) = self.local.peek(|catalog| is_settled(catalog).then(|| self.history(catalog))) else { return };
        let lacks_one = |catalog: &Catalog| {
            let is_valid = |id| catalog.checkpoints.get(&id).is_some_and(|saved| saved.held && !saved.damaged);
            Ok(ours.held.iter().any(|one| one.tracked == self.is_tracking() && !one.damaged && !is_valid(one.id)))
        };
        if matches!(self.mirror.open(&self.local).and_then(|mirror| mirror.read_or_empty(lacks_one)), Ok(true)) {
            self.settled_at = None;
        }
    }

    pub(super) fn sync_once(&mut self) -> Result<SyncOutcome> {
        match self.try_sync_once() {
            Err(error) if *error.kind() == ErrorKind::RunTakenOver => {
                Ok(SyncOutcome::Refused(error.context(format!("in the mirror {}", self.mirror))))
            }
            other => other,
        }
    }

    fn try_sync_once(&mut self) -> Result<SyncOutcome> {
        let id = self.writer.start.id;
        let own = self.local.read_or_empty(|catalog| {
            let run = catalog.runs.get(self.run()).filter(|_| self.settled_at != Some(catalog.next));
            let Some((run, position)) = run.and_then(|run| Some((run, run.position(id)?))) else { return Ok(None) };
            let attempt = &run.attempts[position];
            let start = Start { restart: self.writer.start.restart, ..attempt.as_start(self.run()) };
            let end = attempt.ended.map(|ended| (attempt.status, ended));
            Ok(Some((start, end, run.owner == Some(position), self.history(catalog), catalog.next)))
        })?;
        let Some((start, end, leads, ours, entries)) = own else { return Ok(SyncOutcome::Settled) };
        self.seen.extend(ours.held.iter().map(|entry| entry.id));

        let mirror = self.mirror.open(&self.local)?;
        let has_start = |catalog: &Catalog| catalog.runs.get(&start.run).is_some_and(|run| run.position(id).is_some());
        let recorder = self.writer.recorder.clone();
        let remote = self.remote.get_or_insert_with(|| AttemptWriter::new(start.clone(), recorder));
        if !mirror.read_or_empty(|catalog| Ok(has_start(catalog)))? {
            self.mirror.ensure(&self.local)?;
            remote.begin(&mirror)?;
        }
        // Pins and metrics go first, since retention depends on them. They are sent even after a takeover.
        RunMetadata::of(self.run(), &self.local, &mirror).send_to_mirror(&mirror)?;
        self.send_points(&mirror)?;
        if self.reconcile(&mirror, ours, leads)? {
            self.send_records(&mirror)?;
            let next = self.next_to_send(&mirror);
            let outcome = self
                .apply_retention(&mirror, next.is_none())
                .and_then(|()| next.map_or(Ok(()), |id| self.send(&mirror, id)));
            self.writer.unprotect(&self.local);
            outcome?;
            if next.is_some() {
                return Ok(SyncOutcome::More);
            }
        }
        if let Some((status, ended)) = end {
            let run = self.run().to_owned();
            append_if_any(&mirror, |catalog| {
                let is_open = catalog.attempt(&start).is_some_and(|attempt| attempt.ended.is_none());
                if is_open { vec![Change::End { run: run.clone(), attempt: id, status, ended }] } else { Vec::new() }
            })?;
        }
        self.settled_at = Some(entries);
        Ok(SyncOutcome::Settled)
    }

    fn check_owner(&self, catalog: &Catalog) -> Result<()> {
        let run = catalog.runs.get(self.run()).filter(|_| !self.is_tracking());
        run.map_or(Ok(()), |run| run.check_owner(self.run(), self.writer.start.id))
    }

    /// Returns whether checkpoints may be sent. Until the attempt `leads`, which it does once it has saved or
    /// restarted, it sends nothing to a mirror that is ahead.
    fn reconcile(&self, mirror: &Context, ours: RunHistory, leads: bool) -> Result<bool> {
        let histories = Histories { ours, theirs: mirror.peek(|catalog| self.history(catalog)) };
        if self.is_tracking() {
            return histories.append(&self.local, mirror).map(|()| true);
        }
        if !leads && (histories.mirror_is_ahead() || mirror.peek(|catalog| self.check_owner(catalog)).is_err()) {
            return Ok(false);
        }
        // An older attempt may have committed a checkpoint there between our last read and our commit.
        let overtakes = mirror.peek(|catalog| {
            self.check_owner(catalog)?;
            let latest = catalog.resumable(self.run()).next_back().filter(|saved| saved.rewound.is_none());
            let latest = latest.map(|saved| &saved.record);
            Ok(leads
                && latest
                    .is_some_and(|latest| latest.attempt.is_some() && !histories.ours.known.contains_key(&latest.id)))
        })?;
        if histories.reconcile(&self.local, mirror, false, overtakes)?
            && let Some(warning) = histories.warning(false, &self.mirror.to_string())
        {
            self.local.watcher.warning(&warning);
        }
        Ok(true)
    }

    /// Sends the renames of tracked files, the attempt's inputs and library versions, and the records that have no content.
    fn send_records(&self, mirror: &Context) -> Result<()> {
        let (changes, records) = self.local.peek(|catalog| {
            let mut changes = Vec::new();
            for CheckpointEntry { record, .. } in catalog.held_in_order(self.run()) {
                let checkpoint = record.id;
                if let (Some(path), true) = (record.path.clone(), record.tracker.is_some()) {
                    let (name, step) = (record.details.name.clone(), record.details.step);
                    changes.push(Change::Rename { checkpoint, path, name, step });
                }
            }
            let inputs = catalog.runs.get(self.run()).into_iter().flat_map(|run| &run.inputs);
            let inputs = inputs.filter(|(attempt, _)| *attempt == self.writer.start.id);
            let mut without_content: Vec<_> = inputs.clone().map(|(_, input)| *input).collect();
            changes.extend(inputs.map(|&(attempt, checkpoint)| Change::Input {
                run: self.run().into(),
                attempt,
                checkpoint,
            }));
            let tracked = if self.is_tracking() { catalog.tracked(self.run()) } else { Vec::new() };
            without_content.extend(tracked.iter().filter(|(_, saved)| !saved.copied).map(|(_, saved)| saved.record.id));
            (changes, Records::of(catalog, &without_content))
        });
        let own = self.local.peek(|catalog| catalog.attempt(&self.writer.start).map(|own| own.as_copy(self.run())));
        let sent = append_if_any(mirror, |catalog| {
            let held = |id: &Id| catalog.checkpoints.get(id).filter(|saved| saved.held);
            let is_new = |change: &&Change| match change {
                Change::Rename { checkpoint, path, .. } => {
                    held(checkpoint).is_some_and(|saved| saved.record.path.as_ref() != Some(path))
                }
                Change::Input { run, attempt, checkpoint } => {
                    catalog.runs.get(run).is_none_or(|run| !run.inputs.contains(&(*attempt, *checkpoint)))
                }
                _ => true,
            };
            let mut copies = records.update_for(catalog, None).changes;
            if let Some((own, there)) = own.as_ref().zip(catalog.attempt(&self.writer.start))
                && there.lacks_versions_of(&own.start)
            {
                copies.push(Change::CopyAttempt(Box::new(own.clone())));
            }
            copies.into_iter().chain(changes.iter().filter(is_new).cloned()).collect()
        });
        sent.map(drop)
    }

    /// Alternates between the newest and the oldest, so that a slow mirror stays fresh and still gets the older ones.
    fn next_to_send(&mut self, mirror: &Context) -> Option<Id> {
        let valid: HashSet<Id> = mirror.peek(|catalog| {
            let held = catalog.runs.get(self.run()).into_iter().flat_map(|run| &run.held);
            held.map(|(_, id)| *id)
                .filter(|id| catalog.checkpoints.get(id).is_some_and(|saved| !saved.damaged))
                .collect()
        });
        // It is chosen and protected under the catalog's lock, so that retention cannot drop it in between.
        let (next, is_newest) = self.local.peek(|catalog| {
            let history = self.history(catalog);
            let expired = if self.is_tracking() { Vec::new() } else { self.writer.expired(catalog) };
            let is_ours = |entry: &&HistoryEntry| entry.tracked == self.is_tracking() && !expired.contains(&entry.id);
            // One that was saved since this round began has no agreed sequence number yet.
            let is_ready =
                |one: &&HistoryEntry| self.seen.contains(&one.id) && !one.damaged && !self.damaged.contains(&one.id);
            let mut waiting =
                history.held.iter().filter(is_ours).filter(is_ready).filter(|one| !valid.contains(&one.id));
            let next = if self.sent_the_newest { waiting.next() } else { waiting.next_back() }?.id;
            self.writer.protect(next);
            Some((next, history.head().is_some_and(|head| head.id == next)))
        })?;
        self.sent_the_newest = is_newest;
        Some(next)
    }

    fn send(&mut self, mirror: &Context, id: Id) -> Result<()> {
        let arrange = |catalog: &Catalog| self.check_owner(catalog).map(|()| Placement::default());
        match (Transfer { from: &self.local, to: mirror, id, named: None }).run(&arrange) {
            Err(error) if error.is_damage() => {
                self.damaged.insert(id);
                mark_damaged(&self.local, id);
                self.local.watcher.warning(&error.to_string());
                Ok(())
            }
            Err(error)
                if *error.kind() == ErrorKind::NotFound && !self.local.read(|catalog| Ok(holds(catalog, id)))? =>
            {
                Ok(())
            }
            sent => sent.map(drop).inspect_err(|_| self.sent_the_newest = false),
        }
    }

    /// The mirror keeps all that is held locally, so nothing is sent twice. Most failures here are only warnings.
    fn apply_retention(&self, mirror: &Context, has_all: bool) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let held: HashSet<Id> =
            self.local.peek(|catalog| catalog.held_in_order(self.run()).map(|saved| saved.record.id).collect());
        let gone = self.seen.difference(&held).copied().filter(|_| has_all).collect();
        let expired = |catalog: &Catalog| {
            let is_owner = catalog.runs.get(self.run()).is_some_and(|run| run.owner == run.position(remote.start.id));
            let mut expired = match &self.tracked_rules {
                Some(rules) => rules(catalog, &gone),
                None if is_owner => remote.expired(catalog),
                None => Vec::new(),
            };
            expired.retain(|id| !held.contains(id));
            expired
        };
        if mirror.peek(expired).is_empty() {
            return Ok(());
        }
        let dropped = mirror.transact(|catalog| {
            let checkpoints = expired(catalog);
            catalog.check_complete()?;
            Ok((if checkpoints.is_empty() { Vec::new() } else { vec![Change::Drop { checkpoints }] }, ()))
        });
        match dropped.and_then(|()| remote.clean_up(mirror, false)) {
            Err(error) if error.is_storage() || *error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => self
                .local
                .watcher
                .warning(&error.context("could not delete old checkpoints from the mirror").to_string()),
            Ok(_) => {}
        }
        Ok(())
    }
}
