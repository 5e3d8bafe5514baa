//! Chooses the checkpoint to resume from, and skips damaged ones.

use std::collections::BTreeSet;

use super::Attempt;
use super::distributed_restore::Load;
use crate::catalog::{Checkpoint, RunState};
use crate::chunks::Context;
use crate::interop::reader::Reader;
use crate::interop::source::{OpenedSource, SourceName};
use crate::maintenance::repair::is_recovered_run;
use crate::schema::log::Change;
use crate::schema::record::Config;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Id;

/// What a restore did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Resumed<T> {
    /// The checkpoint that was loaded.
    pub checkpoint: Checkpoint,
    /// The damaged ones that were passed over, newest first.
    pub skipped: Vec<Checkpoint>,
    /// What the loading function returned.
    pub loaded: T,
}

impl Attempt {
    /// Calls `load` with the run's checkpoints, newest first, until one does not fail with damage.
    ///
    /// Returns `None` if the run has none, and fails if all are damaged. Any other error ends the search at once.
    pub fn resume<T>(&self, mut load: impl FnMut(Reader) -> Result<T>) -> Result<Option<Resumed<T>>> {
        self.restore_on_all_ranks(None, &mut load, |load| self.load_newest_intact(load))
    }

    fn load_newest_intact<T>(&self, load: Load<T>) -> Result<Option<Resumed<T>>> {
        self.pull_from_mirror()?;
        let mut load = |reader| self.begin_load().and_then(|()| load(reader));
        let (mut skipped, mut newest_damage) = (Vec::<Checkpoint>::new(), None);
        let for_run = self.context.for_run(self.run());
        let context = |skipped: &[Checkpoint]| if skipped.is_empty() { &for_run } else { &self.context };
        while let Some(checkpoint) = self.newest_but(context(&skipped), &skipped)? {
            match self.load_from_either(context(&skipped), &checkpoint, &mut load) {
                Ok(loaded) => {
                    let checkpoint = self.carry_on_from(checkpoint, &skipped, true)?;
                    return Ok(Some(Resumed { checkpoint, skipped, loaded }));
                }
                Err(error) if error.is_damage() => {
                    self.context.watcher.warning(&format!("skipping a damaged checkpoint: {}", error.message()));
                    newest_damage.get_or_insert(error);
                    skipped.push(Checkpoint { damaged: true, ..checkpoint });
                }
                // An older attempt that is still running may have dropped it for a newer one.
                Err(error) if *error.kind() == ErrorKind::NotFound && !self.is_held_anywhere(checkpoint.id)? => {}
                Err(error) => return Err(error),
            }
        }
        self.mark(&skipped, None);
        let overwritten = if skipped.is_empty() { "" } else { "the state may be partly overwritten; " };
        match newest_damage.map_or_else(|| self.lost_history(), |damage| Ok(Some(damage)))? {
            Some(damage) => Err(damage
                .context(format!("run {:?} has no intact checkpoint", self.run()))
                .hint(format!("{overwritten}try `tensorkeep repair`, or start over with restart=True"))),
            None => {
                self.warn_of_recovered_runs()?;
                self.begin_from(None, Vec::new(), None).map(|()| None)
            }
        }
    }

    /// Resumes from exactly this source, at its step.
    pub fn restore<T>(
        &self,
        source: impl Into<SourceName>,
        load: impl FnOnce(Reader) -> Result<T>,
    ) -> Result<Resumed<T>> {
        self.restore_one(&source.into(), true, load)
    }

    /// Begins at step 0 with what `load` takes from this source.
    pub fn start_from<T>(
        &self,
        source: impl Into<SourceName>,
        load: impl FnOnce(Reader) -> Result<T>,
    ) -> Result<Resumed<T>> {
        self.restore_one(&source.into(), false, load)
    }

    fn restore_one<T>(
        &self,
        source: &SourceName,
        resumes: bool,
        load: impl FnOnce(Reader) -> Result<T>,
    ) -> Result<Resumed<T>> {
        let mismatch =
            || Error::invalid("the ranks restore in different ways").hint("make the same call on every rank");
        let mut load = Some(load);
        let mut load_once = |reader| load.take().ok_or_else(mismatch)?(reader);
        let search = |load: Load<T>| self.load_one(source, resumes, load).map(Some);
        self.restore_on_all_ranks(Some(source), &mut load_once, search)?.ok_or_else(mismatch)
    }

