//! Heartbeats: empty files that show that an attempt's process is alive, without adding to the log.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use super::layout::GITIGNORE;
use crate::storage::{Creation, Storage};
use crate::util::error::Result;
use crate::util::id::Id;

const DIRECTORY: &str = "heartbeats";

pub(crate) const INTERVAL: Duration = Duration::from_secs(30);

/// An attempt that has shown no sign of life for this long is taken for dead. It may miss two heartbeats.
const TIMEOUT: Duration = Duration::from_secs(100);

/// A heartbeat this old was left by a killed process, even if the clocks disagree.
const STALE: Duration = Duration::from_secs(3600);

pub(crate) fn is_recent(time: SystemTime) -> bool {
    !time.elapsed().is_ok_and(|age| age > TIMEOUT)
}

/// Writes a heartbeat, and returns its key. Each has a name of its own, since a file never changes.
pub(crate) fn write(storage: &dyn Storage, attempt: Id, serial: u64) -> Result<String> {
    // The store's own `.gitignore` may be from before there were heartbeats.
    if serial == 0 && !storage.is_remote() {
        storage.create(&format!("{DIRECTORY}/{GITIGNORE}"), b"*\n")?;
    }
    let key = format!("{DIRECTORY}/{attempt}-{serial}");
    match storage.create(&key, &[])? {
        Creation::Unknown(error) => Err(error),
        Creation::Created | Creation::Taken => Ok(key),
    }
}

/// Those of `attempts` that have a recent heartbeat.
pub(crate) fn recent_among(storage: &dyn Storage, attempts: &HashSet<Id>) -> Result<HashSet<Id>> {
    let mut alive = HashSet::new();
    for (attempt, key) in list(storage)?.into_iter().filter(|(attempt, _)| attempts.contains(attempt)) {
        // One that is gone since the listing has just been replaced by the next.
        if storage.stat(&key)?.is_none_or(|stat| is_recent(stat.modified)) {
            alive.insert(attempt);
        }
    }
    Ok(alive)
}

/// Deletes the heartbeats of killed processes.
pub(crate) fn sweep(storage: &dyn Storage) -> Result<()> {
    for (_, key) in list(storage)? {
        if storage.stat(&key)?.is_some_and(|stat| stat.modified.elapsed().is_ok_and(|age| age > STALE)) {
            storage.delete(&key)?;
        }
    }
    storage.sweep(DIRECTORY).map(drop)
}

fn list(storage: &dyn Storage) -> Result<Vec<(Id, String)>> {
    let parse = |name: String| {
        let (attempt, _) = name.split_once('-').filter(|(_, serial)| serial.parse::<u64>().is_ok())?;
        Some((Id::parse(attempt)?, format!("{DIRECTORY}/{name}")))
    };
    Ok(storage.list(DIRECTORY)?.into_iter().filter_map(parse).collect())
}
