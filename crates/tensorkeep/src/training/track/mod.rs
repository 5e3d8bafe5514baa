//! Records the files that a script saves and loads, on a thread of its own, and follows what becomes of them.

mod events;
mod folder;
mod folders;
mod globs;
mod members;
mod naming;
mod queue;
mod retention;
mod scope;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use events::EventWriter;
use folder::Occasion;
use folders::Folders;
pub use globs::Globs;
pub use naming::run_name_for;
use queue::{Job, Queue};
use retention::PathRules;
use scope::Directories;

use super::attempt::AttemptWriter;
use super::mirroring::MirrorWorker;
use crate::catalog::{Checkpoint, CheckpointEntry};
use crate::curves::Recorder;
use crate::interop::download::Url;
use crate::interop::files::Files;
use crate::replication::Mirror;
use crate::schema::history::BranchId;
use crate::schema::keep::{Keep, Retention};
use crate::schema::record::{self, Config, Details, Environment, Labels, Start, Status};
use crate::store::Store;
use crate::util::error::{ErrorKind, Result};
use crate::util::file_names;
use crate::util::id::Id;

/// Which of the versions that were saved to one path stay.
#[derive(Debug, Clone, Default)]
pub enum PathKeep {
    /// The current version and the one before, until the script deletes the path. The run's most recent `best` rule
    /// applies too.
    #[default]
    LikeTheScript,
    /// The versions that these rules keep.
    Rules(Keep),
    /// All versions.
    All,
}

/// How a [`Tracker`] behaves, and what it records of itself.
#[derive(Debug, Clone, Default)]
pub struct TrackOptions {
    /// Records only the path and digest of each save.
    pub without_content: bool,
    /// Which versions to keep.
    pub keep: PathKeep,
    /// Records each save and load before returning, for a process that may end without warning.
    pub blocking: bool,
    /// The attempt to join, which another process has started. The options after `parents` are then ignored.
    pub join: Option<Id>,
    /// What this process has loaded already.
    pub parents: Vec<Id>,
    /// A second store, which is kept up to date in the background with what all processes of the attempt record.
    pub mirror: Option<Mirror>,
    /// The run's settings.
    pub config: Option<Config>,
    /// The run's class names.
    pub labels: Option<Labels>,
    /// Added to the run's tags.
    pub tags: Vec<String>,
    /// Where and how the process was started.
    pub environment: Environment,
}

/// More options, for [`Tracker::start_with`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TrackStartOptions {
    /// Joins the rules of `keep`, as [`Retention::unscored`].
    pub unscored: Option<u64>,
    /// The files that are left out of the records of folders.
    pub exclude: Globs,
    /// When the process that this one joins began to track. Files that are older are not the script's.
    pub since: Option<SystemTime>,
    /// See [`Environment::is_git_dirty`].
    pub git_dirty: Option<bool>,
}

/// A file or directory that has just been saved or loaded.
#[derive(Debug, Clone, Default)]
pub struct Used {
    /// Where it is.
    pub path: PathBuf,
    /// The entries of a directory that count. By default: those that the save changed, or a load's top-level files.
    pub entries: Option<Vec<String>>,
    /// Whether to record all entries of a directory.
    pub whole: bool,
    /// What to record in place of the path, such as a URL.
    pub place: Option<String>,
    /// The name defaults to the file's, and the step to one in that name.
    pub details: Details,
    /// Tags to add to those of the run.
    pub tags: Vec<String>,
}

/// Records the saves and loads of one process, in order. Failures to record reach the store's watcher as warnings.
///
/// The record of a model's folder also gets the other files that this process writes there, before or after the save.
///
/// Small files are copied at once. A large one is only held open, so call [`will_write`](Self::will_write) before
/// anything overwrites it in place; otherwise it is found to have changed, and is not recorded.
pub struct Tracker {
    store: Store,
    events: Arc<EventWriter>,
    queue: Arc<Queue>,
    directories: Directories,
    blocking: bool,
    mirror_worker: Option<MirrorWorker>,
}

impl Tracker {
    /// Records the start of an attempt. Only bad arguments are errors.
    pub fn start(store: &Store, run: &str, options: TrackOptions) -> Result<Self> {
        Self::start_with(store, run, options, TrackStartOptions::default())
    }

