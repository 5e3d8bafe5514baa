//! Loading onto a device. Workers read and decode chunks into a few buffers, while the caller uploads the full ones.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, Sender};

use super::load::{CheckpointReader, Outlet};
use crate::chunks::slices::chunk_slices;
use crate::schema::manifest::Contents;
use crate::tree::Portion;
use crate::util::error::{Error, Result, catch_panic};
use crate::util::parallel::{Task, new_thread, no_thread};
use crate::util::waiting::{self, CancelToken};
use crate::util::watch::Watcher;

/// Each upload has a fixed cost, so a portion whose pieces are smaller than this on average is left to the caller.
const SMALLEST_PIECES: u64 = 64 << 10;

/// Decoded bytes that wait for their upload.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Decoded {
    /// The position of the portion that they belong to.
    pub portion: usize,
    /// Where in that portion they begin.
    pub target: u64,
    /// Where in the memory they are.
    pub source: usize,
    /// How many there are.
    pub length: usize,
}

/// Room for one chunk, with its offset in the memory.
type Buffer<'a> = (usize, &'a mut [u8]);

/// What each chunk holds, by tensor and number. The sources are offsets in the chunk.
type Pieces = HashMap<(usize, usize), Vec<Decoded>>;

struct Buffers<'a> {
    pieces: Pieces,
    empty: Receiver<Buffer<'a>>,
    full: Sender<(Buffer<'a>, Vec<Decoded>)>,
}

impl Outlet for Buffers<'_> {
    fn fill(&self, chunk: (usize, usize), decode: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        let (offset, bytes) = self.empty.recv().map_err(|_| Error::interrupted())?;
        let outcome = catch_panic(|| decode(bytes));
        let pieces = self.pieces.get(&chunk).into_iter().flatten().filter(|_| outcome.is_ok());
        let pieces = pieces.map(|piece| Decoded { source: offset + piece.source, ..*piece }).collect();
        self.full.send(((offset, bytes), pieces)).map_err(|_| Error::interrupted())?;
        outcome
    }
}

/// Watches the reading thread, which may not call the caller's watcher.
struct Relay {
    stop: CancelToken,
    warnings: Sender<String>,
}

impl Watcher for Relay {
    fn warning(&self, message: &str) {
        let _ = self.warnings.send(message.into());
    }

    fn interrupted(&self) -> bool {
        self.stop.is_set()
    }
}

impl CheckpointReader {
    /// See [`Reader::read_through`](crate::Reader::read_through).
    pub fn read_through(
        &self,
        portions: Vec<Portion>,
        memory: &mut [u8],
        upload: &mut dyn FnMut(&[Decoded]) -> Result<()>,
    ) -> Result<Vec<usize>> {
        let chunk_size = self.contents().chunk_size;
        let count = memory.len() / chunk_size;
        if count == 0 {
            return Ok(Vec::from_iter(0..portions.len()));
        }
        let (pieces, taken, left) = plan(self.contents(), portions)?;
        let total = pieces.values().flatten().map(|piece| piece.length as u64).sum();
        let task = Task::new(self.watcher(), "loading", total);
        let ((to_fill, empty), (full, to_upload)) = (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        (0..).step_by(chunk_size).zip(memory.chunks_exact_mut(chunk_size)).for_each(|buffer| _ = to_fill.send(buffer));
        let (buffers, stop) = (Buffers { pieces, empty, full }, CancelToken::default());
        let (warnings, warned) = crossbeam_channel::unbounded();
        let reader = self.watched(Arc::new(Relay { stop: stop.clone(), warnings }));
        let outcome = thread::scope(|scope| {
            let read = move || catch_panic(move || reader.read_to_outlet(taken, &buffers));
            let reading = new_thread("tensorkeep-read")?.spawn_scoped(scope, read).map_err(no_thread)?;
            // This owns the ends of the channels, so that no worker waits for a buffer once it has failed.
            let uploaded = catch_panic(move || {
                while let Some(first) = waiting::receive(self.watcher(), &to_upload)? {
                    // The other buffers keep the workers busy meanwhile.
                    let batch = Vec::from_iter(std::iter::once(first).chain(to_upload.try_iter().take(count / 3)));
                    let pieces = Vec::from_iter(batch.iter().flat_map(|(_, pieces)| pieces).copied());
                    upload(&pieces)?;
                    batch.into_iter().for_each(|(buffer, _)| _ = to_fill.send(buffer));
                    task.advance(pieces.iter().map(|piece| piece.length as u64).sum())?;
                }
                Ok(())
            });
            stop.set();
            uploaded.and(reading.join().unwrap_or_else(|_| Err(Error::internal("a thread vanished"))))
        });
        warned.try_iter().for_each(|warning| self.watcher().warning(&warning));
        outcome.map(|()| left)
    }
}

/// Also returns the portions that the pieces make up, and the positions of the others.
fn plan(contents: &Contents, portions: Vec<Portion>) -> Result<(Pieces, Vec<Portion>, Vec<usize>)> {
    let (mut pieces, mut taken, mut left) = (Pieces::new(), Vec::new(), Vec::new());
    for (position, portion) in portions.into_iter().enumerate() {
        let size = portion.size(&contents.state.tensors)?;
        let (mut own, mut target) = (Vec::<(usize, Decoded)>::new(), 0);
        for slice in chunk_slices(contents, &portion) {
            match own.last_mut() {
                Some((number, last)) if (*number, last.source + last.length) == (slice.number, slice.skip) => {
                    last.length += slice.length;
                }
                _ => own.push((
                    slice.number,
                    Decoded { portion: position, target, source: slice.skip, length: slice.length },
                )),
            }
            target += slice.length as u64;
        }
        // A small tensor still has a piece for each rank that saved it.
        if own.len() as u64 > 64 + size / SMALLEST_PIECES {
            left.push(position);
            continue;
        }
        own.into_iter().for_each(|(number, piece)| pieces.entry((portion.tensor, number)).or_default().push(piece));
        taken.push(portion);
    }
    Ok((pieces, taken, left))
}
