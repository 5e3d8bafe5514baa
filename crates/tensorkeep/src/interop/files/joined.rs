//! Joins downloaded files into a folder.
//!
//! The cache may delete a file at any time, so each must stay open. A folder can have more files than a process may
//! have open. Then the smallest are copied into one nameless file, which disappears when it is closed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Arc;

use super::{FileEntry, Files, StableFile};
use crate::formats::Slice;
use crate::storage::cache::Cache;
use crate::util::error::Result;
use crate::util::parallel::Task;
use crate::util::system;
use crate::util::watch::Watcher;

/// The files that are no longer open, one after the other.
struct Copies {
    cache: Cache,
    file: File,
    /// Each has its offset in the file, and no bytes yet.
    entries: Vec<(u64, FileEntry)>,
}

impl Files {
    /// Downloaded files, each with its relative path, as a directory that is known by its URL.
    pub(crate) fn joined(
        url: &str,
        name: &str,
        files: impl Iterator<Item = Result<(String, Self)>>,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let most_open = system::open_file_limit() / 4;
        let (mut open_by_size, mut copies) = (BTreeMap::new(), None);
        for (number, downloaded) in files.enumerate() {
            let (path, file) = downloaded?;
            if let Some(entry) = file.entries.into_iter().next() {
                open_by_size.insert((entry.size, number), FileEntry { path, ..entry });
            }
            if open_by_size.len() as u64 > most_open
                && let Some((_, smallest)) = open_by_size.pop_first()
            {
                let copies = match &mut copies {
                    Some(copies) => copies,
                    None => copies.insert(Copies::new()?),
                };
                copies.add(smallest, watcher)?;
            }
        }
        let mut entries = copies.map_or(Ok(Vec::new()), |copies| copies.into_entries(url))?;
        entries.extend(open_by_size.into_values());
        entries.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(Self { entries, location: url.into(), name: name.into(), is_directory: true })
    }
}

impl Copies {
    fn new() -> Result<Self> {
        let cache = Cache::from_environment()?;
        Ok(Self { file: cache.nameless_file()?, cache, entries: Vec::new() })
    }

    fn add(&mut self, entry: FileEntry, watcher: &dyn Watcher) -> Result<()> {
        let failed = |cause| self.cache.failure(&cause);
        let offset = self.file.stream_position().map_err(failed)?;
        entry.stream(&Task::silent(watcher), |bytes| (&self.file).write_all(bytes).map_err(failed))?;
        self.entries.push((offset, FileEntry { bytes: Arc::new(Vec::new()), on_disk: None, ..entry }));
        Ok(())
    }

    fn into_entries(self, url: &str) -> Result<Vec<FileEntry>> {
        let whole = Arc::new(StableFile::from_handle(Path::new(url), self.file)?);
        let with_bytes = |(offset, entry): (u64, FileEntry)| FileEntry {
            bytes: Arc::new(Slice { bytes: whole.clone(), offset, length: entry.size }),
            ..entry
        };
        Ok(self.entries.into_iter().map(with_bytes).collect())
    }
}
