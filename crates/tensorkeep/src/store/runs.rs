//! Looking after whole runs: which are alive, and pruning, annotating and removing them.

use std::collections::HashSet;

use super::Store;
use super::annotate::{check_retagging, retagged};
use crate::catalog::{AttemptState, Catalog, Checkpoint, Run, RunState, did_you_mean};
use crate::curves::removal::attempts_of_points;
use crate::schema::heartbeat;
use crate::schema::keep::Retention;
use crate::schema::log::Change;
use crate::schema::record::{self, Annotation, Status};
use crate::storage::this_machine;
use crate::util::error::{Error, Result};
use crate::util::id::Id;

impl Store {
    /// All runs, by name.
    pub fn runs(&self) -> Result<Vec<Run>> {
        let (runs, alive) = (self.list(|catalog| catalog.view_runs(|_| true))?, self.alive(|_| true)?);
        Ok(runs.into_iter().map(|run| Run { alive: alive.contains(&run.name), ..run }).collect())
    }

    /// The run with this name.
    pub fn run(&self, name: &str) -> Result<Run> {
        let run = self.context.read(|catalog| {
            catalog.run(name)?;
            catalog.view_runs(|run| run == name).pop().ok_or_else(|| Error::internal("a run has no view"))
        })?;
        Ok(Run { alive: !self.alive(|run| run == name)?.is_empty(), ..run })
    }

    /// The names of those `wanted` runs that a process is working on. The catalog must just have been read.
    pub(super) fn alive(&self, wanted: impl Fn(&str) -> bool) -> Result<HashSet<String>> {
        let (machine, mut alive, mut undecided) = (this_machine(), HashSet::new(), Vec::new());
        let may_be_alive = |attempt: &&AttemptState| {
            attempt.status == Status::Running && !attempt.process.is_some_and(|process| process.has_exited(machine))
        };
        self.context.peek(|catalog| {
            for (name, run) in catalog.listed_runs().filter(|(name, _)| wanted(name)) {
                for attempt in run.listed_attempts().iter().filter(may_be_alive) {
                    // An attempt of the first release has no heartbeats, so its saves are the only sign of life.
                    let saved = run.updated.filter(|_| attempt.process.is_none() && run.status == Status::Running);
                    if heartbeat::is_recent(record::system_time(saved.unwrap_or(attempt.started))) {
                        alive.insert(name.clone());
                    } else {
                        undecided.push((attempt.id, name.clone()));
                    }
                }
            }
        });
        undecided.retain(|(_, name)| !alive.contains(name));
        if !undecided.is_empty() {
            let beating =
                heartbeat::recent_among(&*self.context.storage, &undecided.iter().map(|(id, _)| *id).collect())?;
            alive.extend(undecided.into_iter().filter(|(id, _)| beating.contains(id)).map(|(_, name)| name));
        }
        Ok(alive)
    }

    /// Drops what `keep` does not keep, makes it the run's rule, and returns what it dropped, oldest first.
    ///
    /// Tracked files are judged path by path. The next clean-up frees the space.
    pub fn prune(&self, run: &str, keep: impl Into<Retention>, dry_run: bool) -> Result<Vec<Checkpoint>> {
        let keep = keep.into();
        keep.check()?;
        self.context.transact(|catalog| {
            // An entry that cannot be understood may be the one that protects a checkpoint.
            catalog.check_complete().map_err(|error| error.context(format!("cannot prune run {run:?}")))?;
            let known = catalog.run(run)?;
            check_scored(catalog, run, &keep)?;
            let mut checkpoints = catalog.expired(run, &keep, &[]);
            checkpoints.extend(catalog.expired_files(run, &keep, |_| true, |_| true));
            let dropped = as_dropped(catalog, &checkpoints);
            let mut changes = dropping(checkpoints);
            if known.pruned_since(known.attempts.len().checked_sub(1)) != Some(&keep) {
                changes.push(known.ruling(run, keep.clone()));
            }
            Ok((if dry_run { Vec::new() } else { changes }, dropped))
        })
    }

