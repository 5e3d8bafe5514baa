//! Reads or opens files early, since their owner may rename, delete or overwrite them at any moment.

use std::fs::File;
use std::sync::Arc;

use super::{FileEntry, Files, StableFile, hash_cache};
use crate::util::error::{Error, Result, file_error};

/// Files are read into memory at once, smallest first, up to this many bytes in all.
const MEMORY: u64 = 16 << 20;

/// At most this many files are kept open.
const HANDLES: usize = 128;

impl Files {
    /// Reads small files and opens large ones. Returns the device and inode of the latter, which could be overwritten.
    ///
    /// With `only_to_hash`, a file whose digest is known is not read.
    pub(crate) fn hold(&mut self, only_to_hash: bool) -> Result<Vec<(u64, u64)>> {
        let mut entries: Vec<_> = self.entries.iter_mut().collect();
        entries.sort_by_key(|entry| entry.size);
        let (mut room, mut unread) = (MEMORY, Vec::new());
        for entry in entries.into_iter().filter(|entry| !only_to_hash || hash_cache::recall(entry).is_none()) {
            if let Some(left) = room.checked_sub(entry.size) {
                let mut bytes = vec![0; entry.size as usize];
                entry.bytes.read(vec![(0, &mut bytes)])?;
                (entry.bytes, room) = (Arc::new(bytes), left);
            } else {
                unread.extend(entry.on_disk.as_ref().map(|file| file.stamp.file));
                if unread.len() <= HANDLES {
                    open(entry)?;
                }
            }
        }
        Ok(unread)
    }

    /// Records them as being somewhere else, such as at the URL that they came from.
    pub(crate) fn set_location(&mut self, location: String) {
        self.location = location;
    }

    /// Fails if one of them is cut short, as when another process has begun to write it again.
    pub(crate) fn check_whole(&self) -> Result<()> {
        if self.size() == 0 {
            return Err(Error::damaged(format!("{} is empty", self.location)));
        }
        self.single().and_then(|entry| self.parse(entry).err()).filter(Error::is_damage).map_or(Ok(()), Err)
    }
}

fn open(entry: &mut FileEntry) -> Result<()> {
    let Some(file) = &entry.on_disk else { return Ok(()) };
    let handle = File::open(&file.path).map_err(|cause| file_error("read", &file.path, &cause))?;
    *entry = StableFile::from_handle(&file.path, handle)?.into_entry(entry.path.clone());
    Ok(())
}
