//! The present line of a run: the checkpoints that lead to its latest. Going back to an earlier step abandons the rest.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use super::{Catalog, CheckpointEntry};
use crate::schema::record::Record;
use crate::util::id::Id;

/// The saves of one attempt between two of its restores. Each has the restored checkpoint as its first parent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Branch {
    pub attempt: Id,
    /// Counts the attempt's branches from 1. It is 0 in records of the first release.
    pub number: u32,
    pub origin: Option<Id>,
}

impl Branch {
    pub fn of(record: &Record) -> Option<Self> {
        Some(Self { attempt: record.attempt?, number: record.branch, origin: record.details.parents.first().copied() })
    }

    /// A load under tracking may add a parent, so the origin tells branches apart only where there is no number.
    fn key(self) -> Self {
        Self { origin: self.origin.filter(|_| self.number == 0), ..self }
    }
}

impl Catalog {
    /// The held checkpoints that do not lead to the run's latest, or else to the `next` save.
    pub fn abandoned(&self, run: &str, next: Option<Branch>) -> HashSet<Id> {
        let is_trained = |saved: &&CheckpointEntry| saved.record.attempt.is_some();
        let up_to = |saved: &CheckpointEntry| Some((Branch::of(&saved.record)?, saved.record.created));
        let head = self.resumable(run).rfind(|saved| is_trained(saved) || saved.rewound.is_some());
        let mut part = next.map(|next| (next, Timestamp::MAX)).or_else(|| up_to(head?));
        let mut ends = HashMap::new();
        while let Some((branch, end)) = part.filter(|(branch, _)| !ends.contains_key(&branch.key())) {
            ends.insert(branch.key(), end);
            let origin = branch.origin.and_then(|id| self.checkpoints.get(&id));
            part = origin.filter(|origin| origin.record.run == run).and_then(up_to);
        }
        let is_off_line = |saved: &&CheckpointEntry| {
            up_to(saved).is_some_and(|(branch, created)| ends.get(&branch.key()).is_none_or(|end| created > *end))
        };
        let mut abandoned: HashSet<Id> = self.resumable(run).filter(is_off_line).map(|saved| saved.record.id).collect();
        // What was saved or imported outside a loop need not have parents, so only a rewind can pass over it.
        if let Some(CheckpointEntry { record: target, .. }) = self.resumable(run).rfind(|saved| saved.rewound.is_some())
        {
            let others = self.resumable(run).filter(|saved| !is_trained(saved)).map(|saved| &saved.record);
            let passed = others.filter(|record| record.sequence < target.sequence && record.created > target.created);
            abandoned.extend(passed.map(|record| record.id));
        }
        abandoned
    }
}
