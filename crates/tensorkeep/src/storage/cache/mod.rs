//! The download cache. Each URL or pack range has a few files, which are named by its hash and guarded by a lock.

pub(crate) mod ranges;

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytesize::ByteSize;

use crate::util::environment::{cache_root, lossy_name, names_in, variable};
use crate::util::error::{Error, Result, file_error};
use crate::util::id::Digest;
use crate::util::parallel::POLL;
use crate::util::system;
use crate::util::watch::Watcher;

const DEFAULT_LIMIT: u64 = 20_000_000_000;
const COMPLETE: &str = "file";
const PARTIAL: &str = "part";
/// This file holds the HTTP validator, such as an ETag, of the partial file.
const VALIDATOR: &str = "validator";
/// The directory, beside that of the downloads, with the validators of the complete files.
const VERSIONS: &str = "download-versions";
/// The lock file's modification time records the last use.
const LOCK: &str = "lock";

pub(crate) struct Cache {
    directory: PathBuf,
    pub limit: u64,
}

/// One URL's files, which no other process changes until this is dropped.
pub(crate) struct Slot {
    stem: PathBuf,
    lock: File,
}

impl Cache {
    pub fn from_environment() -> Result<Self> {
        let root = cache_root()
            .ok_or_else(|| Error::invalid("there is no cache directory for downloads").hint("set $TENSORKEEP_CACHE"))?;
        let limit =
            variable("TENSORKEEP_CACHE_SIZE").map_or(Ok(DEFAULT_LIMIT), |text| parse_size(&text.to_string_lossy()))?;
        Ok(Self { directory: root.join("downloads"), limit })
    }

    pub fn make(&self) -> Result<()> {
        fs::create_dir_all(&self.directory).map_err(|cause| unusable(&self.directory, &cause))
    }

    /// Waits for any other process that is fetching the same URL.
    pub fn claim(&self, key: &Digest, watcher: &dyn Watcher) -> Result<Slot> {
        let stem = self.directory.join(key.to_string());
        let slot = Slot { lock: wait_for_lock(&stem.with_extension(LOCK), watcher)?, stem };
        slot.mark_used();
        Ok(slot)
    }

    pub fn try_claim(&self, key: &str) -> Result<Option<Slot>> {
        let stem = self.directory.join(key);
        Ok(try_lock(&stem.with_extension(LOCK))?.map(|lock| Slot { stem, lock }))
    }

    /// Removes the least recently used downloads that nobody is fetching, until the rest fit. Open files stay readable.
    pub fn trim(&self) {
        self.make_room(0);
    }

    /// Trims until `wanted` more bytes fit too. Returns how many do, which is less if too much is in use.
    fn make_room(&self, wanted: u64) -> u64 {
        let mut downloads: HashMap<String, (Option<SystemTime>, u64)> = HashMap::new();
        for path in names_in(&self.directory).unwrap_or_default() {
            let name = lossy_name(&path);
            let is_key = |key: &str| key.len() == 64 && key.bytes().all(|byte| byte.is_ascii_hexdigit());
            if let (Some((key, kind)), Ok(seen)) =
                (name.split_once('.').filter(|(key, _)| is_key(key)), path.metadata())
            {
                let (used, size) = downloads.entry(key.into()).or_default();
                *size += seen.len();
                *used = if kind == LOCK { seen.modified().ok() } else { *used };
            }
        }
        let mut total: u64 = downloads.values().map(|(_, size)| size).sum();
        let mut downloads = Vec::from_iter(downloads);
        downloads.sort_by_key(|(_, (used, _))| *used);
        for (key, (_, size)) in downloads {
            if (total.saturating_add(wanted) > self.limit || size == 0)
                && let Ok(Some(slot)) = self.try_claim(&key)
            {
                slot.clear();
                let _ = fs::remove_file(slot.stem.with_extension(LOCK));
                total -= size;
            }
        }
        self.limit.saturating_sub(total)
    }
}

impl Slot {
    pub fn mark_used(&self) {
        let _ = self.lock.set_modified(SystemTime::now());
    }

    pub fn open_to_patch(&self) -> std::io::Result<File> {
        OpenOptions::new().write(true).create(true).truncate(false).open(self.complete_path())
    }

