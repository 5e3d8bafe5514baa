//! Writes chunks into durable packs. Workers hash, encode and write, while other threads wait for the disk.

use std::collections::hash_map::Entry;
use std::sync::{Mutex, OnceLock};
use std::thread;

use crossbeam_channel::{Receiver, SendTimeoutError, Sender};

use super::DeviceHashes;
use super::source::{Chunker, RawChunk, TensorSource};
use super::writer::ChunkTable;
use crate::chunks::reuse::Reuse;
use crate::chunks::{Context, PackSink, Uploads, WrittenPack};
use crate::codec::{Encoder, grow};
use crate::schema::manifest::PER_TENSOR;
use crate::schema::pack::StoredChunk;
use crate::storage::Upload;
use crate::tree::Tensor;
use crate::util::error::{Error, Result, catch_panic};
use crate::util::headroom;
use crate::util::parallel::{POLL, Task, start_some, threads_for, threads_with_disk};
use crate::util::process::lock;
use crate::util::waiting::{self, CancelToken};
use crate::util::watch::Watcher;

/// A small save uses few workers, and so makes few packs.
const BYTES_PER_WORKER: u64 = 4 << 20;

/// One connection is slower than one core. Each upload holds its pack in memory.
const UPLOADS_IN_FLIGHT: usize = 8;

struct Worker<'a> {
    encoder: Encoder,
    raw: Vec<u8>,
    stored: Vec<u8>,
    sink: PackSink<'a>,
}

pub(super) struct Pipeline<'a> {
    pub context: &'a Context,
    pub uploads: &'a Uploads,
    pub reuse: &'a Reuse<'a>,
    pub tensors: &'a [Tensor],
    pub table: Mutex<&'a mut ChunkTable>,
}

impl Pipeline<'_> {
    /// Stores the `wanted` tensors, and returns the new packs once they are durable.
    pub fn run(self, source: &mut dyn TensorSource, wanted: &[usize]) -> Result<Vec<WrittenPack>> {
        let total = wanted.iter().map(|&tensor| self.tensors[tensor].size()).sum();
        let threads = threads_for(total, BYTES_PER_WORKER);
        let threads = if self.context.storage.is_remote() { threads } else { threads_with_disk(total, threads) };
        let threads = headroom::threads(threads);
        headroom::check(wanted.len() * PER_TENSOR)?;
        let (failed_sync, stop, watcher) = (OnceLock::new(), CancelToken::default(), &*self.context.watcher);
        let (syncers, queued) =
            if self.context.storage.is_remote() { (UPLOADS_IN_FLIGHT.max(threads), 0) } else { (threads, threads) };
        let packs = thread::scope(|scope| {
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
            let written = self.write(source, wanted, Task::new(watcher, "saving", total), threads, &queue);
            drop(queue);
            written.and_then(|packs| waiting::receive(watcher, &all_ended).map(|_| packs)).inspect_err(|error| {
                let _ = failed_sync.set(error.clone());
                stop.set();
            })
        })?;
        failed_sync.into_inner().map_or(Ok(packs), Err)
    }

    fn write(
        &self,
        source: &mut dyn TensorSource,
        wanted: &[usize],
        task: Task,
        threads: usize,
        queue: &SyncQueue,
    ) -> Result<Vec<WrittenPack>> {
        let finish = |upload| queue.push(upload);
        let worker = |_| {
            let sink = PackSink::finishing_with(self.uploads, &finish);
            Ok(Worker { encoder: Encoder::new()?, raw: Vec::new(), stored: Vec::new(), sink })
        };
        let mut workers = (0..threads).map(worker).collect::<Result<Vec<_>>>()?;
        let mut chunker = Chunker::new(self.tensors, wanted);
        let (mut failure, is_steady, hashes) = (None, source.is_steady(), source.device_hashes());
        let lent = source.lend(wanted, &mut |pieces| {
            let store = |worker: &mut Worker, chunk| self.store(worker, chunk, is_steady, &hashes);
            let stored = chunker.cut(pieces).and_then(|chunks| task.run(&mut workers, chunks.into_iter(), store));
            stored.inspect_err(|error| failure = Some(error.clone()))
        });
        // Even a source that swallows an error cannot get a partial checkpoint committed.
        failure.map_or(lent, Err)?;
        chunker.counter.finish()?;
        let mut packs = Vec::new();
        for worker in workers {
            packs.extend(worker.sink.close()?);
        }
        Ok(packs)
    }

    fn store(&self, worker: &mut Worker, chunk: RawChunk, is_steady: bool, hashes: &DeviceHashes) -> Result<u64> {
        let Worker { encoder, raw: copy, stored, sink } = worker;
        let mut raw = &*chunk.bytes;
        // Hash and stored bytes must agree even if another thread changes the tensor meanwhile.
        if !is_steady {
            grow(copy, raw.len())?.copy_from_slice(raw);
            raw = &copy[..raw.len()];
        }
        let dtype = self.tensors[chunk.tensor].dtype();
        let (hash, has_nan) = hashes.describe(&chunk, dtype, raw)?;
        let is_new = {
            let mut table = lock(&self.table);
            table.hashes[chunk.tensor][chunk.number] = hash;
            table.has_nan[chunk.tensor] |= has_nan;
            match table.locations.entry(hash) {
                Entry::Occupied(_) => false,
                Entry::Vacant(location) => location.insert(None).is_none(),
            }
        };
        if is_new {
            match self.reuse.find(hash, stored) {
                Some(pack) => _ = lock(&self.table).locations.insert(hash, Some(pack)),
                None => {
                    hashes.check_before_writing(&chunk, raw)?;
                    let (codec, stored) = encoder.encode(dtype, raw)?;
                    sink.add(StoredChunk::new(hash, raw.len(), codec, stored), stored)?;
                }
            }
        }
        Ok(chunk.bytes.len() as u64)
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
fn sync_all(unsynced: &Receiver<Box<dyn Upload>>, failure: &OnceLock<Error>, stop: &CancelToken) {
    stop.set_for_this_thread();
    for upload in unsynced.iter().filter(|_| failure.get().is_none()) {
        if let Err(error) = catch_panic(|| upload.finish()) {
            let _ = failure.set(error);
            stop.set();
        }
    }
}
