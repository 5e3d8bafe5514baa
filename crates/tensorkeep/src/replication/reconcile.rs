//! Brings a store and its mirror to one order of a run, before any checkpoint moves between them.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::history::{HistoryEntry, RunHistory};
use crate::catalog::{Catalog, CheckpointEntry};
use crate::chunks::Context;
use crate::schema::log::Change;
use crate::util::error::Result;
use crate::util::id::Id;

/// The same run in the local store and in the mirror.
pub(crate) struct Histories {
    pub ours: RunHistory,
    pub theirs: RunHistory,
}

impl Histories {
    /// Whether each has gone on without the other's latest, so that sequence numbers cannot tell which is newer.
    fn has_diverged(&self) -> bool {
        let (Some(our), Some(their)) = (self.ours.head(), self.theirs.head()) else { return false };
        let is_tie = our.sequence == their.sequence && our.id != their.id;
        is_tie || !(self.ours.knows(their) || self.theirs.knows(our))
    }

    fn has_two_restarts(&self) -> bool {
        self.ours.restarted != self.theirs.restarted
    }

    pub fn mirror_is_ahead(&self) -> bool {
        let Self { ours, theirs } = self;
        let age =
            |history: &RunHistory| history.head().map(|head| head.age).max(history.restarted.map(|time| (time, time)));
        let sequence = |history: &RunHistory| history.head().map(|head| head.sequence);
        if self.has_two_restarts() || self.has_diverged() {
            age(theirs) > age(ours)
        } else {
            sequence(theirs) > sequence(ours)
        }
    }

    fn ranked(&self, mirror_wins: bool) -> (&RunHistory, &RunHistory) {
        if mirror_wins { (&self.theirs, &self.ours) } else { (&self.ours, &self.theirs) }
    }

    /// The checkpoints of both, in the order in which a restore tries them.
    pub fn newest_first(&self) -> Vec<Id> {
        let (winner, loser) = self.ranked(self.mirror_is_ahead());
        let counts = |entry: &&HistoryEntry| !self.has_two_restarts() && entry.sequence >= winner.first_sequence;
        let mut all: Vec<_> = winner.held.iter().rev().chain(loser.held.iter().rev().filter(counts)).collect();
        if !self.has_diverged() {
            all.sort_by_key(|entry| Reverse(entry.sequence));
        }
        let mut seen = HashSet::new();
        all.into_iter().map(|entry| entry.id).filter(|id| seen.insert(*id)).collect()
    }

    /// Returns a warning if the winner passes over a checkpoint that it does not know.
    pub fn warning(&self, mirror_wins: bool, location: &str) -> Option<String> {
        let (winner, loser) = self.ranked(mirror_wins);
        let passed = loser.head().filter(|head| !head.damaged && !winner.knows(head))?;
        let newer = winner.head().map_or("its restart", |head| &head.label);
        let (wins, loses) = if mirror_wins { ("there", "here") } else { ("here", "there") };
        (self.has_diverged() || self.has_two_restarts()).then(|| {
            format!(
                "run {:?} has another history in the mirror {location}: it goes on from {newer} {wins}, not from {} {loses}\n\
                 hint: to keep the other checkpoint, pin it; to continue from it, rewind to it",
                winner.run, passed.label
            )
        })
    }