    /// Drops all checkpoints and points of these runs, takes the runs out of the listings, and returns what it dropped.
    ///
    /// It changes nothing if one of the runs is alive, or has a pinned or registered checkpoint.
    pub fn remove_runs(&self, runs: &[impl AsRef<str>], dry_run: bool) -> Result<Vec<Checkpoint>> {
        let mut runs: Vec<&str> = runs.iter().map(AsRef::as_ref).collect();
        runs.sort_unstable();
        runs.dedup();
        let count_attempts = |catalog: &Catalog| -> Result<Vec<usize>> {
            runs.iter().map(|run| catalog.run(run).map(|known| known.attempts.len())).collect()
        };
        let attempts = self.context.read(count_attempts)?;
        let alive = self.alive(|run| runs.contains(&run))?;
        let of_points = runs.iter().map(|run| attempts_of_points(&self.context, run)).collect::<Result<Vec<_>>>()?;
        self.context.transact(|catalog| {
            catalog.check_complete().map_err(|error| error.context("cannot remove a run"))?;
            let mut checkpoints = Vec::new();
            for (run, attempts) in runs.iter().zip(&attempts) {
                let refusal = format!("cannot remove run {run:?}");
                let known = catalog.run(run)?;
                if alive.contains(*run) || known.attempts.len() != *attempts {
                    return Err(Error::conflict(format!("{refusal}: a process is working on it"))
                        .hint("stop that process first; if it was killed on another machine, wait two minutes"));
                }
                for saved in known.held.iter().filter_map(|(_, id)| catalog.checkpoints.get(id)) {
                    catalog.check_removable(saved).map_err(|error| error.context(&refusal))?;
                    checkpoints.push(saved.record.id);
                }
            }
            let dropped = as_dropped(catalog, &checkpoints);
            let mut changes = dropping(checkpoints);
            for (run, attempts) in runs.iter().zip(&of_points) {
                let known = catalog.run(run)?;
                changes
                    .extend(attempts.iter().filter(|(id, _)| known.position(*id).is_none()).map(|(_, it)| it.clone()));
            }
            changes.extend(runs.iter().map(|run| Change::RemoveRun { run: (*run).into() }));
            Ok((if dry_run { Vec::new() } else { changes }, dropped))
        })
    }

    /// Like [`annotate_and_retag`](Self::annotate_and_retag), for a run. Checkpoints that exist keep their tags.
    pub fn annotate_run(&self, run: &str, annotation: &Annotation, add: &[String], remove: &[String]) -> Result<Run> {
        check_retagging(annotation, add, remove)?;
        if !annotation.metrics.is_empty() {
            return Err(Error::invalid("a run has no metrics of its own").hint("annotate one of its checkpoints"));
        }
        let change = |known: &RunState| {
            let tags = retagged(annotation.tags.as_deref().unwrap_or(known.tags()), add, remove);
            let note = annotation.note.as_ref().or(known.note()).filter(|note| !note.is_empty());
            (tags != known.tags() || note != known.note()).then(|| known.annotating(run, tags, note.cloned()))
        };
        self.context.transact(|catalog| Ok((Vec::from_iter(change(catalog.run(run)?)), ())))?;
        self.run(run)
    }
}

/// A misspelt metric would drop the best checkpoint. With `unscored`, scores may be yet to come.
fn check_scored(catalog: &Catalog, run: &str, keep: &Retention) -> Result<()> {
    let names = || catalog.held_in_order(run).flat_map(|saved| saved.record.details.metrics.keys()).map(String::as_str);
    let Some(best) = keep.best.as_ref().filter(|best| names().all(|name| name != best.by)) else { return Ok(()) };
    let guess = did_you_mean(&best.by, names(), str::to_owned);
    let is_misspelt = names().any(|name| strsim::damerau_levenshtein(name, &best.by) == 1);
    if catalog.held_in_order(run).next().is_none() || (keep.unscored.is_some() && !is_misspelt) {
        return Ok(());
    }
    let hint =
        guess.unwrap_or("`tensorkeep ls RUN` shows their metrics; if scores are yet to come, add unscored".into());
    Err(Error::invalid(format!("cannot prune run {run:?}: none of its checkpoints has the metric {:?}", best.by))
        .hint(hint))
}

fn as_dropped(catalog: &Catalog, checkpoints: &[Id]) -> Vec<Checkpoint> {
    let mut found: Vec<_> = checkpoints.iter().filter_map(|id| catalog.checkpoints.get(id)).collect();
    found.sort_by_key(|saved| (&saved.record.run, saved.record.sequence));
    found.into_iter().map(|saved| Checkpoint { held: false, ..catalog.view(saved) }).collect()
}

pub(super) fn dropping(checkpoints: Vec<Id>) -> Vec<Change> {
    if checkpoints.is_empty() { Vec::new() } else { vec![Change::Drop { checkpoints }] }
}
