//! The order of a run's checkpoints in one store, and how it relates to the order in another.
//!
//! Places count like a logical clock: what a store saves or rewinds comes after all that it has heard of. So two
//! stores agree on the order unless each has gone on without the other's latest. Only then does the time decide.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::catalog::{Catalog, Saved};
use crate::schema::log::Change;
use crate::util::id::Id;

/// A run as one store had it at one moment.
#[derive(Default)]
pub(crate) struct Line {
    pub run: String,
    pub restarted: Option<Timestamp>,
    pub first_place: u64,
    pub next_place: u64,
    /// Those since the last restart, oldest first.
    pub held: Vec<Placed>,
    /// The places of all that have or had content.
    pub known: HashMap<Id, u64>,
}

pub(crate) struct Placed {
    pub id: Id,
    pub place: u64,
    pub label: String,
    pub rewound: Option<Timestamp>,
    /// When it was rewound to or its attempt started, and then when it was saved: a newer attempt outranks an older.
    pub age: (Timestamp, Timestamp),
    pub tracked: bool,
    pub damaged: bool,
}

/// How a checkpoint joins its run at the destination.
#[derive(Default)]
pub(crate) struct Arrival {
    /// By default, the one that it has at the source.
    pub place: Option<u64>,
    /// What else goes into the same entry.
    pub changes: Vec<Change>,
}

impl Line {
    pub fn of(catalog: &Catalog, name: &str) -> Self {
        let Some(run) = catalog.runs.get(name) else { return Self { run: name.into(), ..Self::default() } };
        let placed = |Saved { record, rewound, settings, damaged, .. }: &Saved| {
            let attempt = settings.filter(|_| record.attempt.is_some()).and_then(|position| run.attempts.get(position));
            let since = rewound.or(attempt.map(|attempt| attempt.started)).unwrap_or(record.created);
            Placed {
                id: record.id,
                place: record.place,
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
            first_place: run.first_place,
            next_place: run.next_place,
            held: catalog.line(name).map(placed).collect(),
            known: known.map(|saved| (saved.record.id, saved.record.place)).collect(),
        }
    }

    /// Without tracked files, which a training loop leaves alone.
    pub fn resumable(catalog: &Catalog, name: &str) -> Self {
        let mut line = Self::of(catalog, name);
        line.held.retain(|placed| !placed.tracked);
        line
    }

    /// Whether it has heard of this checkpoint, at this place or a later one.
    pub fn has(&self, id: Id, place: u64) -> bool {
        self.known.get(&id).is_some_and(|&known| known >= place)
    }

    pub fn knows(&self, placed: &Placed) -> bool {
        self.has(placed.id, placed.place)
    }

    pub fn head(&self) -> Option<&Placed> {
        self.held.last()
    }

    fn find(&self, id: Id) -> Option<&Placed> {
        self.held.iter().find(|placed| placed.id == id)
    }

    /// Where a push puts the checkpoint `id` of this line.
    pub fn arrival_in(&self, there: &Self, id: Id) -> Arrival {
        let Some(own) = self.find(id) else { return Arrival::default() };
        let is_earlier = |other: &Placed| self.known.get(&other.id).is_some_and(|&place| place < own.place);
        let mut arrival = Arrival::default();
        match there.find(id) {
            Some(held) if own.rewound > held.rewound && own.place > held.place => {
                arrival.changes.push(Change::Rewind { checkpoint: id, place: own.place, time: own.rewound });
            }
            Some(_) => return arrival,
            // A rewind there may have used up its place. What follows all that both stores know still comes last.
            None if there.head().is_some_and(|head| is_earlier(head) && head.place >= own.place)
                && there.held.iter().all(|other| is_earlier(other) || !self.known.contains_key(&other.id)) =>
            {
                arrival.place = Some(there.next_place);
            }
            None => {}
        }
        let is_left_behind = |head: &Placed| is_earlier(head) && head.place < self.first_place;
        if self.restarted > there.restarted && there.head().is_none_or(is_left_behind) {
            let (run, place, time) = (self.run.clone(), self.first_place, self.restarted);
            arrival.changes.push(Change::CopyRestart { run, place, time });
        }
        arrival
    }

    /// Whether pushing `id` has hidden a latest that this line never heard of, or has left `id` hidden behind one.
    pub fn would_surprise(&self, before: &Self, after: &Self, id: Id) -> bool {
        let (Some(own), Some(former), Some(latest)) = (self.known.get(&id), before.head(), after.head()) else {
            return false;
        };
        match self.known.get(&former.id) {
            _ if former.id == id => false,
            Some(place) => latest.id != id && place < own,
            // If it knew this one, it has merely gone further.
            None => latest.id == id || before.known.get(&id).is_none_or(|place| place < own),
        }
    }
}
