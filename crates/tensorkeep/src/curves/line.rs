//! The true line of a run: which steps of which branches lead to its present state, and which were abandoned.

use std::collections::{BTreeSet, HashSet};

use super::branches::{Branch, Rewind, Run, Runs};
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
    /// `None` if no point of that name is on the line.
    fn last_step(&self, name: &str) -> Option<u64> {
        let Some(end) = self.end else { return Some(u64::MAX) };
        let saves = self.branch.segments.iter().flat_map(|segment| &segment.index.saves);
        let saves = saves.filter(|save| save.step == end);
        match saves.clone().filter_map(|save| save.behind.get(name)).min() {
            Some(first_after) => first_after.checked_sub(1),
            None => Some(saves.filter_map(|save| save.ahead.get(name)).fold(end, |a, &b| a.max(b))),
        }
    }
}

/// The steps at which a branch has a name on the line.
#[derive(Clone, Copy)]
struct Span {
    first: u64,
    last: u64,
    logged: i64,
}

/// Where the line enters a run, going back.
struct Entry<'a> {
    run: &'a str,
    is_removed: bool,
    end: Option<u64>,
    /// When the fork began. What has happened to this run since means nothing to it.
    time: i64,
}

/// What rewinds and a restart have left of a branch outside a loop: nothing, or all up to an optional step.
fn rest_of(branch: &Branch, rewinds: &[Rewind], restarted: Option<i64>) -> Option<Option<u64>> {
    if restarted.is_some_and(|time| branch.until < time) {
        return None;
    }
    let later = &rewinds[rewinds.partition_point(|rewind| rewind.time < branch.until)..];
    // A rewind to what has come of an earlier one does not undo that.
    let cuts = later.last().into_iter().chain(later.iter().rfind(|rewind| rewind.saved <= branch.until));
    // Checkpoints outside any attempt have no start but their first.
    let began = branch.first_saved.map(|first| if branch.started < 0 { first } else { branch.started });
    let is_passed = |rewind: &Rewind| Some(rewind.saved) < began;
    (!cuts.clone().any(is_passed)).then(|| cuts.filter_map(|rewind| rewind.step).min())
}

impl<'a> Line<'a> {
    pub fn of(runs: &'a Runs, run: &'a str) -> Self {
        Self::up_to(runs, run, runs.0.get(run).and_then(|found| found.head))
    }

    /// The line that the run would have with this head.
    pub fn up_to(runs: &'a Runs, run: &'a str, head: Option<(BranchId, Option<u64>)>) -> Self {
        let branches_of = |run: &str| runs.0.get(run).into_iter().flat_map(|run| &run.branches);
        let mut entries = vec![Entry { run, is_removed: false, end: None, time: i64::MAX }];
        let (mut next, mut seen) = (head.map(|(id, end)| (run, id, end)), HashSet::new());
        let mut resumed = Vec::<Part>::new();
        while let Some((of_run, id, end)) = next.take().filter(|(run, id, _)| seen.insert((*run, *id))) {
            let branch = runs.0.get(of_run).and_then(|found| found.branch(id));
            if entries.iter().all(|entry| entry.run != of_run) {
                let time = resumed.last().map_or(i64::MAX, |fork| fork.branch.started);
                entries.push(Entry { run: of_run, is_removed: branch.is_some_and(|it| it.is_removed), end, time });
            }
            if let Some(branch) = branch.filter(|_| id.number.is_some()) {
                resumed.push(Part { run: of_run, branch, end });
                next = branch.origin.as_ref().map(|Origin { run, branch, step }| (&**run, *branch, Some(*step)));
            }
        }
        resumed.reverse();
        let mut line = Self { run, loose: Vec::new(), resumed, left: Vec::new() };
        for entry in entries.iter().rev() {
            runs.0.get(entry.run).into_iter().for_each(|found| line.add_loose(found, entry));
        }
        let rewind = runs.0.get(run).and_then(|found| found.rewinds.last());
        for Entry { run: of_run, .. } in entries {
            let others = branches_of(of_run).filter(|one| one.id.number.is_some() && !seen.contains(&(of_run, one.id)));
            for branch in others {
                if !line.add_scores(of_run, branch, rewind) && of_run == run && !branch.is_removed {
                    line.left.push(branch);
                }
            }
        }
        line
    }

    /// Adds what a run has logged outside a training loop.
    fn add_loose(&mut self, found: &'a Run, &Entry { run, is_removed, end, time }: &Entry<'a>) {
        let rewinds = &found.rewinds[..found.rewinds.partition_point(|rewind| rewind.time <= time)];
        let first = self.resumed.iter().find(|part| part.run == run).map(|part| part.branch.started);
        let last_rewind = rewinds.last().filter(|rewind| Some(rewind.time) > found.restarted);
        // A restore or a rewind may have gone back to before the restart.
        let since = first.into_iter().chain(last_rewind.map(|rewind| rewind.saved)).fold(time, i64::min);
        let restarted = found.restarted.filter(|restarted| *restarted <= since);
        let origin = self.resumed.first().and_then(|part| part.branch.origin.as_ref()).filter(|it| it.run == run);
        let is_listed = |branch: &Branch| branch.is_removed == is_removed || (found.is_revived && !branch.is_removed);
        for branch in found.branches.iter().filter(|branch| branch.id.number.is_none() && is_listed(branch)) {
            let restored = origin.filter(|origin| origin.branch == branch.id).map(|origin| origin.step);
            let rest = match rest_of(branch, rewinds, restarted) {
                Some(cut) => Some(cut.map(|cut| cut.max(restored.unwrap_or(0)))),
                None => restored.map(Some),
            };
            match rest {
                Some(cut) => self.loose.push(Part { run, branch, end: cut.into_iter().chain(end).min() }),
                None => self.left.extend((run == self.run).then_some(branch)),
            }
        }
    }

    /// Adds a branch that has restored a checkpoint of the line, and logged without training. Returns whether it did.
    fn add_scores(&mut self, run: &'a str, branch: &'a Branch, rewind: Option<&Rewind>) -> bool {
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
        // A rewind cuts only what was there before it.
        let end = end.filter(|_| !(is_last && rewind.is_some_and(|rewind| rewind.sequence < branch.sequence)));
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
            let steps = curve.steps();
            kept.push(curve);
            steps.map(|(first, last)| Span { first, last, logged: part.branch.logged })
        };
        let (mut first_so_far, mut replayed, mut spans) = (None, None::<(u64, u64)>, Vec::new());
        for part in self.resumed.iter().rev() {
            let last = part.last_step(name).min(Some(replayed.map_or(u64::MAX, |(_, first)| first - 1)));
            let span = split(part, last, part.end.or(replayed.map(|(origin, _)| origin)));
            first_so_far = first_so_far.into_iter().chain(span.map(|span| span.first)).min();
            spans.extend(span);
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
            let whole = Curve::of(part.branch, name);
            let Some((first, _)) = whole.steps() else { continue };
            // What was logged before it is no rival, unless they share steps.
            let is_rival = |span: &&Span| {
                span.logged >= part.branch.logged || whole.within(span.first, span.last).steps().is_some()
            };
            let first_later = spans.iter().filter(is_rival).map(|span| span.first).min();
            let last = first_later.map_or(Some(u64::MAX), |first| first.checked_sub(1)).min(part.last_step(name));
            spans.extend(split(part, last, last.filter(|last| first <= *last)));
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