    fn load_one<T>(
        &self,
        source: &SourceName,
        resumes: bool,
        load: impl FnOnce(Reader) -> Result<T>,
    ) -> Result<Resumed<T>> {
        self.pull_from_mirror()?;
        let (context, source) = self.locate(source)?;
        let opened = OpenedSource::find(&context, &source)?;
        let reader = opened.reader()?;
        self.begin_load()?;
        let Some(checkpoint) = opened.checkpoint().cloned() else {
            return self.load_files(&opened, reader, resumes, load);
        };
        let loaded = load(reader).inspect_err(|error| {
            if error.is_damage() {
                self.mark(std::slice::from_ref(&checkpoint), None);
            }
        })?;
        Ok(Resumed { checkpoint: self.carry_on_from(checkpoint, &[], resumes)?, skipped: Vec::new(), loaded })
    }

    /// Files outside the store get a record, so that they can be a parent.
    fn load_files<T>(
        &self,
        opened: &OpenedSource,
        reader: Reader,
        resumes: bool,
        load: impl FnOnce(Reader) -> Result<T>,
    ) -> Result<Resumed<T>> {
        let files = opened.files().ok_or_else(|| Error::internal("a source is neither a checkpoint nor files"))?;
        let (details, entry) = (files.details(Some(&reader)), reader.step_entry());
        let step = details.step;
        reader.warn_if_counted_from_zero(step.filter(|_| resumes), &*self.context.watcher);
        let loaded = load(reader)?;
        if let Some((named, entry)) = step.zip(entry).filter(|(named, entry)| resumes && named != entry) {
            self.context.watcher.warning(&format!(
                "{} says inside that its step is {entry}, but the run continues from {named}, the number in its name\n\
                 hint: if that number is not a step, rename the file without it",
                files.location()
            ));
        }
        let (checkpoint, is_recorded) = files.identify(&self.context, self.run(), details, self.enabled)?;
        self.begin_from(step.filter(|_| resumes), if is_recorded { vec![checkpoint.id] } else { Vec::new() }, None)?;
        Ok(Resumed { checkpoint, skipped: opened.skipped(self.run())?, loaded })
    }

    /// From here until the restore has succeeded, the state is no longer that of the last tick.
    fn begin_load(&self) -> Result<()> {
        self.state()?.has_failed_restore = true;
        Ok(())
    }

    /// `own` is the checkpoint of `step`, if that is one of this run.
    fn begin_from(&self, step: Option<u64>, parents: Vec<Id>, own: Option<Id>) -> Result<()> {
        let origin = parents.first().copied();
        self.state()?.begin_from(step, parents);
        self.writer.begin_branch();
        self.writer.late_metrics.direct_to(own);
        self.log_from(origin, step)
    }

    fn newest_but(&self, context: &Context, skipped: &[Checkpoint]) -> Result<Option<Checkpoint>> {
        if self.restart_is_unrecorded() {
            return Ok(None);
        }
        if let Some(fetch) = self.fetch()? {
            return fetch.newest_but(skipped);
        }
        context.read_or_empty(|catalog| {
            let untried =
                catalog.resumable(self.run()).rfind(|saved| skipped.iter().all(|other| other.id != saved.record.id));
            Ok(untried.map(|saved| catalog.view(saved)))
        })
    }

    /// Starting from nothing would be wrong if a damaged log entry may have been this run's checkpoint.
    fn lost_history(&self) -> Result<Option<Error>> {
        let in_mirror = self.fetch()?.map(|fetch| self.lost_history_in(&fetch.mirror)).transpose()?;
        Ok(self.lost_history_in(&self.context)?.or(in_mirror.flatten()))
    }

    /// A repair cannot tell which run its recovered checkpoints belong to, so a run that seems new may own them.
    fn warn_of_recovered_runs(&self) -> Result<()> {
        let newest = self.context.peek_whole(|catalog| {
            let runs = catalog.runs.iter().filter(|(name, run)| is_recovered_run(name) && run.attempts.is_empty());
            runs.filter_map(|(name, _)| catalog.resumable(name).next_back())
                .next_back()
                .map(|saved| saved.record.run.clone())
        })?;
        if let Some(recovered) = newest.filter(|_| !self.writer.start.restart) {
            self.context.watcher.warning(&format!(
                "run {:?} starts from the beginning, but a repair put checkpoints into run {recovered:?} that may belong to it\n\
                 hint: `tensorkeep ls {recovered}` lists them; to go on from one, stop now and pass its id to restore",
                self.run()
            ));
        }
        Ok(())
    }

