//! What each job of a tracker does to the store.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::queue::Job;
use super::{PathKeep, naming};
use crate::catalog::retention::{self, Reason};
use crate::catalog::{Catalog, CheckpointEntry};
use crate::interop::files::{self, Files};
use crate::schema::keep::Keep;
use crate::schema::layout;
use crate::schema::log::{Change, Commit};
use crate::schema::record::{Annotation, Details, Record, Tracked};
use crate::store::{Store, display};
use crate::training::attempt::AttemptWriter;
use crate::training::mirroring::TrackedRules;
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
    pub keep: PathKeep,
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
            Job::Save { files, details, tags } => {
                let saved = self.save(&files, Details { parents, ..details }, tags);
                saved.map_err(|error| error.context(unrecorded("save", files.location())))?;
                self.apply_retention(&[files.location().into()], false).map(|()| None)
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

    fn save(&self, files: &Files, details: Details, tags: Vec<String>) -> Result<()> {
        self.begin()?;
        files.check_whole()?;
        let tracked = Tracked { tracker: self.tracker, attempt: self.writer.start.id, tags };
        match self.without_content {
            true => files::record_files(&self.store.context, self.run(), files, details, &tracked).map(drop),
            false => files::save_files(&self.store.context, self.run(), files, details, Some(&tracked)).map(drop),
        }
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
        if matches!(self.keep, PathKeep::All) {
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
        cleaned.map(drop).map_err(|error| error.context("old checkpoints stay for now"))
    }
}

impl PathKeep {
    /// The default inherits the run's `best` rule, so that leaving `keep` out does not drop the best checkpoint.
    fn default_rules(catalog: &Catalog, run: &str) -> Keep {
        Keep { best: catalog.best_rule(run).cloned(), ..Keep::last(2) }
    }

    /// The rules to record in the log. The default is recorded only if it has a `best` rule, which `@best` needs.
    pub(super) fn recorded(&self, store: &Store, run: &str) -> Option<Keep> {
        match self {
            Self::All => None,
            Self::Rules(keep) => Some(keep.clone()),
            Self::LikeTheScript => {
                let rules = store.context.read_or_empty(|catalog| Ok(Self::default_rules(catalog, run)));
                rules.ok().filter(|rules| rules.best.is_some())
            }
        }
    }

    /// The versions at these paths that retention drops.
    fn expired(&self, catalog: &Catalog, run: &str, paths: &[PathBuf], were_deleted: bool) -> Vec<Id> {
        let (keep, were_deleted) = match self {
            Self::All => return Vec::new(),
            Self::Rules(keep) => (keep.clone(), false),
            Self::LikeTheScript => (Self::default_rules(catalog, run), were_deleted),
        };
        let stays = |reason: &Reason| match reason {
            Reason::Name | Reason::NoNan if matches!(self, Self::LikeTheScript) => false,
            Reason::Newest | Reason::Last => !were_deleted,
            _ => true,
        };
        let (tracked, mut checkpoints) = (catalog.tracked(run), Vec::new());
        for path in paths.iter().collect::<HashSet<_>>() {
            let versions: Vec<_> =
                tracked.iter().filter(|(at, saved)| at == path && saved.held).map(|(_, saved)| *saved).collect();
            let reasons =
                retention::reasons(&versions.iter().map(|saved| saved.candidate()).collect::<Vec<_>>(), &keep);
            let expired = versions.iter().zip(reasons).filter(|(_, reasons)| !reasons.iter().any(stays));
            checkpoints.extend(expired.map(|(saved, _)| saved.record.id));
        }
        checkpoints
    }

    /// The rules for a mirror. A file counts as deleted only if this process saw it go: it may be another machine's.
    pub(super) fn in_mirror(self, run: String) -> TrackedRules {
        Box::new(move |catalog, gone| {
            let tracked = catalog.tracked(&run);
            let paths: Vec<PathBuf> = tracked.iter().map(|(path, _)| path.into()).collect();
            let is_deleted =
                |(path, saved): &&(&Path, &CheckpointEntry)| gone.contains(&saved.record.id) && !path.exists();
            let deleted: Vec<PathBuf> = tracked.iter().filter(is_deleted).map(|(path, _)| path.into()).collect();
            let mut expired = self.expired(catalog, &run, &deleted, true);
            expired.retain(|id| gone.contains(id));
            expired.extend(self.expired(catalog, &run, &paths, false));
            expired
        })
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
