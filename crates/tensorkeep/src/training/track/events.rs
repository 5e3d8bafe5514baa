//! What each job of a tracker does to the store.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::Completion;
use super::queue::Job;
use super::retention::PathRules;
use super::{PathKeep, members, naming};
use crate::catalog::{Catalog, CheckpointEntry};
use crate::interop::files::{self, Files};
use crate::interop::source::SourceName;
use crate::schema::layout;
use crate::schema::log::{Change, Commit};
use crate::schema::record::{Annotation, Details, Record, Tracked};
use crate::store::{Store, display};
use crate::training::attempt::AttemptWriter;
use crate::util::environment::lossy_name;
use crate::util::error::Result;
use crate::util::file_names;
use crate::util::id::Id;

pub(super) struct EventWriter {
    pub store: Store,
    pub writer: Arc<AttemptWriter>,
    /// Whether the attempt is another process's to start and end.
    pub has_joined: bool,
    pub tracker: Id,
    pub without_content: bool,
    pub keep: PathRules,
}

impl EventWriter {
    pub fn run(&self) -> &str {
        &self.writer.start.run
    }

    pub fn begin(&self) -> Result<()> {
        if self.has_joined { Ok(()) } else { self.writer.begin(&self.store.context) }
    }

    /// Returns a warning if anything has expired already. Each save applies retention, so earlier rules kept more.
    pub fn stricter_rules(&self) -> Result<Option<String>> {
        let (run, paths) = (self.run(), self.paths());
        self.store.context.read_or_empty(|catalog| {
            let due = self.keep.expired(catalog, run, &paths, false);
            let newest = due.iter().filter_map(|id| catalog.checkpoints.get(id)).max_by_key(|saved| saved.entry);
            Ok(newest.map(|newest| {
                format!(
                    "run {run:?} is tracked with a stricter keep, and saving to the same paths drops {} that it kept \
                     so far, up to {}\nhint: pass the same keep to track() as before, or pin what should stay",
                    display::count(due.len() as u64, "checkpoint"),
                    newest.record.label()
                )
            }))
        })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        let paths =
            |catalog: &Catalog| Ok(catalog.tracked(self.run()).into_iter().map(|(path, _)| path.into()).collect());
        self.store.context.read_or_empty(paths).unwrap_or_default()
    }

    /// Runs a job. For a load, it returns the checkpoint that was loaded.
    pub fn apply(&self, job: Job, parents: Vec<Id>) -> Result<Option<Id>> {
        let unrecorded = |what: &str, location: &str| format!("the {what} of {location} is not recorded");
        match job {
            Job::Save { files, details, tags, copy_of } => {
                let described = self.like_original(Details { parents, ..details }, copy_of.as_deref());
                let saved = described.and_then(|details| self.save(&files, details, tags, Vec::new()));
                saved.map_err(|error| error.context(unrecorded("save", files.location())))?;
                self.apply_retention(&[files.location().into()], false).map(|()| None)
            }
            Job::Complete(completion) => {
                let lacking = format!("the record of {} lacks files", completion.files.location());
                self.complete(&completion).map_err(|error| error.context(lacking))?;
                self.apply_retention(&[completion.files.location().into()], false).map(|()| None)
            }
            Job::Versions(versions) => {
                self.note_versions(&versions);
                Ok(None)
            }
            Job::Load { files, details, tags } => {
                self.load(&files, details, tags).map_err(|error| error.context(unrecorded("load", files.location())))
            }
            Job::LoadCheckpoint { from, checkpoint } => {
                let noted = self
                    .begin()
                    .and_then(|()| copy_records(&from, &self.store, &[checkpoint]))
                    .and_then(|()| self.note_input(checkpoint));
                noted.map_err(|error| error.context(unrecorded("load", &checkpoint.short())))
            }
            Job::Move { from, to: Some(to) } => self.apply_retention(&self.rename(&from, &to)?, false).map(|()| None),
            Job::Move { from, to: None } => {
                let paths: Vec<_> = self.paths().into_iter().filter(|path| path.starts_with(&from)).collect();
                self.apply_retention(&paths, true).map(|()| None)
            }
        }
    }