    fn lost_history_in(&self, context: &Context) -> Result<Option<Error>> {
        context.read_or_empty(|catalog| {
            let has_past =
                |run: &RunState| run.listed_attempts().first().is_some_and(|first| first.id != self.writer.start.id);
            let may_have_past = catalog.has_lost_its_log() || catalog.runs.get(self.run()).is_some_and(has_past);
            let is_affected = may_have_past && !self.writer.start.restart;
            Ok(catalog.lost.as_ref().filter(|_| is_affected).map(|(_, cause)| cause.clone()))
        })
    }

    fn carry_on_from(&self, checkpoint: Checkpoint, skipped: &[Checkpoint], resumes: bool) -> Result<Checkpoint> {
        self.mark(skipped, Some(&checkpoint).filter(|checkpoint| checkpoint.damaged && resumes));
        let mut parents = vec![checkpoint.id];
        let is_own = resumes && checkpoint.run == self.run();
        if is_own {
            if !self.context.peek(|catalog| checkpoint.parents.iter().all(|id| catalog.checkpoints.contains_key(id))) {
                self.context.peek_whole(|_| ())?;
            }
            // What the run started from stays a parent of all its checkpoints.
            let is_foreign = |parent: &Id| {
                self.context.peek(|catalog| {
                    catalog.checkpoints.get(parent).is_some_and(|saved| saved.is_foreign_to(&checkpoint.run))
                })
            };
            parents.extend(checkpoint.parents.iter().copied().filter(is_foreign));
        }
        self.begin_from(checkpoint.step.filter(|_| resumes), parents, is_own.then_some(checkpoint.id))?;
        if let (true, Some(config)) = (resumes && !checkpoint.config.is_empty(), &self.writer.start.config) {
            let mut before = (*checkpoint.config).clone();
            before.retain(|name, _| config.contains_key(name) || !self.writer.reported_config.contains_key(name));
            let changes = config_changes("", &before, config);
            if !changes.is_empty() {
                let label = checkpoint.label();
                self.context.watcher.warning(&format!(
                    "an optimizer or scheduler keeps its saved settings unless you set them after the restore, \
                     and the config has changed since {label}\n  {}",
                    changes.join("\n  ")
                ));
            }
        }
        Ok(Checkpoint { damaged: checkpoint.damaged && !resumes, ..checkpoint })
    }

    /// Records damage, so that retention never prefers a damaged checkpoint. A failure does not stop the restore.
    fn mark(&self, damaged: &[Checkpoint], intact: Option<&Checkpoint>) {
        let verdicts: Vec<_> =
            damaged.iter().map(|checkpoint| (checkpoint.id, true)).chain(intact.map(|one| (one.id, false))).collect();
        if self.enabled && !verdicts.is_empty() {
            let _ = self.context.transact(|catalog| {
                let is_new = |(id, damaged): &&(Id, bool)| {
                    catalog.checkpoints.get(id).is_some_and(|saved| saved.damaged != *damaged)
                };
                let mark = |&(checkpoint, damaged): &(Id, bool)| Change::Mark { checkpoint, damaged };
                Ok((verdicts.iter().filter(is_new).map(mark).collect(), ()))
            });
        }
    }
}

fn config_changes(prefix: &str, before: &Config, now: &Config) -> Vec<String> {
    let show = |value: Option<&serde_json::Value>| value.map_or("not set".into(), ToString::to_string);
    let compare = |key: &String| match (before.get(key), now.get(key)) {
        (Some(serde_json::Value::Object(before)), Some(serde_json::Value::Object(now))) => {
            config_changes(&format!("{prefix}{key}."), before, now)
        }
        (before, now) if before == now => Vec::new(),
        (before, now) => vec![format!("{prefix}{}: was {}, now {}", key.escape_debug(), show(before), show(now))],
    };
    before.keys().chain(now.keys()).collect::<BTreeSet<_>>().into_iter().flat_map(compare).collect()
}
