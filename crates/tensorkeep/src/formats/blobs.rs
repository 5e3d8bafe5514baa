//! Reads ranges of blobs, wherever and however they are stored.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use flate2::{Decompress, FlushDecompress};

use super::bytes::{Bytes, read_range, zeroed};
use super::contents::{Blob, Location};
use super::limits;
use crate::util::error::{Error, Result};
use crate::util::process::lock;

/// A stream is fetched in ever larger pieces, since often only its header is wanted.
const FIRST_INPUT: u64 = 4 << 10;
const LARGEST_INPUT: u64 = 4 << 20;

pub(super) struct BlobReader {
    bytes: Arc<dyn Bytes>,
    checked: Vec<AtomicBool>,
    /// Where the last read of a deflated blob stopped, so that reading one in pieces does not start over each time.
    inflater: Mutex<Option<Inflater>>,
}

impl BlobReader {
    pub fn new(bytes: Arc<dyn Bytes>, blobs: usize) -> Self {
        Self { bytes, checked: (0..blobs).map(|_| AtomicBool::new(false)).collect(), inflater: Mutex::new(None) }
    }

    pub fn is_checked(&self, blob: usize) -> bool {
        self.checked[blob].load(Relaxed)
    }

    pub fn note_checked(&self, blob: usize) {
        self.checked[blob].store(true, Relaxed);
    }

    /// Each range must lie inside its blob.
    pub fn read(&self, ranges: Vec<(&Blob, u64, &mut [u8])>) -> Result<()> {
        let mut inflater = lock(&self.inflater).take();
        read_blobs(&*self.bytes, ranges, &mut inflater)?;
        *lock(&self.inflater) = inflater;
        Ok(())
    }
}

fn read_blobs(bytes: &dyn Bytes, ranges: Vec<(&Blob, u64, &mut [u8])>, last: &mut Option<Inflater>) -> Result<()> {
    let mut stored = Vec::new();
    for (blob, from, into) in ranges.into_iter().filter(|(_, _, into)| !into.is_empty()) {
        match blob.location {
            Location::Stored { offset } => stored.push((offset + from, into)),
            Location::Memory(ref data) => data.read(vec![(from, into)])?,
            Location::Deflated { offset, length } => {
                last.take_if(|inflater| inflater.offset != offset || inflater.stream.total_out() > from);
                let inflater = last.get_or_insert_with(|| Inflater::new(offset, length));
                inflater.read(bytes, from, into).map_err(|error| error.context(format!("{:?}", blob.name)))?;
            }
        }
    }
    if stored.is_empty() { Ok(()) } else { bytes.read(stored) }
}

/// Up to `length` bytes from the start of a blob, unchecked.
pub(super) fn read_start(bytes: &dyn Bytes, blob: &Blob, length: u64) -> Result<Vec<u8>> {
    let mut start = zeroed(length.min(blob.size))?;
    read_blobs(bytes, vec![(blob, 0, &mut start)], &mut None)?;
    Ok(start)
}

pub(super) fn read_whole(bytes: &dyn Bytes, blob: &Blob) -> Result<Vec<u8>> {
    if let Location::Deflated { length, .. } = blob.location {
        limits::inflation(length).check(blob.size)?;
    }
    let whole = read_start(bytes, blob, blob.size)?;
    check_crc(blob, crc32fast::hash(&whole))?;
    Ok(whole)
}

pub(super) fn check_crc(blob: &Blob, found: u32) -> Result<()> {
    match blob.crc {
        Some(wanted) if wanted != found => Err(Error::damaged(format!("{:?} fails its CRC check", blob.name))),
        _ => Ok(()),
    }
}

struct Inflater {
    offset: u64,
    length: u64,
    stream: Decompress,
    input: Vec<u8>,
    used: usize,
}

impl Inflater {
    fn new(offset: u64, length: u64) -> Self {
        Self { offset, length, stream: Decompress::new(false), input: Vec::new(), used: 0 }
    }

    fn read(&mut self, bytes: &dyn Bytes, from: u64, into: &mut [u8]) -> Result<()> {
        let mut skipped = Vec::new();
        while self.stream.total_out() < from {
            skipped.resize((from - self.stream.total_out()).min(1 << 20) as usize, 0);
            self.fill(bytes, &mut skipped)?;
        }
        self.fill(bytes, into)
    }

    fn fill(&mut self, bytes: &dyn Bytes, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let (taken, given) = (self.stream.total_in(), self.stream.total_out());
            if self.used == self.input.len() {
                let length = taken.clamp(FIRST_INPUT, LARGEST_INPUT).min(self.length - taken);
                (self.input, self.used) = (read_range(bytes, self.offset + taken, length, "compressed data")?, 0);
            }
            let status = self.stream.decompress(&self.input[self.used..], into, FlushDecompress::None);
            status.map_err(|cause| Error::damaged(format!("its compressed data is corrupt ({cause})")))?;
            let (taken, given) = (self.stream.total_in() - taken, self.stream.total_out() - given);
            if taken == 0 && given == 0 {
                return Err(Error::damaged("its compressed data holds fewer bytes than it claims"));
            }
            self.used += taken as usize;
            into = &mut into[given as usize..];
        }
        Ok(())
    }
}