    pub fn open_complete(&self) -> Option<File> {
        File::open(self.complete_path()).ok()
    }

    pub fn open_partial(&self) -> Result<File> {
        let opened = OpenOptions::new().read(true).append(true).create(true).open(self.stem.with_extension(PARTIAL));
        opened.map_err(|cause| self.failure(&cause))
    }

    pub fn validator(&self) -> Option<String> {
        fs::read_to_string(self.stem.with_extension(VALIDATOR)).ok().filter(|validator| !validator.is_empty())
    }

    /// Empties the partial file durably, and only then records the new validator.
    pub fn restart(&self, partial: &File, validator: &str) -> Result<()> {
        let emptied = partial.set_len(0).and_then(|()| partial.sync_all());
        emptied
            .and_then(|()| fs::write(self.stem.with_extension(VALIDATOR), validator))
            .map_err(|cause| self.failure(&cause))
    }

    pub fn complete(&self) -> Result<()> {
        let (validator, version) = (self.stem.with_extension(VALIDATOR), self.version_path());
        let kept = version.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(&validator, &version));
        if kept.is_err() {
            let _ = (fs::remove_file(validator), fs::remove_file(version));
        }
        fs::rename(self.stem.with_extension(PARTIAL), self.complete_path()).map_err(|cause| self.failure(&cause))
    }

    /// The validator that the complete file came with.
    pub fn version(&self) -> Option<String> {
        fs::read_to_string(self.version_path()).ok().filter(|version| !version.is_empty())
    }

    fn version_path(&self) -> PathBuf {
        self.stem.parent().unwrap_or(&self.stem).with_file_name(VERSIONS).join(lossy_name(&self.stem))
    }

    pub fn complete_path(&self) -> PathBuf {
        self.stem.with_extension(COMPLETE)
    }

    pub fn clear(&self) {
        let _ = fs::remove_file(self.version_path());
        for kind in [VALIDATOR, PARTIAL, COMPLETE] {
            let _ = fs::remove_file(self.stem.with_extension(kind));
        }
    }

    pub fn failure(&self, cause: &std::io::Error) -> Error {
        unusable(&self.stem.with_extension(PARTIAL), cause)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Closing the file is not enough, since a child that was forked meanwhile has it open too.
        let _ = self.lock.unlock();
    }
}

/// Makes the lock file and its directory if they are missing, and waits until this process holds the lock.
pub(crate) fn wait_for_lock(path: &Path, watcher: &dyn Watcher) -> Result<File> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(|cause| unusable(parent, &cause)))?;
    loop {
        if let Some(lock) = try_lock(path)? {
            return Ok(lock);
        }
        if watcher.interrupted() {
            return Err(Error::interrupted());
        }
        std::thread::sleep(POLL);
    }
}

fn try_lock(path: &Path) -> Result<Option<File>> {
    let failed = |cause| unusable(path, &cause);
    let lock = OpenOptions::new().write(true).create(true).truncate(false).open(path).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(std::fs::TryLockError::Error(cause)) if cause.kind() != std::io::ErrorKind::Interrupted => {
            Err(failed(cause))?
        }
        Err(_) => return Ok(None),
    }
    // The previous holder may have deleted the lock file, and a lock on a deleted file excludes nobody.
    let locked = system::identity(&lock.metadata().map_err(failed)?);
    Ok(path.metadata().is_ok_and(|named| system::identity(&named) == locked).then_some(lock))
}

fn unusable(path: &Path, cause: &std::io::Error) -> Error {
    file_error("write", path, cause).hint("set $TENSORKEEP_CACHE to another directory")
}

fn parse_size(text: &str) -> Result<u64> {
    let size: ByteSize = text.trim().trim_start_matches('+').parse().map_err(|_| {
        Error::invalid(format!("$TENSORKEEP_CACHE_SIZE is {text:?}, which is not a size")).hint("give one such as 50GB")
    })?;
    Ok(size.as_u64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_with_or_without_a_unit() {
        let sizes = ["0", "1500", " 1.5 kB", "50G", "2MiB"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [0, 1500, 1500, 50_000_000_000, 2 << 20]);
        assert!(["-1", "GB", "1,5GB", "5 parsecs"].iter().all(|text| parse_size(text).is_err()));
    }
}