    fn save(&self, files: &Files, details: Details, tags: Vec<String>, replaces: Vec<Id>) -> Result<()> {
        self.begin()?;
        files.check_whole()?;
        self.writer.recorder.flush_in(&self.store.context)?;
        let tracked = Tracked { tracker: self.tracker, attempt: self.writer.start.id, tags, replaces };
        match self.without_content {
            true => files::record_files(&self.store.context, self.run(), files, details, &tracked).map(drop),
            false => files::save_files(&self.store.context, self.run(), files, details, Some(&tracked)).map(drop),
        }
    }

    /// A copy has the step, metrics and lineage of the newest version at the path that it was copied from.
    fn like_original(&self, details: Details, source: Option<&Path>) -> Result<Details> {
        let Some(source) = source else { return Ok(details) };
        self.store.context.read_or_empty(|catalog| {
            let tracked = catalog.tracked(self.run());
            let at = |wanted: &Path| tracked.iter().rfind(|(path, _)| *path == wanted);
            let Some((_, original)) = at(source).or_else(|| at(source.parent()?)) else { return Ok(details) };
            let mut like = original.record.details.clone();
            like.metrics.extend(details.metrics);
            Ok(Details { name: details.name, step: like.step.or(details.step), ..like })
        })
    }

    /// Saves a folder in place of its partial record, and of the records of the weights files in it.
    fn complete(&self, Completion { files, partial, unchanged }: &Completion) -> Result<()> {
        let folder = Path::new(files.location());
        let parts: Vec<CheckpointEntry> = self.store.context.read_or_empty(|catalog| {
            let tracked = catalog.tracked(self.run());
            let newest =
                |wanted: &Path| tracked.iter().rfind(|(path, _)| *path == wanted).map(|(_, saved)| (*saved).clone());
            let weights =
                files.entries().iter().filter(|entry| members::is_usual_weights(&lossy_name(entry.path.as_ref())));
            let inner = weights
                .filter_map(|entry| newest(&folder.join(&entry.path)).filter(|part| part.record.size == entry.size));
            let inner = inner
                .filter(|part| part.record.tracker == Some(self.tracker) && part.record.path.as_ref() != Some(partial));
            Ok(newest(partial.as_ref()).map(|first| [first].into_iter().chain(inner).collect()).unwrap_or_default())
        })?;
        // Without a record, the save has failed with a warning, or a user has removed it.
        let Some(first @ CheckpointEntry { record, .. }) = parts.first() else { return Ok(()) };
        let mut files = files.clone();
        if first.held && !unchanged.is_empty() {
            let stored = self.store.open_source(SourceName::Ref(record.id.to_string()))?;
            files = stored.files().map_or(files.clone(), |stored| files.with(stored, unchanged));
        }
        if record.size == files.size() && record.digest == Some(files.digest(&*self.store.context.watcher)?) {
            return Ok(());
        }
        if first.is_protected() {
            self.store.context.watcher.warning(&format!(
                "{} was pinned or registered before the script had written all of {}, so the whole folder is a new record\n\
                 hint: pin or register that one, and next time do so after the last file",
                record.label(),
                folder.display()
            ));
        }
        let is_default_name = record.details.name == naming::name_of(partial.as_ref());
        let name = if is_default_name { naming::name_of(folder) } else { record.details.name.clone() };
        let replaces = parts.iter().map(|part| part.record.id).collect();
        self.save(&files, Details { name, ..record.details.clone() }, record.tags.clone(), replaces)?;
        self.writer.clean_up(&self.store.context, false).map(drop)
    }

    /// Whatever keeps them from being recorded keeps saves from it too, and those warn.
    fn note_versions(&self, versions: &BTreeMap<String, String>) {
        let _ = self.store.context.transact(|catalog| {
            let Some(known) = catalog.attempt(&self.writer.start) else { return Ok((Vec::new(), ())) };
            let mut copy = known.as_copy(self.run());
            copy.start.environment.versions = versions.clone();
            Ok((Vec::from_iter(known.lacks_versions_of(&copy.start).then(|| Change::CopyAttempt(Box::new(copy)))), ()))
        });
    }

