//! Where a file's bytes come from.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::util::error::{Error, ErrorKind, Result};
use crate::util::parallel::{Task, threads_for};
use crate::util::system::FileExt;
use crate::util::watch::Unwatched;

/// What one thread reads at a time.
const PIECE: usize = 4 << 20;

/// Bytes that can be read at any offset.
pub trait Bytes: Send + Sync {
    /// How many there are.
    fn size(&self) -> u64;

    /// Fills each buffer from its offset on, in any order and perhaps in parallel.
    fn read(&self, ranges: Vec<(u64, &mut [u8])>) -> Result<()>;
}

impl Bytes for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, ranges: Vec<(u64, &mut [u8])>) -> Result<()> {
        for (offset, into) in ranges {
            check_range(self, offset, into.len() as u64, "the data")?;
            into.copy_from_slice(&self[offset as usize..][..into.len()]);
        }
        Ok(())
    }
}

/// A range of other bytes, in which it must lie.
pub(crate) struct Slice {
    pub bytes: Arc<dyn Bytes>,
    pub offset: u64,
    pub length: u64,
}

impl Bytes for Slice {
    fn size(&self) -> u64 {
        self.length
    }

    fn read(&self, mut ranges: Vec<(u64, &mut [u8])>) -> Result<()> {
        for (offset, bytes) in &mut ranges {
            if offset.checked_add(bytes.len() as u64).is_none_or(|end| end > self.length) {
                return Err(Error::damaged("it reaches past the end that the metadata gives it"));
            }
            *offset += self.offset;
        }
        self.bytes.read(ranges)
    }
}

/// A file on disk.
#[derive(Debug)]
pub struct DiskFile {
    file: File,
    path: PathBuf,
    size: u64,
}

impl DiskFile {
    /// Opens it for reading.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::storage("open", path, &cause);
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::invalid(format!("{} is not a regular file", path.display())));
        }
        let file = File::open(path).map_err(failed)?;
        Ok(Self { size: file.metadata().map_err(failed)?.len(), file, path: path.to_owned() })
    }

    fn read_piece(&self, (offset, into): (u64, &mut [u8])) -> Result<()> {
        self.file.read_exact_at(into, offset).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => Error::damaged(format!("{} shrank while it was read", self.path.display())),
            _ => Error::storage("read", &self.path, &cause),
        })
    }
}

impl Bytes for DiskFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, ranges: Vec<(u64, &mut [u8])>) -> Result<()> {
        ranges.iter().try_for_each(|(offset, into)| check_range(self, *offset, into.len() as u64, "the data"))?;
        let total = ranges.iter().map(|(_, into)| into.len() as u64).sum();
        let mut pieces =
            ranges.into_iter().flat_map(|(offset, into)| (offset..).step_by(PIECE).zip(into.chunks_mut(PIECE)));
        if total <= PIECE as u64 {
            return pieces.try_for_each(|piece| self.read_piece(piece));
        }
        let mut workers = vec![(); threads_for(total, PIECE as u64)];
        Task::new(&Unwatched, "reading", total)
            .run(&mut workers, pieces, |(), piece| self.read_piece(piece).map(|()| 0))
    }
}

/// Fails unless the range lies in the file. `what` is a noun for it.
pub(super) fn check_range(bytes: &dyn Bytes, offset: u64, length: u64, what: &str) -> Result<()> {
    let (end, size) = (u128::from(offset) + u128::from(length), bytes.size());
    if end > size.into() {
        return Err(Error::damaged(format!("it is truncated: {what} ends at byte {end}, but it has {size} bytes")));
    }
    Ok(())
}

pub(super) fn zeroed(length: u64) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    let no_memory = |_| Error::new(ErrorKind::OutOfMemory, format!("no memory for {length} bytes"));
    buffer.try_reserve_exact(length as usize).map_err(no_memory)?;
    buffer.resize(length as usize, 0);
    Ok(buffer)
}

pub(super) fn read_range(bytes: &dyn Bytes, offset: u64, length: u64, what: &str) -> Result<Vec<u8>> {
    check_range(bytes, offset, length, what)?;
    let mut buffer = zeroed(length)?;
    if length > 0 {
        bytes.read(vec![(offset, &mut buffer)])?;
    }
    Ok(buffer)
}

/// Enough of the file to tell its format.
pub(super) fn start_of(bytes: &dyn Bytes) -> Result<Vec<u8>> {
    read_range(bytes, 0, bytes.size().min(512), "its start")
}

/// The unsigned number that up to eight bytes spell, lowest first.
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
