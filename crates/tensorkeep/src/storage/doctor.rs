//! Tries a location for what a store needs, in a folder of its own that it removes again.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Barrier, RwLock};
use std::time::{Duration, Instant, SystemTime};

use bytesize::ByteSize;
use serde::Serialize;

use super::remote::{Bucket, Life, PROBE};
use super::{Creation, Directory, Scratch, Storage, url_in};
use crate::util::environment::expand_home;
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
use crate::util::id::Id;
use crate::util::parallel::no_thread;
use crate::util::watch::{Unwatched, Watcher};
use crate::util::{system, waiting};

const FIRST: &str = "first";
const RACES: usize = 20;
const WRITERS: usize = 8;
/// The speed is measured with this many objects at once.
const OBJECTS: usize = 8;
const OBJECT_SIZE: usize = 8 << 20;
const LITTLE_ROOM: u64 = 1_000_000_000;

/// What was found at a location.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The path or URL.
    pub location: String,
    /// Whether no check has failed.
    pub ok: bool,
    /// In the order in which they ran. None follows one that could not write.
    pub checks: Vec<Check>,
}

/// One thing that was tried.
#[derive(Debug, Serialize)]
pub struct Check {
    /// Such as "atomic create".
    pub name: &'static str,
    /// How it went.
    pub status: CheckStatus,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub hint: Option<String>,
}

/// How a check went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    /// Nothing is wrong.
    Ok,
    /// A store works here, but something may get in its way later.
    Warning,
    /// A store does not work here, or can lose checkpoints.
    Failed,
}

/// A check's result without its name.
struct Finding(CheckStatus, String, Option<String>);

fn fine(detail: impl Into<String>) -> Result<Finding> {
    Ok(Finding(CheckStatus::Ok, detail.into(), None))
}

fn warning(detail: impl Into<String>, hint: &str) -> Result<Finding> {
    Ok(Finding(CheckStatus::Warning, detail.into(), Some(hint.into())))
}

fn failure(detail: impl Into<String>, hint: &str) -> Result<Finding> {
    Ok(Finding(CheckStatus::Failed, detail.into(), Some(hint.into())))
}

struct Doctor<'a> {
    watcher: &'a dyn Watcher,
    checks: Vec<Check>,
}

/// Only a location that makes no sense, or an interruption, is an error. The store need not exist, and is not changed.
pub fn examine(location: &Path, watcher: &dyn Watcher) -> Result<Diagnosis> {
    let folder = format!(".tensorkeep-doctor-{}", Id::random()?.short());
    let mut doctor = Doctor { watcher, checks: Vec::new() };
    let location = match url_in(location)? {
        Some(url) => doctor.examine_bucket(&url, &folder)?,
        None => doctor.examine_directory(&expand_home(location), &folder)?,
    };
    waiting::check(watcher)?;
    let ok = doctor.checks.iter().all(|check| check.status != CheckStatus::Failed);
    Ok(Diagnosis { location, ok, checks: doctor.checks })
}

impl Doctor<'_> {
    /// Returns whether the check ran without an error. After an interruption it does not run.
    fn check(&mut self, name: &'static str, find: impl FnOnce() -> Result<Finding>) -> bool {
        !self.watcher.interrupted() && self.record(name, find())
    }

    fn record(&mut self, name: &'static str, found: Result<Finding>) -> bool {
        let has_run = found.is_ok();
        let Finding(status, detail, hint) = found.unwrap_or_else(|error| {
            Finding(CheckStatus::Failed, error.message().into(), error.hint_text().map(Into::into))
        });
        self.checks.push(Check { name, status, detail, hint });
        has_run
    }

    fn examine_bucket(&mut self, url: &str, folder: &str) -> Result<String> {
        let store = match Bucket::new(url) {
            Err(error) => {
                let ErrorKind::Storage { .. } = error.kind() else { return Err(error) };
                self.record("credentials", Err(error));
                return Ok(url.trim_end_matches('/').into());
            }
            Ok(store) => store,
        };
        if self.check("credentials", || credentials(&store)) {
            // Its requests cannot be interrupted. An abandoned upload could arrive after the clean-up.
            let trial = Bucket::new(&format!("{}/{folder}", store.location()))?;
            if self.try_writing(&trial) {
                self.check("retention", || retention(&trial));
                self.check("free space", || fine("a bucket does not tell its quota"));
                // The large objects are written only where they can be removed again.
                if !trial.keeps_versions() && trial.delete(FIRST).is_ok() {
                    self.check("speed", || speed(&trial));
                }
            }
            self.clean_up(&trial);
        }
        Ok(store.location())
    }

    fn examine_directory(&mut self, root: &Path, folder: &str) -> Result<String> {
        let location = Directory::new(root)?.location();
        let path = std::path::absolute(root).map_err(|cause| Error::storage("find", root, &cause))?.join(folder);
        let made: Vec<PathBuf> = path.ancestors().take_while(|path| !path.exists()).map(Into::into).collect();
        let trial = Directory::new(&path)?;
        if self.try_writing(&trial) {
            let free = system::free_space(&path);
            self.check("free space", || free_space(free, system::is_in_memory(&path)));
            if free.is_none_or(|free| free > 4 * (OBJECTS * OBJECT_SIZE) as u64) && trial.delete(FIRST).is_ok() {
                self.check("speed", || speed(&trial));
            }
        }
        self.clean_up(&trial);
        // This leaves a directory that someone else has put something into meanwhile.
        made.iter().for_each(|path| _ = fs::remove_dir(path));
        Ok(location)
    }

    fn clean_up(&mut self, trial: &dyn Storage) {
        if let Some(found) = delete_all(trial).transpose() {
            self.record("delete", found);
        }
    }

    fn try_writing(&mut self, trial: &dyn Storage) -> bool {
        self.check("read after write", || read_after_write(trial)) && self.check("atomic create", || race(trial))
    }
}

