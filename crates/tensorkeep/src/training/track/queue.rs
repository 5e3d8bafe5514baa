//! The jobs of a tracker, in order, and the thread that does them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::events::EventWriter;
use super::folder::{Completion, Occasion};
use super::folders::Folders;
use crate::interop::files::{Files, Stamp};
use crate::schema::record::Details;
use crate::store::Store;
use crate::util::environment::lossy_name;
use crate::util::error::{Error, Result, catch_panic};
use crate::util::file_names;
use crate::util::id::Id;
use crate::util::parallel::{POLL, new_thread, no_thread};
use crate::util::process::lock;
use crate::util::system::process_id;
use crate::util::watch::Watcher;

/// Each job may hold memory and open files. A script that saves faster than they are stored has to wait.
const MAX_JOBS: usize = 8;

/// A rename or deletion that has not happened within this time is taken to have failed.
const MOVE_TIMEOUT: Duration = Duration::from_secs(60);

/// How often to look for the paths that other processes have saved to.
const PATHS_INTERVAL: Duration = Duration::from_secs(1);

/// How often to ask whether a folder is due for a look.
const FOLDERS_INTERVAL: Duration = Duration::from_millis(250);

pub(super) enum Job {
    Save {
        files: Files,
        details: Details,
        tags: Vec<String>,
        /// The tracked path that the files were copied from.
        copy_of: Option<PathBuf>,
    },
    Complete(Completion),
    Versions(BTreeMap<String, String>),
    Load {
        files: Files,
        details: Details,
        tags: Vec<String>,
    },
    LoadCheckpoint {
        from: Store,
        checkpoint: Id,
    },
    /// With no `to`, a deletion.
    Move {
        from: PathBuf,
        to: Option<PathBuf>,
    },
}

/// A job that is not finished.
struct OpenJob {
    ticket: usize,
    /// It is `None` once the worker has taken it.
    job: Option<Job>,
    is_load: bool,
    /// The device and inode of each file that it has yet to read, and that must not be overwritten until then.
    unread: Vec<(u64, u64)>,
}

/// A rename or deletion that was announced.
#[derive(Clone)]
pub(super) struct ExpectedMove {
    pub from: PathBuf,
    pub to: Option<PathBuf>,
    file: (u64, u64),
    since: Instant,
}

pub(super) enum MoveState {
    Waiting,
    Done,
    Failed,
}

impl ExpectedMove {
    pub fn state(&self) -> MoveState {
        if file_at(&self.from) == Some(self.file) {
            return if self.since.elapsed() < MOVE_TIMEOUT { MoveState::Waiting } else { MoveState::Failed };
        }
        // If nothing arrived, the rename failed and the file went some other way.
        if self.to.as_deref().is_none_or(|to| file_at(to).is_some()) { MoveState::Done } else { MoveState::Failed }
    }
}

#[derive(Default)]
pub(super) struct Loads {
    pub by_ticket: HashMap<usize, Id>,
    pub parents: Vec<Id>,
}

#[derive(Default)]
struct QueueState {
    open: VecDeque<OpenJob>,
    tickets: usize,
    expected: Vec<ExpectedMove>,
    /// The paths of tracked files. Renames and deletions of other paths are ignored.
    paths: BTreeSet<PathBuf>,
    paths_read: Option<Instant>,
    loads: Loads,
    warnings: Vec<String>,
    has_worker: bool,
    closed: bool,
}

pub(super) struct Queue {
    pid: u32,
    state: Mutex<QueueState>,
    changed: Condvar,
    /// This is locked before `state`, and held until a folder's job is queued, so that its jobs stay in order.
    folders: Mutex<Folders>,
    without_content: bool,
}

/// Queues the worker's warnings until the next caller collects them.
impl Watcher for Queue {
    fn warning(&self, message: &str) {
        lock(&self.state).warnings.push(message.into());
    }
}

fn file_at(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|seen| Stamp::of(&seen).file)
}

