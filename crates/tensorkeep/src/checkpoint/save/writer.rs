//! Writes tensors into packs, for one process or one rank. It remembers where each chunk is, so that a retry writes
//! only what clean-up has retired since.

use std::collections::HashMap;
use std::sync::Mutex;

use super::TensorSource;
use super::pipeline::Pipeline;
use crate::chunks::delivery::Delivery;
use crate::chunks::reuse::Reuse;
use crate::chunks::{Context, Uploads, WrittenPack, prepare_store};
use crate::schema::layout::pack_key;
use crate::schema::manifest::CHUNK_SIZE;
use crate::schema::pack::PackRef;
use crate::tree::Tensor;
use crate::util::error::{Error, Result};
use crate::util::id::Digest;

/// What is known of the tensors' chunks so far.
#[derive(Default)]
pub(crate) struct ChunkTable {
    /// The hashes of each tensor's chunks.
    pub hashes: Vec<Vec<Digest>>,
    pub has_nan: Vec<bool>,
    /// The pack that holds each chunk. It is `None` while a worker is writing the chunk.
    pub(super) locations: HashMap<Digest, Option<PackRef>>,
}

impl ChunkTable {
    pub fn location(&self, hash: &Digest) -> Result<PackRef> {
        self.locations.get(hash).copied().flatten().ok_or_else(|| Error::internal("a chunk was not stored"))
    }

    /// The tensors with a chunk that is in no pack.
    fn unstored(&self) -> Vec<usize> {
        let is_stored = |hash| matches!(self.locations.get(hash), Some(Some(_)));
        (0..self.hashes.len()).filter(|&tensor| !self.hashes[tensor].iter().all(is_stored)).collect()
    }

    fn forget_unless(&mut self, is_usable: impl Fn(PackRef) -> bool) {
        self.locations.retain(|_, pack| pack.is_some_and(&is_usable));
    }
}

pub(crate) struct TensorWriter {
    pub context: Context,
    pub uploads: Uploads,
    pub table: ChunkTable,
    /// The packs that this writer has made, as opposed to those that it reuses.
    pub written: Vec<WrittenPack>,
    /// The catalog's generation at the last write.
    pub generation: Option<u64>,
    /// If more live packs than this would have to be opened to index their chunks, none of those is reused.
    max_unindexed: usize,
}

impl TensorWriter {
    pub fn new(context: &Context, tensors: &[Tensor], max_unindexed: usize) -> Self {
        let unknown = |tensor: &Tensor| vec![Digest::default(); tensor.size().div_ceil(CHUNK_SIZE as u64) as usize];
        let (hashes, has_nan) = (tensors.iter().map(unknown).collect(), vec![false; tensors.len()]);
        let table = ChunkTable { hashes, has_nan, locations: HashMap::new() };
        let (context, uploads) = (context.clone(), Uploads::new(context));
        Self { context, uploads, table, written: Vec::new(), generation: None, max_unindexed }
    }

    /// Writes the tensors that have a chunk in no usable pack, and returns once that is durable.
    ///
    /// The caller must just have read the catalog. Returns the length of the log at that time.
    pub fn write(&mut self, tensors: &[Tensor], source: &mut dyn TensorSource) -> Result<u64> {
        let context = &self.context;
        prepare_store(context)?;
        let (entries, generation) = context.peek(|catalog| {
            let may_have_missed_retirements = self.generation != Some(catalog.generation);
            self.table.forget_unless(|pack| !may_have_missed_retirements && !catalog.retired.contains(&pack.name));
            (catalog.next, catalog.generation)
        });
        let is_retry = self.generation.replace(generation).is_some();
        if context.storage.is_remote() {
            self.uploads.delivery = Some(Delivery::new(context, generation, is_retry));
        }
        context.index_reusable(self.max_unindexed)?;

        let (wanted, reuse) = (self.table.unstored(), Reuse::new(context));
        let pipeline =
            Pipeline { context, uploads: &self.uploads, reuse: &reuse, tensors, table: Mutex::new(&mut self.table) };
        let packs = pipeline.run(source, &wanted).inspect_err(|_| self.uploads.discard())?;
        for written in packs {
            self.table.locations.extend(written.hashes.iter().map(|&hash| (hash, Some(written.pack))));
            self.written.push(written);
        }
        if let Some(damage) = reuse.into_damage() {
            context.watcher.warning(&format!("{damage}; this save stores it again\nhint: run `tensorkeep verify`"));
        }
        Ok(entries)
    }

    /// Makes what was written visible. Returns `false` if clean-up has deleted some of it, which must be written again.
    pub fn publish(&mut self) -> Result<bool> {
        let deleted = self.uploads.publish().inspect_err(|_| self.table.locations.clear())?;
        self.table.forget_unless(|pack| deleted.is_empty() || !deleted.contains(&pack_key(pack.name)));
        if deleted.is_empty() {
            self.context.add_to_index(&self.written);
        }
        Ok(deleted.is_empty())
    }
}