    /// Renumbers the winner's checkpoints past the loser's where needed, in both stores. Nothing is dropped.
    ///
    /// `overtakes` treats them as diverged even if the loser has the winner's latest. Returns whether any moved.
    pub fn reconcile(&self, local: &Context, mirror: &Context, mirror_wins: bool, overtakes: bool) -> Result<bool> {
        let (winner, loser) = self.ranked(mirror_wins);
        let (leader, follower) = if mirror_wins { (mirror, local) } else { (local, mirror) };
        let leaves_behind = self.has_two_restarts() && !loser.held.is_empty();
        let first_sequence =
            winner.first_sequence.max(if leaves_behind { loser.next_sequence } else { loser.first_sequence });
        let rival = loser.head().filter(|_| overtakes || self.has_diverged());
        let restart = |catalog: &Catalog| {
            let known = catalog.runs.get(&winner.run).map_or((0, None), |run| (run.first_sequence, run.restarted));
            let (run, sequence, time) = (winner.run.clone(), first_sequence, winner.restarted);
            (known.0 < sequence || known.1 != time).then_some(Change::CopyRestart { run, sequence, time })
        };
        let is_new = |saved: &CheckpointEntry| {
            winner.head().is_some_and(|head| head.id == saved.record.id)
                || !loser.has(saved.record.id, saved.record.sequence)
        };
        let renumbered = append_if_any(leader, |catalog| {
            let mut changes = renumber(catalog, loser, |_| true, first_sequence, first_sequence);
            if let Some(rival) = rival.filter(|_| changes.is_empty()) {
                changes = renumber(catalog, loser, is_new, rival.sequence + 1, first_sequence);
            }
            changes.into_iter().chain(restart(catalog)).collect()
        })?;
        let winner = leader.peek(|catalog| RunHistory::of(catalog, &winner.run));
        append_if_any(follower, |catalog| follow(catalog, &winner).chain(restart(catalog)).collect())?;
        Ok(renumbered)
    }

    /// Orders tracked files, which have no history to continue: new local ones simply come after the mirror's.
    pub fn append(&self, local: &Context, mirror: &Context) -> Result<()> {
        let Self { ours, theirs } = self;
        let past_head = theirs.head().filter(|head| !ours.knows(head)).map_or(0, |head| head.sequence + 1);
        let is_new =
            |saved: &CheckpointEntry| saved.record.tracker.is_some() && !theirs.known.contains_key(&saved.record.id);
        append_if_any(local, |catalog| renumber(catalog, theirs, is_new, past_head.max(theirs.first_sequence), 0))?;
        let ours = local.peek(|catalog| RunHistory::of(catalog, &ours.run));
        append_if_any(mirror, |catalog| follow(catalog, &ours).collect()).map(drop)
    }
}

/// Appends the changes that `decide` returns, and says whether there were any. If not, it makes no request.
pub(crate) fn append_if_any(context: &Context, decide: impl Fn(&Catalog) -> Vec<Change> + Sync) -> Result<bool> {
    if context.peek(&decide).is_empty() {
        return Ok(false);
    }
    context.transact(|catalog| {
        let changes = decide(catalog);
        let any = !changes.is_empty();
        Ok((changes, any))
    })
}

/// Finds the first checkpoint for which `begins` holds. If its sequence number is below `floor`, it and those after it
/// get new numbers that follow all of `other`'s, and that start at `least` or higher.
fn renumber(
    catalog: &Catalog,
    other: &RunHistory,
    begins: impl Fn(&CheckpointEntry) -> bool,
    floor: u64,
    least: u64,
) -> Vec<Change> {
    let moved: Vec<_> = catalog.held_in_order(&other.run).skip_while(|saved| !begins(saved)).collect();
    if moved.first().is_none_or(|first| first.record.sequence >= floor) {
        return Vec::new();
    }
    let next = catalog.next_sequence(&other.run).max(other.next_sequence).max(least);
    let ids = moved.into_iter().map(|saved| saved.record.id);
    ids.zip(next..).map(|(checkpoint, sequence)| Change::Rewind { checkpoint, sequence, time: None }).collect()
}

/// Gives each held checkpoint the sequence number that it has in `other`, if that is later.
fn follow(catalog: &Catalog, other: &RunHistory) -> impl Iterator<Item = Change> {
    let is_behind = |entry: &&HistoryEntry| {
        catalog.checkpoints.get(&entry.id).is_some_and(|saved| saved.held && saved.record.sequence < entry.sequence)
    };
    let rewind =
        |entry: &HistoryEntry| Change::Rewind { checkpoint: entry.id, sequence: entry.sequence, time: entry.rewound };
    other.held.iter().filter(is_behind).map(rewind)
}