impl QueueState {
    fn push(&mut self, job: Job, unread: Vec<(u64, u64)>) -> usize {
        match &job {
            Job::Save { files, .. } | Job::Complete(Completion { files, .. }) => {
                _ = self.paths.insert(files.location().into())
            }
            Job::Move { from, to } => {
                let moved: Vec<_> = self.paths_under(from).cloned().collect();
                for path in &moved {
                    self.paths.remove(path);
                }
                self.paths.extend(
                    moved.iter().filter_map(|path| {
                        Some(to.as_ref()?.join(path.strip_prefix(from).ok()?).components().collect())
                    }),
                );
            }
            Job::Load { .. } | Job::LoadCheckpoint { .. } | Job::Versions(_) => {}
        }
        let is_load = matches!(job, Job::Load { .. } | Job::LoadCheckpoint { .. });
        self.tickets += 1;
        self.open.push_back(OpenJob { ticket: self.tickets, job: Some(job), is_load, unread });
        self.tickets
    }

    fn paths_under(&self, top: &Path) -> impl Iterator<Item = &PathBuf> {
        self.paths.range(top.to_owned()..).take_while(move |path| path.starts_with(top))
    }

    /// Makes a job of each announced rename or deletion that has happened.
    fn confirm(&mut self) {
        for expected in std::mem::take(&mut self.expected) {
            match expected.state() {
                MoveState::Waiting => self.expected.push(expected),
                MoveState::Done => _ = self.push(Job::Move { from: expected.from, to: expected.to }, Vec::new()),
                MoveState::Failed => {}
            }
        }
    }
}

impl Queue {
    pub fn new(parents: Vec<Id>, folders: Folders, without_content: bool) -> Self {
        let state = QueueState { loads: Loads { parents, ..Loads::default() }, ..QueueState::default() };
        Self {
            pid: process_id(),
            state: Mutex::new(state),
            changed: Condvar::new(),
            folders: Mutex::new(folders),
            without_content,
        }
    }

