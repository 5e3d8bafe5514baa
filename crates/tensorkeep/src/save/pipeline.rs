//! Gets chunks into durable packs. Workers hash, encode and write, while other threads wait for the disk.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, OnceLock};
use std::thread;

use crossbeam_channel::{Receiver, SendTimeoutError, Sender};

use super::reuse::Reuse;
use super::source::{Cutter, RawChunk, Source};
use super::uploads::Uploads;
use crate::codec::{Encoder, grow, has_nan};
use crate::context::Context;
use crate::error::{Error, Result, catch_panic};
use crate::headroom;
use crate::id::Digest;
use crate::manifest::{CHUNK_SIZE, PER_TENSOR};
use crate::pack::{PackRef, PackWriter, StoredChunk, WrittenPack};
use crate::parallel::{POLL, Task, start_some, threads_for, threads_with_disk};
use crate::process::lock;
use crate::storage::Upload;
use crate::tree::Tensor;
use crate::waiting::{self, Stop};
use crate::watch::Watcher;

/// Little data goes to few workers, and so into few packs.
const BYTES_PER_WORKER: u64 = 4 << 20;

/// One connection is slower than one core. Each upload holds its pack in memory.
const UPLOADS_IN_FLIGHT: usize = 8;

/// What a save has achieved so far.
pub(crate) struct Progress {
    /// The hashes of each tensor's chunks.
    pub chunks: Vec<Vec<Digest>>,
    pub has_nan: Vec<bool>,
    /// The pack that holds each chunk: `None` while a worker is dealing with it.
    pub homes: HashMap<Digest, Option<PackRef>>,
    /// The packs that this save wrote, with their chunks.
    pub written: Vec<(PackRef, Vec<Digest>)>,
}

impl Progress {
    pub fn new(tensors: &[Tensor]) -> Self {
        let unknown = |tensor: &Tensor| vec![Digest::default(); tensor.size().div_ceil(CHUNK_SIZE as u64) as usize];
        let (chunks, has_nan) = (tensors.iter().map(unknown).collect(), vec![false; tensors.len()]);
        Self { chunks, has_nan, homes: HashMap::new(), written: Vec::new() }
    }

    /// The tensors with a chunk that is in no pack.
    fn unstored(&self) -> Vec<usize> {
        let is_stored = |hash| matches!(self.homes.get(hash), Some(Some(_)));
        (0..self.chunks.len()).filter(|&tensor| !self.chunks[tensor].iter().all(is_stored)).collect()
    }
}

struct Worker {
    encoder: Encoder,
    raw: Vec<u8>,
    stored: Vec<u8>,
    pack: Option<PackWriter>,
}

pub(super) struct Pipeline<'a> {
    pub context: &'a Context,
    pub uploads: &'a Uploads<'a>,
    pub reuse: &'a Reuse<'a>,
    pub tensors: &'a [Tensor],
    pub progress: &'a Mutex<Progress>,
}

