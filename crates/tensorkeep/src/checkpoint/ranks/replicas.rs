//! Checks that replicated tensors are equal on all ranks. Each writes a part, so unequal ones would be stored as a mix.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use super::join::ranks_differ;
use super::plan::SMALL_TENSOR;
use super::{WritePlan, WriteResult};
use crate::checkpoint::save::TensorSource;
use crate::tree::{Extent, Portion, Region, State};
use crate::util::error::{Error, Result};
use crate::util::parallel::{Task, threads_for};
use crate::util::watch::Watcher;

/// How many bytes a thread takes at a time.
const JOB_SIZE: usize = 16 << 20;

/// The checksum of one rank's copy of a tensor or a shard.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Checksum {
    portion: Portion,
    length: u64,
    /// A CRC is as fast as memory, and does not depend on how the bytes were cut into pieces.
    crc: u32,
}

impl WritePlan {
    /// Reads this rank's copies of `portions`, which are whole tensors or shards, for the commit to compare with those
    /// of other ranks. Give it all that is [`replicated`](Self::replicated), and the shards that have replicas.
    ///
    /// `source` lends them by their positions in `portions`. For one on a device, it may lend a shorter digest instead.
    pub fn checksum(
        &mut self,
        portions: Vec<Portion>,
        source: &mut dyn TensorSource,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        let total = portions.iter().map(|portion| portion.size(&self.state.tensors)).sum::<Result<u64>>()?;
        let task = Task::new(watcher, "comparing", total);
        let mut found = vec![(0, Hasher::new()); portions.len()];
        source.lend(&Vec::from_iter(0..portions.len()), &mut |pieces| {
            let cut = pieces.iter().flat_map(|piece| piece.bytes.chunks(JOB_SIZE).map(|bytes| (piece.tensor, bytes)));
            let mut jobs: Vec<_> = cut.map(|(position, bytes)| (position, bytes, Hasher::new())).collect();
            let work = |(): &mut (), (_, bytes, hasher): &mut (usize, &[u8], Hasher)| {
                hasher.update(bytes);
                Ok(bytes.len() as u64)
            };
            match threads_for(pieces.iter().map(|piece| piece.bytes.len() as u64).sum(), JOB_SIZE as u64) {
                1 => jobs.iter_mut().try_for_each(|job| task.advance(work(&mut (), job)?))?,
                threads => task.run(&mut vec![(); threads], jobs.iter_mut(), work)?,
            }
            for (position, bytes, hasher) in jobs {
                let (length, whole) =
                    found.get_mut(position).ok_or_else(|| Error::invalid("bytes were lent that nobody asked for"))?;
                *length += bytes.len() as u64;
                whole.combine(&hasher);
            }
            Ok(())
        })?;
        for (portion, (length, hasher)) in portions.into_iter().zip(found) {
            self.checksums.push(Checksum { portion, length, crc: hasher.finalize() });
        }
        Ok(())
    }
}

/// Fails if two ranks' copies differ. `indexes` tells where each part's tensors are in `state`.
pub(super) fn compare(
    parts: &[WriteResult],
    state: &State,
    indexes: &[Vec<Option<usize>>],
    watcher: &dyn Watcher,
) -> Result<()> {
    static WARNED_OF_DEVICES: AtomicBool = AtomicBool::new(false);
    static WARNED_OF_ONE_COPY: AtomicBool = AtomicBool::new(false);

    let mut firsts: BTreeMap<(usize, Option<&Region>), (usize, &Checksum)> = BTreeMap::new();
    let mut differing = BTreeMap::new();
    for (rank, (part, index)) in parts.iter().zip(indexes).enumerate() {
        for checksum in &part.checksums {
            let Some(tensor) = index.get(checksum.portion.tensor).copied().flatten() else { continue };
            let shard = if let Extent::Region(region) = &checksum.portion.extent { Some(region) } else { None };
            let (first_rank, first) = *firsts.entry((tensor, shard)).or_insert((rank, checksum));
            if first.length != checksum.length {
                if !WARNED_OF_DEVICES.swap(true, Relaxed) {
                    watcher.warning(&format!(
                        "{} is on a GPU on only one of ranks {first_rank} and {rank}, so their copies are not compared\n\
                         hint: keep it on one kind of device; if it may differ, register it with per_rank=True",
                        state.tensor_paths()[tensor]
                    ));
                }
            } else if first.crc != checksum.crc && !(part.is_partial && state.tensors[tensor].size() < SMALL_TENSOR) {
                differing.entry(tensor).or_insert((first_rank, rank, shard.is_some()));
            }
        }
    }

    let Some((tensor, (one, other, is_shard))) = differing.pop_first() else { return Ok(()) };
    let paths = state.tensor_paths();
    let mut fault = format!("{} differs between ranks {one} and {other}", paths[tensor]);
    match differing.last_key_value() {
        Some((&last, _)) if differing.len() == 1 => fault += &format!(", and so does {}", paths[last]),
        Some((&last, _)) => fault += &format!(", and so do {} more tensors, up to {}", differing.len(), paths[last]),
        None => {}
    }
    if parts[other].is_partial {
        // Keeping any one copy is DCP's own rule, and it does not tell which tensors are buffers.
        if !WARNED_OF_ONE_COPY.swap(true, Relaxed) {
            watcher.warning(&format!(
                "{fault}; DCP saves only one rank's copy of each, which all ranks will load\n\
                 hint: put what differs under a key for each rank, or use a Checkpointer and per_rank=True"
            ));
        }
        return Ok(());
    }
    if is_shard {
        return Err(ranks_differ(fault).hint(
            "these ranks hold replicas of one shard; make them equal, or register their to_local() with per_rank=True",
        ));
    }
    Err(ranks_differ(fault))
}
