//! A file on disk that must not change while it is in use.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::FileEntry;
use crate::formats::Bytes;
use crate::util::error::{Error, Result, file_error};
use crate::util::parallel::{Task, threads_for};
use crate::util::system::{self, FileExt};
use crate::util::watch::Unwatched;

/// What one thread reads at a time.
const PIECE: usize = 4 << 20;

/// A file's path and metadata at the time when it was seen.
#[derive(Clone)]
pub(crate) struct OnDisk {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub seen_at: SystemTime,
}

/// The metadata that changes when a file is replaced or written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    /// The device and inode.
    pub file: (u64, u64),
    pub size: u64,
    pub modified: (i64, i64),
    pub changed: (i64, i64),
}

impl Stamp {
    pub fn of(seen: &Metadata) -> Self {
        let [modified, changed] = system::times(seen);
        Self { file: system::identity(seen), size: seen.len(), modified, changed }
    }

    /// The change time is left out, since a rename or a link updates it too.
    pub fn is_same_content(&self, other: &Self) -> bool {
        (self.file, self.size, self.modified) == (other.file, other.size, other.modified)
    }

    pub fn has_changed_since(&self, time: SystemTime) -> bool {
        let (seconds, nanoseconds) = self.changed;
        Duration::new(seconds.max(0) as u64, nanoseconds as u32) > time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

pub(super) struct StableFile {
    path: PathBuf,
    /// Without one, each read opens the path: a directory may hold more files than a process may have open.
    handle: Option<File>,
    seen: Metadata,
}

impl StableFile {
    pub fn from_handle(path: &Path, handle: File) -> Result<Self> {
        let seen = handle.metadata().map_err(|cause| file_error("read", path, &cause))?;
        Ok(Self { path: path.into(), handle: Some(handle), seen })
    }

    pub fn unopened(path: PathBuf, seen: Metadata) -> Self {
        Self { path, handle: None, seen }
    }

    pub fn into_entry(self, path: String) -> FileEntry {
        let on_disk =
            Some(OnDisk { path: self.path.clone(), stamp: Stamp::of(&self.seen), seen_at: SystemTime::now() });
        let (size, executable) = (self.seen.len(), system::is_executable(&self.seen));
        FileEntry { path, size, executable, on_disk, bytes: Arc::new(self) }
    }

    fn read_from(&self, file: &File, ranges: Vec<(u64, &mut [u8])>) -> Result<()> {
        let total = ranges.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        let mut pieces =
            ranges.into_iter().flat_map(|(offset, bytes)| (offset..).step_by(PIECE).zip(bytes.chunks_mut(PIECE)));
        let read_piece = |(offset, bytes): (u64, &mut [u8])| {
            file.read_exact_at(bytes, offset).map_err(|cause| file_error("read", &self.path, &cause))
        };
        let read = if total <= PIECE as u64 {
            pieces.try_for_each(read_piece)
        } else {
            let mut workers = vec![(); threads_for(total, PIECE as u64)];
            Task::new(&Unwatched, "reading", total).run(&mut workers, pieces, |(), piece| read_piece(piece).map(|()| 0))
        };
        let now = file.metadata().map_err(|cause| file_error("read", &self.path, &cause))?;
        if !Stamp::of(&now).is_same_content(&Stamp::of(&self.seen)) {
            return Err(Error::conflict(format!("{} changed while it was being read", self.path.display()))
                .hint("try again once it has been written"));
        }
        read
    }
}

impl Bytes for StableFile {
    fn size(&self) -> u64 {
        self.seen.len()
    }

    fn read(&self, ranges: Vec<(u64, &mut [u8])>) -> Result<()> {
        match &self.handle {
            Some(file) => self.read_from(file, ranges),
            None => {
                let file = File::open(&self.path).map_err(|cause| file_error("read", &self.path, &cause))?;
                self.read_from(&file, ranges)
            }
        }
    }
}
