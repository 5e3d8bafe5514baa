//! A run's checkpoints as marks along its steps.

use std::collections::HashMap;

use tensorkeep::{Checkpoint, Id, RetentionStatus};

/// A later one is drawn over an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Dropped,
    Kept,
    Damaged,
    Best,
}

impl Mark {
    pub fn of_held(is_damaged: bool, is_best: bool) -> Self {
        match (is_damaged, is_best) {
            (true, _) => Self::Damaged,
            (false, true) => Self::Best,
            (false, false) => Self::Kept,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Dropped => "dropped",
            Self::Kept => "kept",
            Self::Damaged => "damaged",
            Self::Best => "best",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Point<'a> {
    pub x: u64,
    pub mark: Mark,
    pub checkpoint: &'a Checkpoint,
}

impl<'a> Point<'a> {
    /// What `x` counts, and the points in its order. A run without steps counts its saves.
    pub fn of(newest_first: &'a [Checkpoint], standings: &HashMap<Id, RetentionStatus>) -> (&'static str, Vec<Self>) {
        let has_steps = newest_first.iter().any(|checkpoint| checkpoint.step.is_some());
        let point = |(checkpoint, save): (&'a Checkpoint, u64)| {
            let standing = standings.get(&checkpoint.id);
            let mark = standing.map_or(Mark::Dropped, |standing| Mark::of_held(checkpoint.damaged, standing.best));
            Some(Self { x: if has_steps { checkpoint.step? } else { save }, mark, checkpoint })
        };
        let saves =
            newest_first.iter().rev().filter(|checkpoint| checkpoint.is_copied() || !checkpoint.metrics.is_empty());
        let mut points: Vec<_> = saves.zip(1..).filter_map(point).collect();
        points.sort_by_key(|point| point.x);
        (if has_steps { "step" } else { "save" }, points)
    }
}
