//! Writes a checkpoint's chunks into durable packs at the destination, and remembers which pack has which.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::source_reader::{ChunkLocation, ReadBuffers, SourceReader};
use crate::catalog::Catalog;
use crate::chunks::delivery::deliver;
use crate::chunks::reuse::Reuse;
use crate::chunks::{Context, PackSink, Uploads, WrittenPack};
use crate::schema::manifest::{CHUNK_SIZE, ManifestRef};
use crate::schema::pack::{PackRef, TARGET_SIZE};
use crate::util::error::Result;
use crate::util::id::{Digest, Id};
use crate::util::parallel::{Task, threads_for};
use crate::util::process::lock;
use crate::util::watch::Unwatched;

/// Packs are delivered in batches that double in size up to this many. That bounds the work that a kill loses.
const MAX_DELIVERY: usize = 32;

pub(crate) struct ChunkUploader<'a> {
    to: &'a Context,
    source_reader: &'a SourceReader,
    state: Mutex<UploadState>,
}

#[derive(Default)]
struct UploadState {
    /// The catalog's generation when the locations were last checked against it.
    generation: Option<u64>,
    locations: HashMap<Digest, PackRef>,
    /// Our packs that no entry names yet.
    undelivered: Vec<PackRef>,
    delivered: usize,
    sent: u64,
    /// They are kept open, so that clean-up tries to spare their files.
    uploads: Vec<Uploads>,
}

impl<'a> ChunkUploader<'a> {
    pub fn new(to: &'a Context, source_reader: &'a SourceReader) -> Self {
        Self { to, source_reader, state: Mutex::default() }
    }

    pub fn sent(&self) -> u64 {
        lock(&self.state).sent
    }

    /// Sends the chunks of which the destination has no valid copy. Returns the packs that hold all the chunks, or
    /// `None` if clean-up has deleted one.
    pub fn send_chunks(&self) -> Result<Option<Vec<PackRef>>> {
        self.to.read(|catalog| {
            let mut state = lock(&self.state);
            let trusted = state.generation.replace(catalog.generation) == Some(catalog.generation);
            let is_usable = |pack: &PackRef| trusted && !catalog.retired.contains(&pack.name);
            state.locations.retain(|_, pack| is_usable(pack));
            state.undelivered.retain(is_usable);
            Ok(())
        })?;
        self.to.index_reusable(usize::MAX)?;
        self.reuse_existing()?;
        let missing = self.missing();
        if !missing.is_empty() {
            self.send(&self.source_reader.locate(missing)?)?;
        }
        let locations = &lock(&self.state).locations;
        let packs: BTreeMap<Id, PackRef> = locations.values().map(|pack| (pack.name, *pack)).collect();
        Ok((locations.len() == self.source_reader.chunks.len()).then(|| packs.into_values().collect()))
    }

    fn missing(&self) -> HashSet<Digest> {
        let locations = &lock(&self.state).locations;
        self.source_reader.chunks.iter().copied().filter(|hash| !locations.contains_key(hash)).collect()
    }

    fn reuse_existing(&self) -> Result<()> {
        let (reuse, mut hinted) = (Reuse::new(self.to), self.missing());
        let index = self.to.index();
        hinted.retain(|&hash| index.packs_with(hash).next().is_some());
        drop(index);
        // Their sizes are not known yet, so progress counts each as a whole chunk.
        let (each, total) = (CHUNK_SIZE as u64, (hinted.len() * CHUNK_SIZE) as u64);
        let mut buffers = vec![Vec::new(); threads_for(total, 4 * each)];
        Task::new(&*self.to.watcher, "checking", total).run(&mut buffers, hinted.into_iter(), |buffer, hash| {
            let location = reuse.find(hash, buffer);
            lock(&self.state).locations.extend(location.map(|pack| (hash, pack)));
            Ok(each)
        })?;
        if let Some(damage) = reuse.into_damage() {
            let location = self.to.storage.location();
            let warning = format!("in {location}, {damage}; it is sent again\nhint: run `tensorkeep verify` there");
            self.to.watcher.warning(&warning);
        }
        Ok(())
    }

    fn send(&self, chunks: &[ChunkLocation]) -> Result<()> {
        let length =
            |copy: &ChunkLocation| u64::from(copy.chunk.length) + copy.chunk.base.map_or(0, |base| base.saves.into());
        let (total, mut filled) = (chunks.iter().map(length).sum(), 0);
        let packs = chunks.split_inclusive(|copy| {
            filled = if filled >= TARGET_SIZE { 0 } else { filled } + length(copy);
            filled >= TARGET_SIZE
        });
        let packs: Vec<_> = packs.collect();
        let mut workers: Vec<_> = (0..threads_for(total, TARGET_SIZE)).map(|_| ReadBuffers::default()).collect();
        let task = Task::new(&*self.to.watcher, "copying", total);
        let sent = task.run(&mut workers, packs.iter(), |scratch, chunks| {
            self.send_pack(chunks, scratch)?;
            let is_due = {
                let state = lock(&self.state);
                state.undelivered.len() > state.delivered.min(MAX_DELIVERY - 1)
            };
            if is_due && packs.len() > 1 {
                self.deliver()?;
            }
            Ok(chunks.iter().map(length).sum())
        });
        // Deliver what was sent, so that a retry can reuse it. If that fails too, the first error is the one to report.
        sent.inspect_err(|_| _ = self.deliver())
    }

    fn send_pack(&self, chunks: &[ChunkLocation], scratch: &mut ReadBuffers) -> Result<()> {
        let mut uploads = Uploads::new(self.to);
        let mut sink = PackSink::new(&uploads);
        self.source_reader.read(chunks, scratch, |chunk, stored| sink.add(chunk, stored))?;
        let written = sink.close()?;
        if uploads.publish()?.is_empty() {
            self.to.add_to_index(&written);
            let mut state = lock(&self.state);
            for WrittenPack { pack, hashes } in written {
                state.locations.extend(hashes.into_iter().map(|hash| (hash, pack)));
                state.undelivered.push(pack);
                state.sent += pack.size;
            }
            state.uploads.push(uploads);
        }
        Ok(())
    }

    /// Names the new packs in the log. Only live packs may be reused, so this is what lets a later transfer resume.
    fn deliver(&self) -> Result<()> {
        let packs = {
            let mut state = lock(&self.state);
            state.delivered += state.undelivered.len();
            std::mem::take(&mut state.undelivered)
        };
        let generation = lock(&self.state).generation;
        match generation {
            Some(generation) if !packs.is_empty() => deliver(&self.to.watched(Arc::new(Unwatched)), &packs, generation),
            _ => Ok(()),
        }
    }

    /// Whether an object that was written or found since [`send_chunks`](Self::send_chunks) began may still be named.
    pub fn is_unretired(&self, catalog: &Catalog, name: Id) -> bool {
        lock(&self.state).generation == Some(catalog.generation) && !catalog.retired.contains(&name)
    }

    /// Manifests get new names, since the old ones may be retired there. Returns `None` if clean-up deleted one.
    pub fn send_manifests(&self) -> Result<Option<Vec<ManifestRef>>> {
        let (mut uploads, mut manifests) = (Uploads::new(self.to), Vec::new());
        for sealed in &self.source_reader.manifests {
            self.to.check_interrupt()?;
            manifests.push(uploads.write_manifest(sealed)?);
        }
        let deleted = uploads.publish()?;
        let mut state = lock(&self.state);
        state.uploads.push(uploads);
        state.sent += manifests.iter().map(|manifest| manifest.size).sum::<u64>();
        Ok(deleted.is_empty().then_some(manifests))
    }
}
