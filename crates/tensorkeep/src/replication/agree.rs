//! Brings a store and its mirror to one order of a run, before any checkpoint moves between them.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::line::{Line, Placed};
use crate::catalog::{Catalog, Saved};
use crate::chunks::Context;
use crate::schema::log::Change;
use crate::util::error::Result;
use crate::util::id::Id;

/// The same run in the local store and in the mirror.
pub(crate) struct Pair {
    pub ours: Line,
    pub theirs: Line,
}

impl Pair {
    /// Whether each has gone on without the other's latest, so that places cannot tell which is newer.
    fn has_diverged(&self) -> bool {
        let (Some(our), Some(their)) = (self.ours.head(), self.theirs.head()) else { return false };
        let is_tie = our.place == their.place && our.id != their.id;
        is_tie || !(self.ours.knows(their) || self.theirs.knows(our))
    }

    fn has_two_restarts(&self) -> bool {
        self.ours.restarted != self.theirs.restarted
    }

    pub fn mirror_is_ahead(&self) -> bool {
        let Self { ours, theirs } = self;
        let age = |line: &Line| line.head().map(|head| head.age).max(line.restarted.map(|time| (time, time)));
        let place = |line: &Line| line.head().map(|head| head.place);
        if self.has_two_restarts() || self.has_diverged() {
            age(theirs) > age(ours)
        } else {
            place(theirs) > place(ours)
        }
    }

    fn ranked(&self, mirror_wins: bool) -> (&Line, &Line) {
        if mirror_wins { (&self.theirs, &self.ours) } else { (&self.ours, &self.theirs) }
    }

    /// The checkpoints of both, in the order in which a restore tries them.
    pub fn newest_first(&self) -> Vec<Id> {
        let (winner, loser) = self.ranked(self.mirror_is_ahead());
        let counts = |placed: &&Placed| !self.has_two_restarts() && placed.place >= winner.first_place;
        let mut all: Vec<_> = winner.held.iter().rev().chain(loser.held.iter().rev().filter(counts)).collect();
        if !self.has_diverged() {
            all.sort_by_key(|placed| Reverse(placed.place));
        }
        let mut seen = HashSet::new();
        all.into_iter().map(|placed| placed.id).filter(|id| seen.insert(*id)).collect()
    }

    /// What to tell the user if the winner passes over a checkpoint that it has never heard of.
    pub fn warning(&self, mirror_wins: bool, location: &str) -> Option<String> {
        let (winner, loser) = self.ranked(mirror_wins);
        let passed = loser.head().filter(|head| !head.damaged && !winner.knows(head))?;
        let newer = winner.head().map_or("its restart", |head| &head.label);
        let (wins, loses) = if mirror_wins { ("there", "here") } else { ("here", "there") };
        (self.has_diverged() || self.has_two_restarts()).then(|| {
            format!(
                "run {:?} has another history in the mirror {location}: it goes on from {newer} {wins}, not from {} {loses}\n\
                 hint: pin that one to keep it for good, or rewind to it",
                winner.run, passed.label
            )
        })
    }

    /// Moves the winner's checkpoints up past the loser's where need be, and has the loser follow. Nothing is dropped.
    ///
    /// `overtakes` counts the two as diverged even if the loser has the winner's latest. Returns whether any moved up.
    pub fn settle(&self, local: &Context, mirror: &Context, mirror_wins: bool, overtakes: bool) -> Result<bool> {
        let (winner, loser) = self.ranked(mirror_wins);
        let (leader, follower) = if mirror_wins { (mirror, local) } else { (local, mirror) };
        let leaves_behind = self.has_two_restarts() && !loser.held.is_empty();
        let first_place = winner.first_place.max(if leaves_behind { loser.next_place } else { loser.first_place });
        let rival = loser.head().filter(|_| overtakes || self.has_diverged());
        let restart = |catalog: &Catalog| {
            let known = catalog.runs.get(&winner.run).map_or((0, None), |run| (run.first_place, run.restarted));
            let (run, time) = (winner.run.clone(), winner.restarted);
            (known.0 < first_place || known.1 != time).then_some(Change::CopyRestart { run, place: first_place, time })
        };
        let is_new = |saved: &Saved| {
            winner.head().is_some_and(|head| head.id == saved.record.id)
                || !loser.has(saved.record.id, saved.record.place)
        };
        let lifted = change(leader, |catalog| {
            let mut changes = lift(catalog, loser, |_| true, first_place, first_place);
            if let (true, Some(rival)) = (changes.is_empty(), rival) {
                changes = lift(catalog, loser, is_new, rival.place + 1, first_place);
            }
            changes.into_iter().chain(restart(catalog)).collect()
        })?;
        let winner = leader.peek(|catalog| Line::of(catalog, &winner.run));
        change(follower, |catalog| follow(catalog, &winner).chain(restart(catalog)).collect())?;
        Ok(lifted)
    }

    /// For tracked files, which have no history to continue: what is new here simply comes after what is there.
    pub fn append(&self, local: &Context, mirror: &Context) -> Result<()> {
        let Self { ours, theirs } = self;
        let past_head = theirs.head().filter(|head| !ours.knows(head)).map_or(0, |head| head.place + 1);
        let is_new = |saved: &Saved| saved.record.tracker.is_some() && !theirs.known.contains_key(&saved.record.id);
        change(local, |catalog| lift(catalog, theirs, is_new, past_head.max(theirs.first_place), 0))?;
        let ours = local.peek(|catalog| Line::of(catalog, &ours.run));
        change(mirror, |catalog| follow(catalog, &ours).collect()).map(drop)
    }
}

/// Appends what `decide` returns, and says whether that was anything. It costs no request if there is nothing to do.
pub(crate) fn change(context: &Context, decide: impl Fn(&Catalog) -> Vec<Change> + Sync) -> Result<bool> {
    if context.peek(&decide).is_empty() {
        return Ok(false);
    }
    context.transact(|catalog| {
        let changes = decide(catalog);
        let any = !changes.is_empty();
        Ok((changes, any))
    })
}

/// Moves the line, from the first that `begins` on, past all of `other` and to `least` or more, if that one is below `floor`.
fn lift(catalog: &Catalog, other: &Line, begins: impl Fn(&Saved) -> bool, floor: u64, least: u64) -> Vec<Change> {
    let moved: Vec<_> = catalog.line(&other.run).skip_while(|saved| !begins(saved)).collect();
    if moved.first().is_none_or(|first| first.record.place >= floor) {
        return Vec::new();
    }
    let next = catalog.next_place(&other.run).max(other.next_place).max(least);
    let rewind = |(saved, place): (&Saved, u64)| Change::Rewind { checkpoint: saved.record.id, place, time: None };
    moved.into_iter().zip(next..).map(rewind).collect()
}

/// Gives each held checkpoint the place that it has in `other`, if that is later.
fn follow(catalog: &Catalog, other: &Line) -> impl Iterator<Item = Change> {
    let is_behind = |placed: &&Placed| {
        catalog.checkpoints.get(&placed.id).is_some_and(|saved| saved.held && saved.record.place < placed.place)
    };
    let rewind = |placed: &Placed| Change::Rewind { checkpoint: placed.id, place: placed.place, time: placed.rewound };
    other.held.iter().filter(is_behind).map(rewind)
}
