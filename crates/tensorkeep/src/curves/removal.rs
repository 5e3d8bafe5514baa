//! Frees the points of removed runs, apart from those that forks still show.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::branches::{Branch, Runs, listings};
use super::line::Line;
use super::{despite_merges, merge, or_warn};
use crate::chunks::Context;
use crate::schema::history::{self, BranchId, Listing};
use crate::schema::log::{Change, CopiedAttempt};
use crate::schema::record::{Start, Status};
use crate::util::error::Result;
use crate::util::id::Id;

/// The branches of a run, and all that its line may run through, now or after a rewind. Some come twice.
pub(super) fn needed_by<'a>(runs: &'a Runs, run: &'a str) -> impl Iterator<Item = (&'a str, &'a Branch)> {
    let own =
        runs.0.get(run).into_iter().flat_map(|found| {
            found.branches.iter().filter(|branch| !branch.is_removed || found.held.contains(&branch.id))
        });
    // A line leaves the present branches of its run only through one of these.
    let is_way_out = move |branch: &&Branch| {
        let is_present = |id| runs.0.get(run).and_then(|found| found.branch(id)).is_some_and(|it| !it.is_removed);
        branch.origin.as_ref().is_some_and(|origin| origin.run != run || !is_present(origin.branch))
    };
    let lines = own.clone().filter(is_way_out).map(move |branch| Line::up_to(runs, run, Some((branch.id, None))));
    let inherited = lines.flat_map(|line| Vec::from_iter(line.parts().map(|part| (part.run, part.branch))));
    own.map(move |branch| (run, branch)).chain(inherited)
}

/// The changes that tell the log of the attempts that only the run's points know, so that a removal covers them too.
pub(crate) fn attempts_of_points(context: &Context, run: &str) -> Result<Vec<(Id, Change)>> {
    let loaded = despite_merges(|| Runs::load(context, &[run]));
    let runs = or_warn(context, loaded, &format!("could not delete all logged metrics of the removed run {run:?}"))?;
    let branches = runs.0.get(run).into_iter().flat_map(|found| &found.branches).filter(|it| !it.segments.is_empty());
    let attempts: BTreeMap<Id, i64> = branches.filter_map(|it| Some((it.id.attempt?, it.started))).collect();
    let change = |(id, started)| {
        let started = Timestamp::from_microsecond(started).unwrap_or_default();
        let attempt =
            CopiedAttempt { start: Start::bare(id, run, started), status: Status::Finished, ended: Some(started) };
        (id, Change::CopyAttempt(Box::new(attempt)))
    };
    Ok(attempts.into_iter().map(change).collect())
}

/// Returns the bytes freed, or with `dry_run` an estimate. It also merges what killed writers have left.
pub(crate) fn collect(context: &Context, dry_run: bool) -> Result<u64> {
    let directories = HashSet::<String>::from_iter(history::directories(&*context.storage)?);
    if directories.is_empty() {
        return Ok(0);
    }
    let (all, once_removed) = context.read(|catalog| {
        catalog.check_complete()?;
        let has_points = |name: &String| directories.contains(&history::directory_of(name));
        let removed =
            catalog.runs.iter().filter(|(name, run)| (run.is_removed || run.first_attempt > 0) && has_points(name));
        Ok((Vec::from_iter(catalog.runs.keys().cloned()), Vec::from_iter(removed.map(|(name, _)| name.clone()))))
    })?;
    let mut freed = collect_removed(context, &all, &once_removed, dry_run)?;
    for directory in &directories {
        context.check_interrupt()?;
        freed += merge::tidy(context, directory, dry_run)?;
    }
    Ok(freed)
}

fn collect_removed(context: &Context, all: &[String], once_removed: &[String], dry_run: bool) -> Result<u64> {
    let listed = listings(context, once_removed)?;
    if listed.iter().all(|listing| listing.current.is_empty()) {
        return Ok(0);
    }
    let names = Vec::from_iter(all.iter().map(String::as_str));
    let runs = despite_merges(|| Runs::load(context, &names))?;
    if let Some(run) = runs.0.iter().filter(|(_, run)| run.is_damaged).map(|(name, _)| name).min() {
        context.watcher.warning(&format!(
            "the metrics of removed runs are not deleted: the history of run {run:?} is damaged, and may need them\n\
             hint: run `tensorkeep repair`"
        ));
        return Ok(0);
    }
    let needed: HashSet<(&str, BranchId)> =
        names.iter().flat_map(|run| needed_by(&runs, run)).map(|(run, branch)| (run, branch.id)).collect();
    let mut freed = 0;
    for (run, Listing { mut current, covered, .. }) in once_removed.iter().zip(listed) {
        let branches = runs.0.get(run).into_iter().flat_map(|found| &found.branches);
        let writers = |are_needed: bool| -> HashSet<Id> {
            let chosen = branches.clone().filter(|branch| needed.contains(&(run, branch.id)) == are_needed);
            chosen.flat_map(|branch| &branch.segments).map(|segment| segment.name.writer).collect()
        };
        // Nobody can tell whose a segment is of which a repair has saved nothing, so it goes only with the whole run.
        let is_gone = writers(true).is_empty() && context.peek(|it| it.runs.get(run).is_some_and(|run| run.is_removed));
        let unneeded = writers(false);
        current.extend(covered);
        current.retain(|(name, _)| is_gone || unneeded.contains(&name.writer));
        // In this order, a clean-up that is broken off leaves no gap.
        current.sort_by_key(|(name, _)| std::cmp::Reverse(*name));
        freed += match dry_run {
            true => current.iter().map(|(_, size)| size).sum(),
            false => merge::delete(context, &history::directory_of(run), &current)?,
        };
    }
    Ok(freed)
}