    fn state(&self) -> Result<MutexGuard<'_, QueueState>> {
        let forked = || Error::conflict("this tracker belongs to the parent process");
        if self.pid == process_id() { Ok(lock(&self.state)) } else { Err(forked()) }
    }

    /// Waits until `act` returns something, and passes on warnings meanwhile.
    fn wait_for<T>(&self, watcher: &dyn Watcher, mut act: impl FnMut(&mut QueueState) -> Option<T>) -> Result<T> {
        loop {
            let mut state = self.state()?;
            state.confirm();
            let outcome = act(&mut state);
            if !state.open.is_empty() {
                self.changed.notify_all();
            }
            if outcome.is_none() {
                state = self.changed.wait_timeout(state, POLL).unwrap_or_else(PoisonError::into_inner).0;
            }
            let warnings = std::mem::take(&mut state.warnings);
            drop(state);
            warnings.iter().for_each(|warning| watcher.warning(warning));
            match outcome {
                Some(outcome) => return Ok(outcome),
                None if watcher.interrupted() => return Err(Error::interrupted()),
                None => {}
            }
        }
    }

    pub fn push(&self, job: Job, mut unread: Vec<(u64, u64)>, watcher: &dyn Watcher) -> Result<usize> {
        let mut job = Some(job);
        self.wait_for(watcher, |state| {
            let job = job.take_if(|_| state.open.len() < MAX_JOBS)?;
            Some(state.push(job, std::mem::take(&mut unread)))
        })
    }

    pub fn folders(&self) -> Result<MutexGuard<'_, Folders>> {
        self.state().map(drop)?;
        Ok(lock(&self.folders))
    }

    /// Queues a more complete record of each folder that `pick` names, where it has more files by now.
    pub fn complete(&self, pick: impl FnOnce(&Folders) -> Vec<PathBuf>, occasion: Occasion) -> Result<()> {
        let mut folders = self.folders()?;
        folders.confirm();
        for path in pick(&folders) {
            let held = folders.complete(&path, occasion).and_then(|completion| {
                completion.map(|mut it| it.files.hold(self.without_content).map(|unread| (it, unread))).transpose()
            });
            let mut state = lock(&self.state);
            state.confirm();
            match held {
                Ok(Some((completion, unread))) => _ = state.push(Job::Complete(completion), unread),
                Ok(None) => {}
                Err(error) => state
                    .warnings
                    .push(error.context(format!("the record of {} lacks files", path.display())).to_string()),
            }
            self.changed.notify_all();
        }
        Ok(())
    }

    /// The tracked paths at or under `source`.
    pub fn tracked_in(&self, source: &Path) -> Result<Vec<PathBuf>> {
        let mut state = self.state()?;
        state.confirm();
        Ok(state.paths_under(source).cloned().collect())
    }

    /// Whether `file` holds weights that have no record but that of their folder.
    pub fn is_weights_of_folder(&self, file: &Path) -> Result<bool> {
        let mut state = self.state()?;
        state.confirm();
        let is_in_folder = file.parent().is_some_and(|folder| state.paths.contains(folder));
        Ok(is_in_folder && !state.paths.contains(file) && file_names::is_weights(&lossy_name(file)))
    }

    pub fn wait_until_idle(&self, watcher: &dyn Watcher) -> Result<()> {
        self.wait_for(watcher, |state| state.open.is_empty().then_some(()))
    }

    pub fn wait_for_loads<T>(&self, watcher: &dyn Watcher, look: impl Fn(&Loads) -> T) -> Result<T> {
        self.wait_for(watcher, |state| state.open.iter().all(|open| !open.is_load).then(|| look(&state.loads)))
    }

    pub fn wait_until_read(&self, path: Option<&Path>, watcher: &dyn Watcher) -> Result<()> {
        let is_at_risk = |file: &(u64, u64)| {
            path.is_none_or(|path| fs::metadata(path).is_ok_and(|seen| Stamp::of(&seen).file == *file))
        };
        self.wait_for(watcher, |state| (!state.open.iter().flat_map(|open| &open.unread).any(is_at_risk)).then_some(()))
    }

    pub fn wants_paths(&self) -> bool {
        self.state().is_ok_and(|state| state.paths_read.is_none_or(|when| when.elapsed() > PATHS_INTERVAL))
    }

    pub fn add_paths(&self, paths: Vec<PathBuf>) {
        let mut state = lock(&self.state);
        state.paths.extend(paths);
        state.paths_read = Some(Instant::now());
    }

    /// Announces a rename or deletion, and returns it if it concerns a tracked file.
    pub fn expect(&self, from: PathBuf, to: Option<PathBuf>) -> Option<ExpectedMove> {
        let mut state = self.state().ok()?;
        state.confirm();
        state.paths_under(&from).next()?;
        let expected = ExpectedMove { file: file_at(&from)?, from, to, since: Instant::now() };
        state.expected.push(expected.clone());
        self.changed.notify_all();
        Some(expected)
    }

    pub fn close(&self) {
        if let Ok(mut state) = self.state() {
            state.closed = true;
            self.changed.notify_all();
        }
    }

    /// Many processes that join a run never save or load, so the thread is started late.
    pub fn ensure_worker(self: &Arc<Self>, events: &Arc<EventWriter>) -> Result<()> {
        let mut state = self.state()?;
        if !state.has_worker {
            let (queue, events) = (self.clone(), events.clone());
            new_thread("tensorkeep-track")?.spawn(move || queue.work(&events)).map_err(no_thread)?;
            state.has_worker = true;
        }
        Ok(())
    }

    fn work(&self, events: &EventWriter) {
        while let Some((job, parents)) = self.next_job() {
            let outcome = catch_panic(|| events.apply(job, parents));
            events.writer.wake_mirror_worker();
            let mut state = lock(&self.state);
            match (state.open.pop_front(), outcome) {
                (Some(OpenJob { ticket, .. }), Ok(Some(input))) => {
                    state.loads.by_ticket.insert(ticket, input);
                    if !state.loads.parents.contains(&input) {
                        state.loads.parents.push(input);
                    }
                }
                (_, Err(error)) => state.warnings.push(error.to_string()),
                _ => {}
            }
            self.changed.notify_all();
        }
    }

    fn next_job(&self) -> Option<(Job, Vec<Id>)> {
        loop {
            let _ = catch_panic(|| self.complete(Folders::due, Occasion::Poll));
            let is_following = !lock(&self.folders).is_empty();
            let mut state = lock(&self.state);
            state.confirm();
            if let Some(job) = state.open.front_mut().and_then(|open| open.job.take()) {
                return Some((job, state.loads.parents.clone()));
            }
            if state.closed {
                state.has_worker = false;
                return None;
            }
            let idle = if is_following { FOLDERS_INTERVAL } else { MOVE_TIMEOUT };
            let timeout = if state.expected.is_empty() { idle } else { POLL };
            drop(self.changed.wait_timeout(state, timeout));
        }
    }
}
