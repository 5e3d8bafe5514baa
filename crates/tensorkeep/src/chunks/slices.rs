//! Which chunks hold a portion of a tensor, whether that tensor is stored whole or in shards.

use crate::schema::manifest::Contents;
use crate::tree::{ByteRun, Extent, Portion, Region};

/// A range of one chunk's bytes that is also contiguous in a portion.
pub(crate) struct ChunkSlice {
    /// The chunk's position among those of the tensor.
    pub number: usize,
    /// The raw size of the whole chunk.
    pub chunk_size: usize,
    /// Where in the chunk the bytes begin.
    pub skip: usize,
    /// Where in the portion they begin.
    target: u64,
    pub length: usize,
}

/// The slices that make up `portion`, in order. The portion must lie within its tensor.
pub(crate) fn chunk_slices(contents: &Contents, portion: &Portion) -> Vec<ChunkSlice> {
    let (tensor, chunk_size) = (&contents.state.tensors[portion.tensor], contents.chunk_size as u64);
    let mut slices = Vec::new();
    let mut add_slices = |first_chunk: u64, shard_size: u64, ByteRun { mut source, mut target, length }| {
        let end = source + length;
        while source < end {
            let (number, skip) = (source / chunk_size, source % chunk_size);
            let length = (end - source).min(chunk_size - skip);
            slices.push(ChunkSlice {
                number: (first_chunk + number) as usize,
                chunk_size: (shard_size - number * chunk_size).min(chunk_size) as usize,
                skip: skip as usize,
                target,
                length: length as usize,
            });
            (source, target) = (source + length, target + length);
        }
    };
    let shards = match (&contents.shards[portion.tensor][..], &portion.extent) {
        ([], Extent::Bytes(range)) => {
            add_slices(0, tensor.size(), ByteRun { source: range.start, target: 0, length: range.end - range.start });
            return slices;
        }
        ([], _) => &[Region::whole(tensor)][..],
        (shards, _) => shards,
    };
    let mut before = 0;
    for wanted in portion.extent.boxes(tensor) {
        let mut first_chunk = 0;
        for shard in shards {
            let size = shard.size_in(tensor);
            if shard.overlaps(&wanted) {
                let visit =
                    |run: ByteRun| add_slices(first_chunk, size, ByteRun { target: before + run.target, ..run });
                wanted.runs_from(&shard.in_bytes(tensor), visit);
            }
            first_chunk += size.div_ceil(chunk_size);
        }
        before += wanted.elements();
    }
    slices.sort_by_key(|slice| slice.target);
    slices
}
