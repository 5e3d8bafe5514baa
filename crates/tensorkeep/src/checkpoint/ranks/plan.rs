//! What one rank writes of a state. Each works that out alone, and together they write every byte once.

use std::ops::Range;

use super::replicas::Checksum;
use crate::schema::manifest::CHUNK_SIZE;
use crate::tree::{Extent, Portion, Region, State, Tensor, Value};
use crate::util::error::{Error, Result};

/// The first rank writes all tensors below this size, so that reading them does not touch every rank's packs.
pub(super) const SMALL_TENSOR: u64 = 4 << 10;

/// A small state is written by few ranks, and so into few packs.
const MIN_BYTES_PER_RANK: u64 = 256 << 10;

/// What a rank has of a tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sharding {
    /// The whole tensor, equal on every rank. Any range of its bytes can be lent.
    Divisible,
    /// The whole tensor, equal on every rank. It can only be lent whole.
    Indivisible,
    /// A copy that may differ between ranks. That of rank 0 is saved.
    FirstRanks,
    /// Shards of the tensor. The rank writes the ones that are listed.
    Shards(Vec<Region>),
}

/// One rank's view of a state, with tensors in their full shapes, and the portions of them that it writes.
#[derive(Debug, Clone)]
pub struct WritePlan {
    pub(super) state: State,
    pub(super) portions: Vec<Portion>,
    pub(super) is_partial: bool,
    replicated: Vec<usize>,
    pub(super) checksums: Vec<Checksum>,
}

impl WritePlan {
    /// The share of `rank` among `count`, given what it holds of each tensor.
    ///
    /// Plain values are taken from rank 0, except within the tag [`PER_RANK`](super::PER_RANK).
    pub fn split(state: State, shardings: &[Sharding], rank: usize, count: usize) -> Result<Self> {
        state.check()?;
        if shardings.len() != state.tensors.len() || rank >= count {
            return Err(Error::invalid("a share needs a holding for each tensor, and a rank below the count"));
        }
        let size = |tensor: usize| state.tensors[tensor].size();
        let (common, own) = common_and_own(&state);
        let is_sharded = |&tensor: &usize| matches!(shardings[tensor], Sharding::Shards(_));
        let (firsts, shared): (Vec<_>, Vec<_>) = (common.into_iter().filter(|tensor| !is_sharded(tensor)))
            .partition(|&tensor| shardings[tensor] == Sharding::FirstRanks || size(tensor) < SMALL_TENSOR);

        let mut position: u64 = firsts.iter().copied().map(size).sum();
        let total = position + shared.iter().copied().map(size).sum::<u64>();
        let quota = total.div_ceil(count as u64).max(MIN_BYTES_PER_RANK);
        let whole =
            own.into_iter().filter(|tensor| !is_sharded(tensor)).chain(firsts.into_iter().filter(|_| rank == 0));
        let mut ranges: Vec<(usize, Range<u64>)> = whole.map(|tensor| (tensor, 0..size(tensor))).collect();
        for &tensor in &shared {
            let unit = if shardings[tensor] == Sharding::Divisible { CHUNK_SIZE as u64 } else { size(tensor) };
            let units =
                (0..size(tensor).div_ceil(unit)).map(|number| number * unit..size(tensor).min((number + 1) * unit));
            let mine = units.filter(|unit| (position + unit.start.midpoint(unit.end)) / quota == rank as u64);
            ranges.extend(mine.reduce(|first, last| first.start..last.end).map(|range| (tensor, range)));
            position += size(tensor);
        }

        let ranges = ranges.into_iter().map(|(tensor, range)| Portion { tensor, extent: Extent::Bytes(range) });
        let mut portions: Vec<_> = ranges.collect();
        for (tensor, sharding) in shardings.iter().enumerate() {
            let Sharding::Shards(regions) = sharding else { continue };
            portions.extend(regions.iter().map(|region| Portion { tensor, extent: Extent::Region(region.clone()) }));
        }
        portions.iter().try_for_each(|portion| portion.size(&state.tensors).map(drop))?;
        Ok(Self { state, portions, is_partial: false, replicated: shared, checksums: Vec::new() })
    }

    /// The share of a rank that writes all that it holds, and whose tree has only some of the entries.
    ///
    /// The trees of all ranks are merged. In a list, `None` stands in for an item that another rank has.
    pub fn partial(state: State, shardings: &[Sharding]) -> Result<Self> {
        Ok(Self { is_partial: true, ..Self::split(state, shardings, 0, 1)? })
    }

    /// What this rank writes. The shards of a tensor are in the order in which they were given.
    pub fn portions(&self) -> &[Portion] {
        &self.portions
    }

    /// The tensors that every rank holds whole, and whose writing they share out.
    ///
    /// Unless each rank takes their [`checksum`](Self::checksum), the commit cannot tell whether the copies differ.
    pub fn replicated(&self) -> &[usize] {
        &self.replicated
    }

    /// Each portion as a tensor of its own. The [`TensorSource`](crate::TensorSource) of a share lends these.
    pub fn blocks(&self) -> Result<Vec<Tensor>> {
        let block = |portion: &Portion| {
            let dtype = self.state.tensors[portion.tensor].dtype();
            Tensor::new(dtype, vec![portion.size(&self.state.tensors)? / dtype.size() as u64])
        };
        self.portions.iter().map(block).collect()
    }
}

/// Returns the common tensors and the per-rank ones. The first are in tree order, since indexes differ between ranks.
fn common_and_own(state: &State) -> (Vec<usize>, Vec<usize>) {
    let (mut common, mut is_common) = (Vec::new(), vec![false; state.tensors.len()]);
    for root in [&state.tree, &state.resume] {
        root.for_each_common(&mut |value| {
            if let Value::Tensor(tensor) = *value
                && !std::mem::replace(&mut is_common[tensor], true)
            {
                common.push(tensor);
            }
        });
    }
    (common, (0..is_common.len()).filter(|&tensor| !is_common[tensor]).collect())
}