fn credentials(store: &Bucket) -> Result<Finding> {
    store.list("")?;
    let access = store.access()?;
    let key = format!("{} takes the key from {}", access.endpoint, access.origin);
    let hint = "saves fail from then on: for a long run, use a login or a role, whose keys are renewed";
    match (access.life, access.expires.map(until)) {
        (Life::NoKey, _) => fine(format!("{} is read without a key", access.endpoint)),
        (Life::Permanent, _) => fine(format!("{key}, which does not expire")),
        (Life::Renewed, Some(time)) => fine(format!("{key}, which expires {time} and is renewed before that")),
        (Life::Renewed, None) => fine(format!("{key}, which is renewed when needed")),
        (Life::Temporary, Some(time)) => warning(format!("{key}, which expires {time} and is not renewed"), hint),
        (Life::Temporary, None) => warning(format!("{key}, which expires some time and is not renewed"), hint),
    }
}

fn until(time: SystemTime) -> String {
    let left = match time.duration_since(SystemTime::now()).unwrap_or_default().as_secs() / 60 {
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} hours", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    };
    let date = jiff::Timestamp::try_from(time).map(|time| format!(" ({time:.0})"));
    format!("in {left}{}", date.unwrap_or_default())
}

fn read_after_write(trial: &dyn Storage) -> Result<Finding> {
    let hint = "a store takes what is missing for lost: turn off the cache in between, or use another place";
    let (key, bytes) = (FIRST, random_bytes(4096)?);
    // These would fill a cache with the answer that nothing is there.
    trial.read(key)?;
    trial.list("")?;
    if let Creation::Unknown(error) = trial.create(key, &bytes)? {
        return Err(error);
    }
    let mut part = [0; 100];
    if trial.read(key)?.as_ref() != Some(&bytes) || !trial.read_at(key, 1000, &mut part)? || part != bytes[1000..1100] {
        return failure("a new object does not read back as it was written", hint);
    }
    if !trial.list("")?.iter().any(|name| name == key) {
        return failure("a new object is missing from the listing", hint);
    }
    fine("a new object can be read and listed at once")
}

fn race(trial: &dyn Storage) -> Result<Finding> {
    let hint = "write from one machine at a time; if this is a mounted bucket, use its s3://, gs:// or az:// URL";
    for round in 0..RACES {
        let key = format!("race-{round}");
        let winners = winners_of_race(trial, &key)?;
        let holder = trial.read(&key)?.and_then(|bytes| bytes.first().copied());
        // A winner whose request was repeated hears that the name is taken, so there may be none.
        if holder.is_none() || winners.iter().any(|&winner| Some(winner) != holder) {
            let detail = format!("{} of {WRITERS} writers were told that they had created one object", winners.len());
            return failure(format!("{detail}, so writers can overwrite each other's checkpoints"), hint);
        }
    }
    if !trial.creates_atomically() {
        let detail = "the file system cannot create a file atomically, so writers on two machines can overwrite each \
                      other's checkpoints";
        return failure(detail, hint);
    }
    fine(format!("one winner in each of {RACES} races of {WRITERS} writers on this machine"))
}

