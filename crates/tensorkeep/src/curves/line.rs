//! The true line of a run: which steps of which branches lead to its present state, and which were abandoned.

use std::collections::{BTreeSet, HashSet};

use super::branches::{Branch, Runs};
use super::curve::Curve;
use crate::schema::history::{BranchId, Origin};
use crate::util::id::Id;

/// A branch on the line.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub run: &'a str,
    pub branch: &'a Branch,
    /// The step of the checkpoint from which the line goes on elsewhere.
    end: Option<u64>,
}

pub(super) struct Line<'a> {
    run: &'a str,
    /// What was logged outside a training loop, oldest first.
    loose: Vec<Part<'a>>,
    /// The branches of training loops, oldest first. Each begins where the one before ends.
    resumed: Vec<Part<'a>>,
    /// The run's other branches.
    left: Vec<&'a Branch>,
}

/// Points that are not on the line.
pub(super) struct Abandoned<'a> {
    pub curve: Curve<'a>,
    /// The step from which the line went over the same steps again.
    pub resumed_at: Option<u64>,
}

impl Part<'_> {
    fn last_step(&self, name: &str) -> u64 {
        let Some(end) = self.end else { return u64::MAX };
        let saves = self.branch.segments.iter().flat_map(|segment| &segment.index.saves);
        saves.filter(|save| save.step == end).filter_map(|save| save.ahead.get(name)).fold(end, |a, &b| a.max(b))
    }
}

impl<'a> Line<'a> {
    pub fn of(runs: &'a Runs, run: &'a str) -> Self {
        Self::up_to(runs, run, runs.0.get(run).and_then(|found| found.head))
    }

    /// The line that the run would have with this head.
    pub fn up_to(runs: &'a Runs, run: &'a str, head: Option<(BranchId, Option<u64>)>) -> Self {
        let branches_of = |run: &str| runs.0.get(run).into_iter().flat_map(|run| &run.branches);
        let loose_of = |run, is_removed, end| {
            let loose = branches_of(run).filter(move |one| one.id.number.is_none() && one.is_removed == is_removed);
            loose.rev().map(move |branch| Part { run, branch, end })
        };
        let (mut loose, mut resumed) = (Vec::from_iter(loose_of(run, false, None)), Vec::<Part>::new());
        let (mut next, mut seen, mut seen_runs) =
            (head.map(|(id, end)| (run, id, end)), HashSet::new(), HashSet::from([run]));
        while let Some((of_run, id, end)) = next.take().filter(|(run, id, _)| seen.insert((*run, *id))) {
            let branch = runs.0.get(of_run).and_then(|found| found.branch(id));
            if seen_runs.insert(of_run) {
                loose.extend(loose_of(of_run, branch.is_some_and(|branch| branch.is_removed), end));
            }
            if let Some(branch) = branch.filter(|_| id.number.is_some()) {
                resumed.push(Part { run: of_run, branch, end });
                next = branch.origin.as_ref().map(|Origin { run, branch, step }| (&**run, *branch, Some(*step)));
            }
        }
        loose.reverse();
        resumed.reverse();
        let mut line = Self { run, loose, resumed, left: Vec::new() };
        for of_run in seen_runs {
            let others = branches_of(of_run).filter(|one| one.id.number.is_some() && !seen.contains(&(of_run, one.id)));
            for branch in others {
                if !line.add_scores(of_run, branch) && of_run == run && !branch.is_removed {
                    line.left.push(branch);
                }
            }
        }
        line
    }

    /// Adds a branch that has restored a checkpoint of the line, and logged without training. Returns whether it did.
    fn add_scores(&mut self, run: &'a str, branch: &'a Branch) -> bool {
        let Some(origin) = branch.origin.as_ref().filter(|_| !branch.has_trained) else { return false };
        let has_origin = |part: &Part| {
            (part.run, part.branch.id) == (&origin.run, origin.branch) && part.end.is_none_or(|end| origin.step <= end)
        };
        if !self.parts().any(has_origin) || (run == self.run && branch.is_removed) {
            return false;
        }
        let before = self.resumed.iter().rposition(|part| part.run == run && part.branch.rank < branch.rank);
        let position = before.or_else(|| self.resumed.iter().position(has_origin)).map_or(0, |before| before + 1);
        let is_last = position == self.resumed.len() && run == self.run;
        let end = before.map_or((!is_last).then_some(origin.step), |before| self.resumed[before].end);
        self.resumed.insert(position, Part { run, branch, end });
        true
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part<'a>> {
        self.loose.iter().chain(&self.resumed)
    }