impl Pipeline<'_> {
    /// Stores every tensor that is not stored yet, and returns once the packs are durable.
    pub fn run(&self, source: &mut dyn Source) -> Result<()> {
        let wanted = lock(self.progress).unstored();
        let total = wanted.iter().map(|&tensor| self.tensors[tensor].size()).sum();
        let threads = threads_for(total, BYTES_PER_WORKER);
        let threads = if self.context.storage.is_remote() { threads } else { threads_with_disk(total, threads) };
        let threads = headroom::threads(threads);
        headroom::check(wanted.len() * PER_TENSOR)?;
        let (failed_sync, stop, watcher) = (OnceLock::new(), Stop::default(), &*self.context.watcher);
        let (syncers, queued) =
            if self.context.storage.is_remote() { (UPLOADS_IN_FLIGHT.max(threads), 0) } else { (threads, threads) };
        thread::scope(|scope| {
            // The bound keeps encoding from running far ahead of the disk, which would make Ctrl-C slow.
            let (to_sync, unsynced) = crossbeam_channel::bounded(queued);
            let (running, all_ended) = crossbeam_channel::bounded::<()>(0);
            let syncers = std::iter::repeat_n(running, syncers).map(|running| {
                let (unsynced, failed_sync, stop) = (unsynced.clone(), &failed_sync, &stop);
                move || {
                    sync_all(&unsynced, failed_sync, stop);
                    drop(running);
                }
            });
            start_some(scope, "tensorkeep-sync", syncers)?;
            let queue = SyncQueue { to_sync, failure: &failed_sync, watcher };
            let written = self.write(source, &wanted, Task::new(watcher, "saving", total), threads, &queue);
            drop(queue);
            written.and_then(|()| waiting::receive(watcher, &all_ended)).inspect_err(|error| {
                let _ = failed_sync.set(error.clone());
                stop.set();
            })
        })?;
        failed_sync.into_inner().map_or(Ok(()), Err)
    }

    fn write(
        &self,
        source: &mut dyn Source,
        wanted: &[usize],
        task: Task,
        threads: usize,
        queue: &SyncQueue,
    ) -> Result<()> {
        let worker = |_| Ok(Worker { encoder: Encoder::new()?, raw: Vec::new(), stored: Vec::new(), pack: None });
        let mut workers = (0..threads).map(worker).collect::<Result<Vec<_>>>()?;
        let mut cutter = Cutter::new(self.tensors, wanted);
        let (mut failure, is_steady) = (None, source.is_steady());
        let lent = source.lend(wanted, &mut |pieces| {
            let store = |worker: &mut Worker, chunk| self.store(worker, chunk, is_steady, queue);
            let stored = cutter.cut(pieces).and_then(|chunks| task.run(&mut workers, chunks.into_iter(), store));
            stored.inspect_err(|error| failure = Some(error.clone()))
        });
        // Even a source that swallows an error cannot get a partial checkpoint committed.
        failure.map_or(lent, Err)?;
        cutter.tally.finish()?;
        workers.iter_mut().try_for_each(|worker| self.close_pack(&mut worker.pack, queue))
    }

    fn store(&self, worker: &mut Worker, chunk: RawChunk, is_steady: bool, queue: &SyncQueue) -> Result<u64> {
        let Worker { encoder, raw: copy, stored, pack } = worker;
        let mut raw = &*chunk.bytes;
        // Hash and stored bytes must agree even if another thread changes the tensor meanwhile.
        if !is_steady {
            grow(copy, raw.len())?.copy_from_slice(raw);
            raw = &copy[..raw.len()];
        }
        let dtype = self.tensors[chunk.tensor].dtype();
        let (hash, has_nan) = (Digest::of(raw), has_nan(dtype, raw));
        let is_new = {
            let mut progress = lock(self.progress);
            progress.chunks[chunk.tensor][chunk.number] = hash;
            progress.has_nan[chunk.tensor] |= has_nan;
            match progress.homes.entry(hash) {
                Entry::Occupied(_) => false,
                Entry::Vacant(home) => home.insert(None).is_none(),
            }
        };
        if is_new {
            match self.reuse.find(hash, stored) {
                Some(pack) => _ = lock(self.progress).homes.insert(hash, Some(pack)),
                None => {
                    let (codec, stored) = encoder.encode(dtype, raw)?;
                    self.append(pack, StoredChunk::new(hash, raw.len(), codec, stored), stored, queue)?;
                }
            }
        }
        Ok(chunk.bytes.len() as u64)
    }

    fn append(&self, open: &mut Option<PackWriter>, row: StoredChunk, stored: &[u8], queue: &SyncQueue) -> Result<()> {
        let pack = match &mut *open {
            Some(pack) => pack,
            none => none.insert(self.uploads.begin_pack()?),
        };
        pack.add(row, stored)?;
        if pack.is_full() { self.close_pack(open, queue) } else { Ok(()) }
    }

    fn close_pack(&self, open: &mut Option<PackWriter>, queue: &SyncQueue) -> Result<()> {
        let Some(writer) = open.take() else { return Ok(()) };
        let WrittenPack { pack, upload, hashes } = writer.close()?;
        queue.push(upload)?;
        let mut progress = lock(self.progress);
        progress.homes.extend(hashes.iter().map(|&hash| (hash, Some(pack))));
        progress.written.push((pack, hashes));
        Ok(())
    }
}

struct SyncQueue<'a> {
    to_sync: Sender<Box<dyn Upload>>,
    failure: &'a OnceLock<Error>,
    watcher: &'a dyn Watcher,
}

impl SyncQueue<'_> {
    fn push(&self, mut upload: Box<dyn Upload>) -> Result<()> {
        while let Err(refused) = self.to_sync.send_timeout(upload, POLL) {
            let SendTimeoutError::Timeout(unsent) = refused else { return Err(Error::internal(refused)) };
            waiting::check(self.watcher)?;
            upload = unsent;
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// After a failure the rest are dropped unsynced, so that no worker waits for ever.
fn sync_all(unsynced: &Receiver<Box<dyn Upload>>, failure: &OnceLock<Error>, stop: &Stop) {
    stop.obey();
    for upload in unsynced.iter().filter(|_| failure.get().is_none()) {
        if let Err(error) = catch_panic(|| upload.finish()) {
            let _ = failure.set(error);
            stop.set();
        }
    }
}