fn winners_of_race(trial: &dyn Storage, key: &str) -> Result<Vec<u8>> {
    let (start, barrier) = (RwLock::new(false), Barrier::new(WRITERS));
    let write = |writer: u8| {
        // The barrier would wait for ever if a thread had been refused.
        if !start.read().is_ok_and(|have_all_started| *have_all_started) {
            return Ok(None);
        }
        barrier.wait();
        match trial.create(key, &[writer])? {
            Creation::Created => Ok(Some(writer)),
            Creation::Taken => Ok(None),
            Creation::Unknown(error) => Err(error),
        }
    };
    std::thread::scope(|scope| {
        let mut have_all_started = start.write().map_err(Error::internal)?;
        let spawn = |writer| std::thread::Builder::new().spawn_scoped(scope, move || catch_panic(|| write(writer)));
        let threads = (0..WRITERS as u8).map(spawn).collect::<Result<Vec<_>, _>>().map_err(no_thread)?;
        *have_all_started = true;
        drop(have_all_started);
        threads.into_iter().filter_map(|thread| thread.join().ok()?.transpose()).collect()
    })
}

fn retention(trial: &Bucket) -> Result<Finding> {
    if trial.may_be_purged() {
        let detail = "a lifecycle rule will delete objects here, and kept checkpoints with them";
        return failure(detail, "take this prefix out of the rule; `Keep` frees what is no longer needed");
    }
    if trial.keeps_versions() {
        let detail = "the bucket keeps old versions, so what is deleted stays billed, the few kB of this trial too; \
                      the speed is not measured";
        return warning(detail, "add a lifecycle rule that expires noncurrent versions only");
    }
    fine("the server names no lifecycle rule and no versions")
}

fn free_space(free: Option<u64>, is_in_memory: bool) -> Result<Finding> {
    let Some(bytes) = free else { return fine("the file system does not tell") };
    let free = ByteSize(bytes).display().si();
    if is_in_memory {
        return warning(format!("{free}, in memory: a restart loses the store"), "give the run a mirror");
    }
    if bytes < LITTLE_ROOM {
        return warning(format!("only {free}"), "a save needs room for one checkpoint more than the run keeps");
    }
    fine(format!("{free}, unless a quota allows less"))
}

fn speed(trial: &dyn Storage) -> Result<Finding> {
    let bytes = random_bytes(OBJECT_SIZE)?;
    let keys = Vec::from_iter((0..OBJECTS).map(|number| format!("large-{number}")));
    let started = Instant::now();
    let written = waiting::par_map(&Unwatched, &keys, |key| {
        let mut upload = trial.upload(key)?;
        upload.append(&bytes)?;
        upload.finish()
    });
    let published = written.and_then(|_| trial.publish(&keys));
    keys.iter().for_each(|key| trial.release(key));
    published?;
    let (writing, started) = (started.elapsed(), Instant::now());
    let are_equal = waiting::par_map(&Unwatched, &keys, |key| {
        let mut scratch = Scratch::default();
        let range = trial.read_bulk(key, 0, OBJECT_SIZE, &mut scratch)?;
        Ok(range.is_some_and(|range| scratch.first(range.end)[range] == bytes[..]))
    })?;
    let reading = started.elapsed();
    if are_equal.contains(&false) {
        return failure("a large object does not read back as it was written", "use another place");
    }
    let total = (OBJECTS * OBJECT_SIZE) as f64 / 1e6;
    let rate = |time: Duration| total / time.as_secs_f64();
    fine(format!("writes {:.0} MB/s and reads {:.0} MB/s, tried with {total:.0} MB", rate(writing), rate(reading)))
}

/// `None` if nothing was written.
fn delete_all(trial: &dyn Storage) -> Result<Option<Finding>> {
    let hint = format!("old checkpoints could not be freed; delete {} yourself", trial.location());
    let mut names = trial.list("")?;
    // A listing may lag, so the names that were used are looked up too.
    let races = (0..RACES).map(|round| format!("race-{round}"));
    let used = races.chain((0..OBJECTS).map(|number| format!("large-{number}"))).chain([FIRST.into(), PROBE.into()]);
    let unlisted = Vec::from_iter(used.filter(|name| !names.contains(name)));
    let found = waiting::par_map(&Unwatched, &unlisted, |name| Ok(trial.stat(name)?.map(|_| name.clone())))?;
    names.extend(found.into_iter().flatten());
    let Some(any) = names.first() else { return Ok(None) };
    waiting::par_map(&Unwatched, &names, |name| trial.delete(name)).map_err(|error| {
        let hint = error.hint_text().map_or(hint.clone(), |cause| format!("{cause}; {hint}"));
        error.hint(hint)
    })?;
    if !trial.list("")?.is_empty() || trial.stat(any)?.is_some() {
        return failure("deleted objects are still there", &hint).map(Some);
    }
    fine("a deleted object disappears at once").map(Some)
}

/// No server or file system can compress these.
fn random_bytes(length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).map_err(Error::internal)?;
    Ok(bytes)
}
