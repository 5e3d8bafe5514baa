//! Reads a checkpoint's manifests and chunks at the source, as they are stored, and checks every byte.

use std::collections::HashSet;
use std::sync::Arc;

use crate::catalog::Content;
use crate::chunks::Context;
use crate::chunks::decode::{ChunkDecoder, opened};
use crate::chunks::locate::{self, in_no_pack};
use crate::chunks::pack_cache::OpenPack;
use crate::codec::grow;
use crate::schema::manifest::Manifest;
use crate::schema::pack::{self, StoredChunk};
use crate::util::error::{Result, split_damage};
use crate::util::id::{Digest, Id};
use crate::util::watch::Unwatched;

/// Chunks that lie side by side are fetched together, up to this many bytes.
const READ_SIZE: u64 = 8 << 20;

pub(crate) struct SourceReader {
    context: Context,
    id: Id,
    /// The manifests, as they are stored.
    pub manifests: Vec<Vec<u8>>,
    pub chunks: HashSet<Digest>,
}

/// One stored copy of a chunk.
#[derive(Clone, Copy)]
pub(crate) struct ChunkLocation {
    pub pack: Id,
    pub chunk: StoredChunk,
    /// If the chunk is stored as a difference, a pack that holds its base.
    base_in: Option<Id>,
}

#[derive(Default)]
pub(crate) struct ReadBuffers {
    chunk_decoder: ChunkDecoder,
    stored: Vec<u8>,
}

impl SourceReader {
    pub fn open(context: &Context, id: Id) -> Result<Self> {
        // Workers read too, and a watcher is only for the calling thread.
        let context = context.watched(Arc::new(Unwatched));
        let mut source_reader = Self { context, id, manifests: Vec::new(), chunks: HashSet::new() };
        for manifest in &source_reader.content()?.manifests {
            // If the checkpoint was dropped just now, that is the error to report, not damage.
            let (manifest, sealed) = Manifest::read_sealed(&*source_reader.context.storage, manifest)
                .or_else(|error| source_reader.content().and(Err(error)))?;
            source_reader.chunks.extend(manifest.chunks().map(|(_, hash)| hash));
            source_reader.manifests.push(sealed);
        }
        Ok(source_reader)
    }

    fn content(&self) -> Result<Arc<Content>> {
        self.context.read(|catalog| catalog.resolve(&self.id.to_string())?.held_content().cloned())
    }

    /// A copy of each of the `wanted` chunks, in the order in which they are stored.
    pub fn locate(&self, mut wanted: HashSet<Digest>) -> Result<Vec<ChunkLocation>> {
        let (mut found, mut damage) = (Vec::new(), None);
        let is_complete = locate::search(&self.context, self.id, |copies| {
            let with_base = |(pack, chunk): (&Arc<OpenPack>, StoredChunk)| {
                let base_in = match chunk.base {
                    Some(base) => Some(copies.of(base.hash).find(|(_, base)| base.base.is_none())?.0.name),
                    None => None,
                };
                Some(ChunkLocation { pack: pack.name, chunk, base_in })
            };
            wanted.retain(|&hash| copies.of(hash).find_map(with_base).map(|copy| found.push(copy)).is_none());
            damage = damage.take().or_else(|| copies.unreadable.clone());
            Ok(wanted.clone())
        })?;
        if !is_complete {
            return Err(damage.unwrap_or_else(in_no_pack));
        }
        found.sort_by_key(|copy| (copy.pack, copy.chunk.offset));
        Ok(found)
    }

    /// Passes each chunk to `take` in a valid, self-contained stored form. All that leaves a store goes through here.
    pub fn read(
        &self,
        mut chunks: &[ChunkLocation],
        scratch: &mut ReadBuffers,
        mut take: impl FnMut(StoredChunk, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (storage, ReadBuffers { chunk_decoder, stored }) = (&*self.context.storage, scratch);
        while let Some(first) = chunks.first() {
            let start = first.chunk.offset;
            let continues = |pair: &&[ChunkLocation]| {
                let (before, ChunkLocation { pack, chunk, .. }) = (pair[0].chunk, pair[1]);
                pack == first.pack && before.end() == chunk.offset && chunk.end() - start <= READ_SIZE
            };
            let span;
            (span, chunks) = chunks.split_at(1 + chunks.windows(2).take_while(continues).count());
            let bytes = grow(stored, span.iter().map(|copy| copy.chunk.length as usize).sum())?;
            let read = split_damage(pack::read_exactly(storage, first.pack, start, bytes))?;
            for ChunkLocation { pack, chunk, base_in } in span {
                let bytes = &bytes[(chunk.offset - start) as usize..][..chunk.length as usize];
                let checked = read.clone().and_then(|()| chunk.check(*pack, bytes)).and_then(|()| {
                    chunk_decoder.verify_and_expand(storage, (*pack, chunk, bytes), opened(&self.context, *base_in))
                });
                let damage = match split_damage(checked)? {
                    Ok(whole) => {
                        let (chunk, bytes) = whole.as_ref().map_or((chunk, bytes), |(chunk, bytes)| (chunk, bytes));
                        take(*chunk, bytes)?;
                        continue;
                    }
                    Err(damage) => damage,
                };
                let mut other = None;
                locate::search(&self.context, self.id, |copies| {
                    other = copies.read_valid(&self.context, chunk.hash, chunk_decoder)?;
                    Ok(if other.is_some() { HashSet::new() } else { HashSet::from([chunk.hash]) })
                })?;
                let (chunk, bytes) = other.ok_or(damage)?;
                take(chunk, &bytes)?;
            }
        }
        Ok(())
    }
}
