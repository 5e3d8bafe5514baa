//! The order of a run's checkpoints in one store, and how it relates to the order in another.
//!
//! Sequence numbers work like a logical clock: a save or rewind comes after every checkpoint that its store knows. So
//! two stores agree on the order unless each has gone on without the other's latest. Only then do timestamps decide.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::catalog::{Catalog, CheckpointEntry};
use crate::schema::log::Change;
use crate::util::id::Id;

/// A run as one store had it at one moment.
#[derive(Default)]
pub(crate) struct RunHistory {
    pub run: String,
    pub restarted: Option<Timestamp>,
    pub first_sequence: u64,
    pub next_sequence: u64,
    /// The held checkpoints since the last restart, oldest first.
    pub held: Vec<HistoryEntry>,
    /// The sequence numbers of all checkpoints that have or once had content here.
    pub known: HashMap<Id, u64>,
}

pub(crate) struct HistoryEntry {
    pub id: Id,
    pub sequence: u64,
    pub label: String,
    pub rewound: Option<Timestamp>,
    /// When it was rewound to or its attempt started, and then when it was saved: a newer attempt outranks an older.
    pub age: (Timestamp, Timestamp),
    pub tracked: bool,
    pub damaged: bool,
}

/// How a checkpoint joins its run at the destination.
#[derive(Default)]
pub(crate) struct Placement {
    /// `None` keeps the sequence number that it has at the source.
    pub sequence: Option<u64>,
    /// What else goes into the same entry.
    pub changes: Vec<Change>,
}

impl RunHistory {
    pub fn of(catalog: &Catalog, name: &str) -> Self {
        let Some(run) = catalog.runs.get(name) else { return Self { run: name.into(), ..Self::default() } };
        let entry = |CheckpointEntry { record, rewound, settings, damaged, .. }: &CheckpointEntry| {
            let attempt = settings.filter(|_| record.attempt.is_some()).and_then(|position| run.attempts.get(position));
            let since = rewound.or(attempt.map(|attempt| attempt.started)).unwrap_or(record.created);
            HistoryEntry {
                id: record.id,
                sequence: record.sequence,
                label: record.label(),
                rewound: *rewound,
                age: (since, record.created),
                tracked: record.tracker.is_some(),
                damaged: *damaged,
            }
        };
        let known = catalog.checkpoints.values().filter(|saved| saved.copied && saved.record.run == name);
        Self {
            run: name.into(),
            restarted: run.restarted,
            first_sequence: run.first_sequence,
            next_sequence: run.next_sequence,
            held: catalog.held_in_order(name).map(entry).collect(),
            known: known.map(|saved| (saved.record.id, saved.record.sequence)).collect(),
        }
    }

    /// The history without tracked files, which a training loop ignores.
    pub fn resumable(catalog: &Catalog, name: &str) -> Self {
        let mut history = Self::of(catalog, name);
        history.held.retain(|entry| !entry.tracked);
        history
    }

    /// Whether the store knows this checkpoint, at this sequence number or a later one.
    pub fn has(&self, id: Id, sequence: u64) -> bool {
        self.known.get(&id).is_some_and(|&known| known >= sequence)
    }

    pub fn knows(&self, entry: &HistoryEntry) -> bool {
        self.has(entry.id, entry.sequence)
    }

    pub fn head(&self) -> Option<&HistoryEntry> {
        self.held.last()
    }

    fn find(&self, id: Id) -> Option<&HistoryEntry> {
        self.held.iter().find(|entry| entry.id == id)
    }

    /// Where a push puts the checkpoint `id` of this history.
    pub fn placement_in(&self, there: &Self, id: Id) -> Placement {
        let Some(own) = self.find(id) else { return Placement::default() };
        let is_earlier =
            |other: &HistoryEntry| self.known.get(&other.id).is_some_and(|&sequence| sequence < own.sequence);
        let mut placement = Placement::default();
        match there.find(id) {
            Some(held) if own.rewound > held.rewound && own.sequence > held.sequence => {
                placement.changes.push(Change::Rewind { checkpoint: id, sequence: own.sequence, time: own.rewound });
            }
            Some(_) => return placement,
            // A rewind there may have taken its sequence number. If it follows all shared checkpoints, it goes last.
            None if there.head().is_some_and(|head| is_earlier(head) && head.sequence >= own.sequence)
                && there.held.iter().all(|other| is_earlier(other) || !self.known.contains_key(&other.id)) =>
            {
                placement.sequence = Some(there.next_sequence);
            }
            None => {}
        }
        let is_left_behind = |head: &HistoryEntry| is_earlier(head) && head.sequence < self.first_sequence;
        if self.restarted > there.restarted && there.head().is_none_or(is_left_behind) {
            let (run, sequence, time) = (self.run.clone(), self.first_sequence, self.restarted);
            placement.changes.push(Change::CopyRestart { run, sequence, time });
        }
        placement
    }

    /// Whether pushing `id` has displaced a latest that this history does not know, or has left `id` behind another.
    pub fn would_surprise(&self, before: &Self, after: &Self, id: Id) -> bool {
        let (Some(own), Some(former), Some(latest)) = (self.known.get(&id), before.head(), after.head()) else {
            return false;
        };
        match self.known.get(&former.id) {
            _ if former.id == id => false,
            Some(sequence) => latest.id != id && sequence < own,
            // If the destination knew `id` already, it has merely gone further.
            None => latest.id == id || before.known.get(&id).is_none_or(|sequence| sequence < own),
        }
    }
}
