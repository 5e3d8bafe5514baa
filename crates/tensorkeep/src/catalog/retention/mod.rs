//! Which checkpoints of a run stay, and why: a pure function of their records and its rules.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use super::Branch;
use crate::schema::keep::Retention;
use crate::schema::record::Details;

/// Why a checkpoint is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It is the newest of its run.
    Newest,
    /// [`Keep::last`](crate::Keep::last).
    Last,
    /// [`Keep::best`](crate::Keep::best), among all or on the present line.
    Best,
    /// [`Keep::every`](crate::Keep::every).
    Every,
    /// [`Keep::every_steps`](crate::Keep::every_steps).
    EverySteps,
    /// It is the newest whose tensors are free of NaN, and newer ones are not.
    NoNan,
    /// It is the newest of its name.
    Name,
    /// It is pinned.
    Pin,
    /// It is a version of a model, and not an archived one.
    Registered,
    /// Its run keeps everything.
    All,
    /// Tracking recorded it, and its rules for that path keep it.
    Tracked,
    /// It is from before its run was restarted.
    BeforeRestart,
    /// [`Retention::unscored`].
    Unscored,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What retention needs to know of a checkpoint.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub details: &'a Details,
    pub created: Timestamp,
    pub has_nan: bool,
    pub pinned: bool,
    pub registered: bool,
    pub damaged: bool,
    /// Whether the run has gone back to an earlier step, and on without it.
    pub abandoned: bool,
    /// For one that is about to be saved, the branch that it continues.
    pub branch: Option<Branch>,
}

impl<'a> Candidate<'a> {
    /// A checkpoint that is about to be saved.
    pub fn new(details: &'a Details, created: Timestamp, has_nan: bool) -> Self {
        Self {
            details,
            created,
            has_nan,
            pinned: false,
            registered: false,
            damaged: false,
            abandoned: false,
            branch: None,
        }
    }
}

/// The reasons to keep each of `candidates`, which come oldest first. One with none is to be dropped.
pub(crate) fn reasons(candidates: &[Candidate], keep: &Retention) -> Vec<Vec<Reason>> {
    let all: Vec<_> = candidates.iter().copied().enumerate().collect();
    // The rules run a second time without the damaged ones, which must never take the place of an intact one.
    let intact: Vec<_> = all.iter().copied().filter(|(_, candidate)| !candidate.damaged).collect();
    let mut reasons = vec![Vec::new(); candidates.len()];
    for (index, reason) in chosen(&all, keep).into_iter().chain(chosen(&intact, keep)) {
        reasons[index].push(reason);
    }
    for reasons in &mut reasons {
        reasons.sort();
        reasons.dedup();
    }
    reasons
}

fn chosen(candidates: &[(usize, Candidate)], keep: &Retention) -> Vec<(usize, Reason)> {
    let mut chosen = Vec::new();
    let mut choose = |reason, indexes: Vec<usize>| chosen.extend(indexes.into_iter().map(|index| (index, reason)));
    let newest = |count: u64| candidates.iter().rev().take(count as usize).map(|(index, _)| *index).collect();

    choose(Reason::Newest, newest(1));
    if candidates.last().is_some_and(|(_, newest)| newest.has_nan) {
        choose(Reason::NoNan, last_of_each(candidates, |candidate| (!candidate.has_nan).then_some(())));
    }
    choose(Reason::Name, last_of_each(candidates, |candidate| candidate.details.name.as_ref()));
    let every = |fits: fn(&Candidate) -> bool| {
        candidates.iter().filter(move |(_, candidate)| fits(candidate)).map(|(index, _)| *index).collect()
    };
    choose(Reason::Pin, every(|candidate| candidate.pinned));
    choose(Reason::Registered, every(|candidate| candidate.registered));
    choose(Reason::Last, newest(keep.last.unwrap_or(0)));
    if let Some(period) = keep.every {
        choose(Reason::Every, last_of_each(candidates, |candidate| Some(period.number_at(candidate.created))));
    }
    if let Some(stretch) = keep.every_steps {
        let mut by_step = candidates.to_vec();
        by_step.sort_by_key(|(_, candidate)| candidate.details.step);
        let furthest = last_of_each(&by_step, |candidate| Some(candidate.details.step?.div_ceil(stretch.max(1))));
        choose(Reason::EverySteps, furthest);
    }
    if let Some(best) = &keep.best {
        for with_abandoned in [true, false] {
            let ranked = candidates.iter().filter(|(_, candidate)| with_abandoned || !candidate.abandoned);
            let ranked = best.rank(ranked.map(|(index, candidate)| (*index, &candidate.details.metrics)));
            choose(Reason::Best, ranked.into_iter().map(|(index, _)| index).collect());
        }
        let unscored =
            candidates.iter().rev().filter(|(_, candidate)| !candidate.details.metrics.contains_key(&best.by));
        choose(Reason::Unscored, unscored.take(keep.unscored.unwrap_or(0) as usize).map(|(index, _)| *index).collect());
    }
    chosen
}

fn last_of_each<'a, K: Ord>(
    candidates: &[(usize, Candidate<'a>)],
    group: impl Fn(&Candidate<'a>) -> Option<K>,
) -> Vec<usize> {
    let mut last = BTreeMap::new();
    for (index, candidate) in candidates {
        if let Some(group) = group(candidate) {
            last.insert(group, *index);
        }
    }
    last.into_values().collect()
}

#[cfg(test)]
mod tests;