    pub fn names(&self, with_abandoned: bool) -> BTreeSet<&'a str> {
        let left = self.left.iter().copied().filter(|_| with_abandoned);
        let names_in = |branch: &'a Branch| {
            branch.segments.iter().flat_map(|segment| segment.index.series.keys()).chain(branch.scores.keys())
        };
        self.parts().map(|part| part.branch).chain(left).flat_map(names_in).map(String::as_str).collect()
    }

    /// The steps at which training went on from a checkpoint.
    pub fn resumes(&self) -> Vec<u64> {
        let trained = self.resumed.iter().filter(|part| part.branch.has_trained);
        trained.filter_map(|part| Some(part.branch.origin.as_ref()?.step)).collect()
    }

    pub fn checkpoints(&self) -> HashSet<Id> {
        let of_part = |part: &Part<'a>| {
            let end = part.end.unwrap_or(u64::MAX);
            part.branch.checkpoints.iter().filter(move |(step, _)| *step <= end).map(|(_, id)| *id)
        };
        self.parts().flat_map(of_part).collect()
    }

    /// The points of one name on the line, and the run's own that are not.
    pub fn curve(&self, name: &'a str) -> (Curve<'a>, Vec<Abandoned<'a>>) {
        let (mut kept, mut abandoned) = (Vec::new(), Vec::new());
        let mut split = |part: &Part<'a>, last: Option<u64>, resumed_at: Option<u64>| {
            let whole = Curve::of(part.branch, name);
            let first_left = last.map_or(Some(0), |last| last.checked_add(1)).filter(|_| part.run == self.run);
            abandoned.extend(first_left.map(|first| Abandoned { curve: whole.within(first, u64::MAX), resumed_at }));
            let curve = last.map(|last| whole.within(0, last)).unwrap_or_default();
            let first = curve.steps().map(|(first, _)| first);
            kept.push(curve);
            first
        };
        let (mut first_so_far, mut replayed) = (None, None::<(u64, u64)>);
        for part in self.resumed.iter().rev() {
            let last = part.last_step(name).min(replayed.map_or(u64::MAX, |(_, first)| first - 1));
            let first = split(part, Some(last), part.end.or(replayed.map(|(origin, _)| origin)));
            first_so_far = first_so_far.into_iter().chain(first).min();
            // A loop without ticks shows that it trains only by logging the name past its origin.
            let origin = part.branch.origin.as_ref().filter(|_| !part.branch.has_trained && part.end.is_none());
            replayed = origin
                .map(|origin| origin.step)
                .zip(first_so_far)
                .filter(|(origin, first)| origin < first)
                .or(replayed);
        }
        // Nothing says where these were resumed, so each ends where a later one begins to log the name.
        for part in self.loose.iter().rev() {
            let before_later = first_so_far.map_or(Some(u64::MAX), |first| first.checked_sub(1));
            let last = before_later.map(|last| last.min(part.last_step(name)));
            let resumed_at =
                Curve::of(part.branch, name).steps().and_then(|(first, _)| last.filter(|last| first <= *last));
            first_so_far = split(part, last, resumed_at).or(first_so_far);
        }
        abandoned.reverse();
        let is_resumed_from =
            |origin: &&Origin| self.resumed.iter().any(|part| part.branch.origin.as_ref() == Some(origin));
        for branch in &self.left {
            let resumed_at = branch.origin.as_ref().filter(is_resumed_from).map(|origin| origin.step);
            abandoned.push(Abandoned { curve: Curve::of(branch, name), resumed_at });
        }
        abandoned.retain(|one| one.curve.steps().is_some());
        (Curve::joined(kept.into_iter().rev()), abandoned)
    }
}