    /// Like [`start`](Self::start), with more options.
    pub fn start_with(store: &Store, run: &str, options: TrackOptions, more: TrackStartOptions) -> Result<Self> {
        let TrackOptions { without_content, keep, blocking, join, parents, mirror, config, labels, tags, environment } =
            options;
        mirror.as_ref().map_or(Ok(()), |mirror| mirror.check_differs_from(&store.context))?;
        record::check_run_name(run)?;
        record::check_tags(&tags)?;
        let folders = Folders::new(more.exclude, more.since.unwrap_or_else(SystemTime::now));
        let queue = Arc::new(Queue::new(parents, folders, without_content));
        let quiet = store.watched(queue.clone());
        let keep = PathRules { keep, unscored: more.unscored };
        let rules = keep.recorded(&quiet, run);
        rules.as_ref().map_or(Ok(()), Retention::check)?;
        let process = Some(record::this_process());
        let (id, started) = (join.map_or_else(Id::random, Ok)?, record::now());
        let start = Start {
            id,
            run: run.into(),
            started,
            environment,
            restart: false,
            keep: rules,
            config,
            labels,
            tags,
            process,
            git_dirty: more.git_dirty,
        };
        let recorder = Recorder::new(&store.context, run, BranchId { attempt: Some(id), number: None }, None, true);
        let events = EventWriter {
            store: quiet,
            writer: Arc::new(AttemptWriter::new(start, recorder)),
            has_joined: join.is_some(),
            tracker: Id::random()?,
            without_content,
            keep,
        };
        let start_worker = |mirror| {
            MirrorWorker::start(&store.context, mirror, &events.writer, Some(events.keep.clone().in_mirror(run.into())))
        };
        let mirror_worker = mirror.filter(|_| join.is_none()).map(start_worker).transpose()?;
        let (events, directories) = (Arc::new(events), Directories::default());
        let tracker = Self { store: store.clone(), events, queue, directories, blocking, mirror_worker };
        if let Err(error) = tracker.events.begin() {
            let error = error.context(format!("run {run:?} cannot be recorded for now"));
            store.context.watcher.warning(&error.to_string());
        } else if join.is_none()
            && let Ok(Some(warning)) = tracker.events.stricter_rules()
        {
            store.context.watcher.warning(&warning);
        }
        if !blocking {
            tracker.queue.folders()?.wait_for_clock();
        }
        Ok(tracker)
    }

    /// The attempt, for other processes to join.
    pub fn attempt(&self) -> Id {
        self.events.writer.start.id
    }

    /// What takes the points that this process logs.
    pub fn recorder(&self) -> &Recorder {
        &self.events.writer.recorder
    }

    /// Call before a save to `path` begins.
    pub fn will_save(&self, path: &Path) -> Result<()> {
        self.queue.complete(|_| vec![scope::absolute(path)], Occasion::Flush)?;
        self.directories.remember(&scope::absolute(path));
        self.will_write((!path.is_dir()).then_some(path))
    }

    /// Returns once `path`, or with `None` any file, may be overwritten.
    pub fn will_write(&self, path: Option<&Path>) -> Result<()> {
        // Another program may move the folder that was just saved, or look for its record.
        let at_risk = |folders: &Folders| {
            path.map_or_else(|| folders.newest(), |path| folders.with_weights(&scope::absolute(path)))
        };
        self.queue.complete(at_risk, Occasion::Flush)?;
        self.queue.wait_until_read(path, &*self.store.context.watcher)
    }