    fn load(&self, files: &Files, details: Details, tags: Vec<String>) -> Result<Option<Id>> {
        self.begin()?;
        let (checkpoint, true) = files.identify(&self.store.context, self.run(), details, true)? else {
            return Ok(None);
        };
        // A checkpoint of another run must not get this run's tags.
        if !tags.is_empty() && checkpoint.run == self.run() && checkpoint.added == 0 && checkpoint.tags.is_empty() {
            self.store
                .annotate(&checkpoint.id.to_string(), &Annotation { tags: Some(tags), ..Annotation::default() })?;
        }
        self.note_input(checkpoint.id)
    }

    fn note_input(&self, checkpoint: Id) -> Result<Option<Id>> {
        let (run, attempt) = (self.run(), self.writer.start.id);
        self.store.context.transact(|catalog| {
            let is_new = catalog.runs.get(run).is_none_or(|run| !run.inputs.contains(&(attempt, checkpoint)));
            let changes =
                if is_new { vec![Change::Input { run: run.into(), attempt, checkpoint }] } else { Vec::new() };
            Ok((changes, Some(checkpoint)))
        })
    }

    /// Only the newest version at each path is the file that moved. Returns the new paths.
    fn rename(&self, from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
        self.store.context.transact(|catalog| {
            let newest: BTreeMap<&Path, &CheckpointEntry> = catalog.tracked(self.run()).into_iter().collect();
            let moved = newest.into_iter().filter_map(|(old, saved)| {
                let new: PathBuf = to.join(old.strip_prefix(from).ok()?).components().collect();
                Some((renamed(&saved.record, old, &new), new))
            });
            Ok(moved.unzip())
        })
    }

    fn apply_retention(&self, paths: &[PathBuf], were_deleted: bool) -> Result<()> {
        if matches!(self.keep.keep, PathKeep::All) {
            return Ok(());
        }
        let dropped = self.store.context.transact(|catalog| {
            let mut checkpoints = self.keep.expired(catalog, self.run(), paths, were_deleted);
            self.writer.leave_out_protected(&mut checkpoints);
            match checkpoints.is_empty() {
                true => Ok((Vec::new(), false)),
                false => catalog.check_complete().map(|()| (vec![Change::Drop { checkpoints }], true)),
            }
        });
        let cleaned =
            dropped.and_then(|any| if any { self.writer.clean_up(&self.store.context, false) } else { Ok(0) });
        cleaned.map(drop).map_err(|error| error.context("could not delete old checkpoints"))
    }
}

/// A name and a step that were derived from the old path are derived again from the new one.
fn renamed(Record { id, details, .. }: &Record, old: &Path, new: &Path) -> Change {
    let (old_name, new_name) = (naming::name_of(old), naming::name_of(new));
    let step_in = |name: &Option<String>| file_names::step_in(name.as_ref()?);
    let step = if details.step == step_in(&old_name) { step_in(&new_name).or(details.step) } else { details.step };
    let name = if details.name == old_name { new_name } else { details.name.clone() };
    Change::Rename { checkpoint: *id, path: new.to_string_lossy().into_owned(), name, step }
}

/// Copies the records of these checkpoints and their ancestors, without content, unless `to` has them.
pub(super) fn copy_records(from: &Store, to: &Store, checkpoints: &[Id]) -> Result<()> {
    if checkpoints.is_empty()
        || to.context.read_or_empty(|catalog| Ok(checkpoints.iter().all(|id| catalog.checkpoints.contains_key(id))))?
    {
        return Ok(());
    }
    let records = from.context.read(|catalog| {
        let (mut found, mut unvisited) = (BTreeMap::new(), checkpoints.to_vec());
        while let Some(id) = unvisited.pop() {
            let Some(saved) = catalog.checkpoints.get(&id) else { continue };
            let record = Record { attempt: None, tracker: None, added: 0, ..saved.record.clone() };
            if found.insert((saved.entry, id), record).is_none() {
                unvisited.extend(&saved.record.details.parents);
            }
        }
        Ok(found)
    })?;
    layout::ensure(&*to.context.storage)?;
    to.context.transact(|catalog| {
        let new = records.values().filter(|record| !catalog.checkpoints.contains_key(&record.id));
        let commit = |record: &Record| Commit { record: record.clone(), manifests: Vec::new(), packs: Vec::new() };
        Ok((new.map(|record| Change::Commit(Box::new(commit(record)))).collect(), ()))
    })
}
