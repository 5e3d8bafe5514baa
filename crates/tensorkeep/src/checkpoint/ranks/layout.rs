//! Puts the blocks that the ranks wrote in order, and checks that they hold every byte of every tensor once.

use super::WriteResult;
use super::join::{join, ranks_differ};
use super::replicas::compare;
use super::writer::Block;
use crate::schema::manifest::CHUNK_SIZE;
use crate::tree::{Extent, Region, State, Tensor, check_tiling};
use crate::util::error::{Error, Result};
use crate::util::id::{Digest, Id};
use crate::util::watch::Watcher;

/// A checkpoint that was written in parts.
pub(super) struct Layout {
    pub state: State,
    /// The shards of each tensor: none if it is stored whole.
    pub shards: Vec<Vec<Region>>,
    /// The chunks of each tensor, each with its pack.
    pub chunks: Vec<Vec<(Digest, Id)>>,
    /// The first tensor that holds a NaN.
    pub nan_in: Option<usize>,
}

impl Layout {
    pub fn of(parts: &[WriteResult], watcher: &dyn Watcher) -> Result<Self> {
        let (state, indexes) = join(parts)?;
        state.check()?;
        compare(parts, &state, &indexes, watcher)?;
        let mut blocks: Vec<Vec<&Block>> = vec![Vec::new(); state.tensors.len()];
        for (part, index) in parts.iter().zip(indexes) {
            for block in &part.blocks {
                let tensor = index.get(block.portion.tensor).copied().flatten();
                blocks[tensor.ok_or_else(|| Error::invalid("a rank wrote a tensor that is not in its tree"))?]
                    .push(block);
            }
        }
        let nan_in = blocks.iter().position(|blocks| blocks.iter().any(|block| block.has_nan));
        let arrange = |(index, (tensor, blocks))| {
            arrange(tensor, blocks).map_err(|fault| ranks_differ(format!("{}: {fault}", state.tensor_paths()[index])))
        };
        let (shards, chunks) = state.tensors.iter().zip(blocks).enumerate().map(arrange).collect::<Result<_>>()?;
        Ok(Self { state, shards, chunks, nan_in })
    }
}

fn arrange(tensor: &Tensor, blocks: Vec<&Block>) -> Result<(Vec<Region>, Chunks), String> {
    let (mut ranges, mut shards, whole) = (Vec::new(), Vec::new(), Region::whole(tensor));
    for block in blocks.into_iter().filter(|block| !block.chunks.is_empty()) {
        match &block.portion.extent {
            Extent::Bytes(range) => ranges.push(((range.start, range.end), block)),
            Extent::Region(region) if *region == whole => ranges.push(((0, tensor.size()), block)),
            Extent::Region(region) => shards.push((region.clone(), block)),
        }
    }
    let ((ranges, of_ranges), (shards, of_shards)) = (deduplicate(ranges)?, deduplicate(shards)?);
    if !shards.is_empty() {
        return match ranges.is_empty() {
            true => check_tiling(tensor, &shards).map(|()| (shards, of_shards)),
            false => Err("some ranks hold it whole, and others in shards".into()),
        };
    }
    // Byte ranges must meet at chunk boundaries, so that the tensor is stored as one process would store it.
    let follow =
        |end: u64, &(start, next): &(u64, u64)| (start == end && end.is_multiple_of(CHUNK_SIZE as u64)).then_some(next);
    match ranges.iter().try_fold(0, follow) == Some(tensor.size()) {
        true => Ok((Vec::new(), of_ranges)),
        false => Err("what the ranks wrote of it does not add up to the whole".into()),
    }
}

/// Hashes, each with the pack that holds the chunk.
type Chunks = Vec<(Digest, Id)>;

/// Returns the distinct extents in order, and their chunks. Replicas that wrote the same extent must agree.
fn deduplicate<P: Ord>(mut blocks: Vec<(P, &Block)>) -> Result<(Vec<P>, Chunks), String> {
    blocks.sort_by(|(one, _), (other, _)| one.cmp(other));
    let hashes = |block: &Block| block.chunks.iter().map(|(hash, _)| *hash).collect::<Vec<_>>();
    if blocks.windows(2).any(|pair| pair[0].0 == pair[1].0 && hashes(pair[0].1) != hashes(pair[1].1)) {
        return Err("two ranks hold different values for the same shard".into());
    }
    blocks.dedup_by(|(one, _), (other, _)| one == other);
    let chunks = blocks.iter().flat_map(|(_, block)| &block.chunks).copied().collect();
    Ok((blocks.into_iter().map(|(extent, _)| extent).collect(), chunks))
}