    /// Call before a file or directory is renamed. The rename is recorded once it has happened.
    pub fn will_rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.will_move(from, Some(scope::absolute(to)))
    }

    /// Call before a file or directory is deleted. The deletion is recorded once it has happened.
    pub fn will_delete(&self, path: &Path) -> Result<()> {
        self.will_move(path, None)
    }

    fn will_move(&self, from: &Path, to: Option<PathBuf>) -> Result<()> {
        let from = scope::absolute(from);
        self.queue.complete(|folders| folders.under(&from), Occasion::Rest)?;
        let at_risk = |folders: &Folders| {
            [folders.with_member(&from), to.as_deref().map(|to| folders.with_weights(to)).unwrap_or_default()].concat()
        };
        self.queue.complete(at_risk, Occasion::Flush)?;
        self.look_for_paths();
        if let Some(expected) = self.queue.expect(from, to) {
            self.queue.folders()?.expect(expected);
            self.queue.ensure_worker(&self.events)?;
        }
        Ok(())
    }

    fn look_for_paths(&self) {
        if self.queue.wants_paths() {
            self.queue.add_paths(self.events.paths());
        }
    }

    /// The run's saved files and folders that are at or under `source`. A copy of one is a save too.
    pub fn saved_in(&self, source: &Path) -> Result<Vec<PathBuf>> {
        let source = scope::absolute(source);
        self.queue.complete(|folders| folders.under(&source), Occasion::Rest)?;
        self.look_for_paths();
        self.queue.tracked_in(&source)
    }

    /// Whether `file` holds the weights of a saved folder. Copying or moving it elsewhere is a save too.
    pub fn is_weights_of_folder(&self, file: &Path) -> Result<bool> {
        self.queue.is_weights_of_folder(&scope::absolute(file))
    }

    /// Like [`saved`](Self::saved), for a copy of what was saved at `source`. It has the step and the parents of that.
    pub fn copied(&self, source: &Path, used: Used) -> Result<()> {
        self.record_save(used, Some(scope::absolute(source)))
    }

    /// Adds library versions to the attempt's record. A process learns them only as it imports the libraries.
    pub fn note_versions(&self, versions: BTreeMap<String, String>) -> Result<()> {
        self.submit(Job::Versions(versions), Vec::new()).map(drop)
    }

    /// Call once a save has returned.
    pub fn saved(&self, used: Used) -> Result<()> {
        self.record_save(used, None)
    }

    fn record_save(&self, mut used: Used, copy_of: Option<PathBuf>) -> Result<()> {
        let (path, mut files) = (scope::absolute(&used.path), self.directories.saved(&used)?);
        // The copy of a folder leaves out what the record of the original does.
        if let Some(mut names) = copy_of.as_ref().and_then(|source| self.queue.folders().ok()?.names_in(source)) {
            names.retain(|name| path.join(name).is_file());
            files = Files::named(&path, names.iter())?;
        }
        // A save that names its files shares its directory with others.
        if used.entries.is_none() && (used.place.is_none() || path.is_dir()) {
            let Some(followed) = self.queue.folders()?.follow(&path, files)? else { return Ok(()) };
            (used.path, files) = (followed.location().into(), followed);
        }
        let unread = files.hold(self.events.without_content)?;
        let (details, tags) = describe(&mut files, used)?;
        details.step.filter(|_| copy_of.is_none()).into_iter().for_each(|step| self.recorder().note_tracked_save(step));
        self.queue.folders()?.relocate(&path, files.location());
        self.submit(Job::Save { files, details, tags, copy_of }, unread).map(drop)
    }

    /// Call once a load has returned. The result is for [`input`](Self::input).
    pub fn loaded(&self, used: Used) -> Result<usize> {
        self.queue.complete(|_| vec![scope::absolute(&used.path)], Occasion::Rest)?;
        let mut files = scope::loaded(&used)?;
        let unread = files.hold(true)?;
        let (details, tags) = describe(&mut files, used)?;
        self.submit(Job::Load { files, details, tags }, unread)
    }

    /// Call once a checkpoint of any store has been loaded. The result is for [`input`](Self::input).
    pub fn loaded_checkpoint(&self, from: Option<&Store>, checkpoint: Id) -> Result<usize> {
        let from = from.unwrap_or(&self.store).watched(self.queue.clone());
        self.submit(Job::LoadCheckpoint { from, checkpoint }, Vec::new())
    }

    fn submit(&self, job: Job, unread: Vec<(u64, u64)>) -> Result<usize> {
        self.queue.ensure_worker(&self.events)?;
        let ticket = self.queue.push(job, unread, &*self.store.context.watcher)?;
        if let Some(mirror_worker) = &self.mirror_worker {
            mirror_worker.pass_on_warnings(&*self.store.context.watcher);
        }
        if self.blocking {
            self.queue.wait_until_idle(&*self.store.context.watcher).map(|()| ticket)
        } else {
            Ok(ticket)
        }
    }

    /// The checkpoint that a load has read, unless recording it failed.
    pub fn input(&self, ticket: usize) -> Result<Option<Checkpoint>> {
        let found =
            self.queue.wait_for_loads(&*self.store.context.watcher, |loads| loads.by_ticket.get(&ticket).copied())?;
        found.map(|id| self.store.get(&id.to_string())).transpose()
    }

    /// All that this process has loaded. `store` gets the records that it lacks, so that it can name them as parents.
    pub fn parents_in(&self, store: &Store) -> Result<Vec<Id>> {
        let parents = self.queue.wait_for_loads(&*self.store.context.watcher, |loads| loads.parents.clone())?;
        events::copy_records(&self.store, store, &parents).map(|()| parents)
    }

    /// What the attempt has loaded, in any of its processes, oldest first.
    pub fn inputs(&self) -> Result<Vec<Checkpoint>> {
        self.store.context.read_or_empty(|catalog| {
            let inputs = catalog.runs.get(self.events.run()).into_iter().flat_map(|run| &run.inputs);
            let own = inputs.filter(|(attempt, _)| *attempt == self.attempt());
            Ok(own.filter_map(|(_, input)| catalog.checkpoints.get(input)).map(|saved| catalog.view(saved)).collect())
        })
    }

    /// What the attempt has saved, in any of its processes, oldest first. Some may have been dropped.
    pub fn outputs(&self) -> Result<Vec<Checkpoint>> {
        self.store.context.read_or_empty(|catalog| {
            let is_own = |saved: &&CheckpointEntry| saved.record.attempt == Some(self.attempt()) && !saved.unlisted;
            let mut outputs: Vec<_> = catalog.checkpoints.values().filter(is_own).collect();
            outputs.sort_by_key(|saved| saved.entry);
            Ok(outputs.into_iter().map(|saved| catalog.view(saved)).collect())
        })
    }

    /// Returns once every save, load and point so far has been recorded, or has failed with a warning.
    pub fn wait(&self) -> Result<()> {
        self.wait_on(Occasion::Rest).and_then(|()| self.recorder().flush())
    }

    fn wait_on(&self, occasion: Occasion) -> Result<()> {
        self.queue.complete(Folders::all, occasion)?;
        self.queue.wait_until_idle(&*self.store.context.watcher)
    }

    /// Returns once the mirror has all that is recorded, or a warning has said why not.
    pub fn wait_for_mirror(&self) -> Result<()> {
        let watcher = &*self.store.context.watcher;
        match self.mirror_worker.as_ref().map_or(Ok(()), |mirror_worker| mirror_worker.wait(watcher)) {
            Err(error) if *error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => watcher.warning(&error.to_string()),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Waits, and records how the attempt ended, unless it was joined.
    pub fn close(&self, status: Status) -> Result<()> {
        // A script that was broken off may have written the first files of a version whose weights never came.
        let waited = self.wait_on(if status == Status::Finished { Occasion::Rest } else { Occasion::Flush });
        self.queue.close();
        let waited = waited.and(self.recorder().close());
        if self.events.writer.has_begun()
            && !waited.as_ref().is_err_and(|error| *error.kind() == ErrorKind::Interrupted)
        {
            self.events.writer.end(&self.store.context, status)?;
        }
        let mirrored = waited.and_then(|()| self.wait_for_mirror());
        if let Some(mirror_worker) = &self.mirror_worker {
            mirror_worker.stop();
        }
        mirrored
    }
}

impl Store {
    /// Returns the checkpoint that loaded files came from. Files that the store does not know get a record in `run`.
    #[doc(hidden)]
    pub fn identify(&self, run: &str, used: Used) -> Result<Option<Checkpoint>> {
        let mut files = scope::loaded(&used)?;
        let (details, _) = describe(&mut files, used)?;
        files.identify(&self.context, run, details, true).map(|(checkpoint, is_known)| is_known.then_some(checkpoint))
    }

    /// Copies the records of a checkpoint of another store and of its ancestors, so that it can be a parent here.
    #[doc(hidden)]
    pub fn copy_record(&self, from: &Self, checkpoint: Id) -> Result<()> {
        events::copy_records(from, self, &[checkpoint])
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.queue.close();
    }
}

fn describe(files: &mut Files, Used { path, place, details, tags, .. }: Used) -> Result<(Details, Vec<String>)> {
    let name = naming::name_of(&path);
    let details = Details {
        step: details.step.or_else(|| file_names::step_in(name.as_ref()?)),
        name: details.name.or(name),
        ..details
    };
    details.check()?;
    record::check_tags(&tags)?;
    let shown = |place: String| Url::parse(&place).ok().flatten().map_or(place, |url| url.shown);
    files.set_location(place.map_or_else(|| scope::absolute(&path).to_string_lossy().into_owned(), shown));
    Ok((details, tags))
}
