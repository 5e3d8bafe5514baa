//! Fills targets from a file's blobs, and checks their CRCs on the way.

use std::collections::BTreeMap;

use crc32fast::Hasher;

use super::blobs::{BlobReader, check_crc};
use super::bytes::zeroed;
use super::contents::Contents;
use super::gather::Gather;
use crate::tree::Target;
use crate::util::error::{Error, Result};
use crate::util::parallel::{Task, threads_for};
use crate::util::watch::Watcher;

/// The most that one thread sums at a time.
const PIECE: usize = 4 << 20;

/// How much is asked of the file at once.
const BATCH: usize = 32 << 20;

/// Bytes of a blob, from `offset` on.
struct Piece<'a> {
    blob: usize,
    offset: u64,
    bytes: &'a mut [u8],
}

/// The CRC of a piece.
struct Sum {
    offset: u64,
    length: u64,
    crc: Hasher,
}

struct Reading<'a> {
    contents: &'a Contents,
    blobs: &'a BlobReader,
    task: Task<'a>,
    /// The blobs to check, each with the sums of what has been read of it.
    unchecked: BTreeMap<usize, Vec<Sum>>,
}

pub(super) fn read(contents: &Contents, blobs: &BlobReader, targets: Vec<Target>, watcher: &dyn Watcher) -> Result<()> {
    for Target { tensor, offset, bytes } in &targets {
        let found = contents.state.tensors.get(*tensor);
        let size = found.ok_or_else(|| Error::invalid(format!("it has no tensor {tensor}")))?.size();
        let length = bytes.len() as u64;
        if offset.checked_add(length).is_none_or(|end| end > size) {
            return Err(Error::invalid(format!(
                "tensor {tensor} has {size} bytes, not {length} from byte {offset} on"
            )));
        }
    }
    let task = Task::new(watcher, "loading", targets.iter().map(|target| target.bytes.len() as u64).sum());
    let mut reading =
        Reading::new(contents, blobs, task, targets.iter().map(|target| contents.views[target.tensor].blob));
    let (verbatim, others): (Vec<_>, _) =
        targets.into_iter().partition(|target| contents.views[target.tensor].is_verbatim());

    let mut pieces = Vec::new();
    for Target { tensor, offset, bytes } in verbatim {
        let view = &contents.views[tensor];
        let parts = (view.offset + offset..).step_by(PIECE).zip(bytes.chunks_mut(PIECE));
        pieces.extend(parts.map(|(offset, bytes)| Piece { blob: view.blob, offset, bytes }));
    }
    pieces.sort_by_key(|piece| (piece.blob, piece.offset));
    for batch in batches(pieces, |piece| piece.bytes.len()) {
        let size = reading.fetch(batch)?;
        reading.task.advance(size)?;
    }
    reading.check(false)?;
    others.into_iter().try_for_each(|target| Gather::new(contents, blobs, &reading.task, target.tensor).fill(target))
}

pub(super) fn check(contents: &Contents, blobs: &BlobReader, watcher: &dyn Watcher) -> Result<()> {
    let task = Task::new(watcher, "checking", contents.blobs.iter().map(|blob| blob.size).sum());
    Reading::new(contents, blobs, task, 0..contents.blobs.len()).check(true)
}

impl<'a> Reading<'a> {
    fn new(contents: &'a Contents, blobs: &'a BlobReader, task: Task<'a>, used: impl Iterator<Item = usize>) -> Self {
        let unchecked = used.filter(|&blob| contents.blobs[blob].crc.is_some() && !blobs.is_checked(blob));
        Self { contents, blobs, task, unchecked: unchecked.map(|blob| (blob, Vec::new())).collect() }
    }

    /// Reads the pieces and sums those of unchecked blobs. Returns their size.
    fn fetch(&mut self, mut pieces: Vec<Piece>) -> Result<u64> {
        let size = pieces.iter().map(|piece| piece.bytes.len() as u64).sum();
        let ranges = pieces.iter_mut().map(|piece| (&self.contents.blobs[piece.blob], piece.offset, &mut *piece.bytes));
        self.blobs.read(ranges.collect())?;

        pieces.retain(|piece| self.unchecked.contains_key(&piece.blob));
        let mut crcs = vec![Hasher::new(); pieces.len()];
        let jobs = crcs.iter_mut().zip(&pieces);
        if size <= PIECE as u64 || pieces.is_empty() {
            jobs.for_each(|(crc, piece)| crc.update(piece.bytes));
        } else {
            self.task.run(&mut vec![(); threads_for(size, PIECE as u64)], jobs, |(), (crc, piece)| {
                crc.update(piece.bytes);
                Ok(0)
            })?;
        }
        for (Piece { blob, offset, bytes }, crc) in pieces.into_iter().zip(crcs) {
            self.unchecked.entry(blob).or_default().push(Sum { offset, length: bytes.len() as u64, crc });
        }
        Ok(size)
    }

    /// Reads whatever no target covered, and compares each blob's whole sum.
    fn check(&mut self, is_progress: bool) -> Result<()> {
        let gaps = self.gaps();
        let mut scratch = zeroed(gaps.iter().map(|&(_, _, length)| length as u64).sum::<u64>().min(BATCH as u64))?;
        for batch in batches(gaps, |&(_, _, length)| length) {
            let (mut free, mut pieces) = (&mut scratch[..], Vec::new());
            for (blob, offset, length) in batch {
                let bytes;
                (bytes, free) = free.split_at_mut(length);
                pieces.push(Piece { blob, offset, bytes });
            }
            let size = self.fetch(pieces)?;
            self.task.advance(if is_progress { size } else { 0 })?;
        }
        for (blob, mut sums) in std::mem::take(&mut self.unchecked) {
            sums.sort_by_key(|sum| sum.offset);
            let mut whole = Hasher::new();
            sums.iter().for_each(|sum| whole.combine(&sum.crc));
            check_crc(&self.contents.blobs[blob], whole.finalize())?;
            self.blobs.note_checked(blob);
        }
        Ok(())
    }

    /// The blob, offset and length of each piece that has no sum yet. Sums that overlap an earlier one are dropped.
    fn gaps(&mut self) -> Vec<(usize, u64, usize)> {
        let mut gaps = Vec::new();
        for (&blob, sums) in &mut self.unchecked {
            let mut add = |from: u64, to: u64| {
                gaps.extend((from..to).step_by(PIECE).map(|offset| (blob, offset, PIECE.min((to - offset) as usize))));
            };
            let mut done = 0;
            sums.retain(|sum| {
                let is_new = sum.offset >= done;
                if is_new {
                    add(done, sum.offset);
                    done = sum.offset + sum.length;
                }
                is_new
            });
            add(done, self.contents.blobs[blob].size);
        }
        gaps
    }
}

fn batches<T>(items: Vec<T>, size_of: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let (mut batches, mut filled) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        filled += size_of(&item);
        match batches.last_mut() {
            Some(batch) if filled <= BATCH => batch.push(item),
            _ => {
                filled = size_of(&item);
                batches.push(vec![item]);
            }
        }
    }
    batches
}
