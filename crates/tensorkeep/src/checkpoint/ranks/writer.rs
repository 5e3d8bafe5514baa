//! One rank's work in a save: it writes its portions into durable packs, and reports where they are.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::WritePlan;
use super::replicas::Checksum;
use crate::checkpoint::save::{TensorSource, TensorWriter, name_torn};
use crate::chunks::{Context, until_committed};
use crate::schema::pack::PackRef;
use crate::tree::{Dtype, Portion, Tensor, Value};
use crate::util::error::Result;
use crate::util::id::{Digest, Id};

/// A rank opens at most this many unindexed packs to reuse their chunks. Otherwise every rank would open every pack.
const MAX_UNINDEXED_PACKS: usize = 256;

/// What one rank has written of a checkpoint. It is never stored: it travels to the rank that commits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WriteResult {
    pub(super) tree: Value,
    pub(super) resume: Value,
    pub(super) tensors: Vec<(Dtype, Vec<u64>)>,
    pub(super) is_partial: bool,
    pub(super) blocks: Vec<Block>,
    pub(super) checksums: Vec<Checksum>,
    /// The packs that the blocks need, each with whether this rank wrote it.
    pub(super) packs: Vec<(PackRef, bool)>,
    /// The length of the log when it was last known not to retire any of the packs.
    pub(super) entries: u64,
}

/// A portion that is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Block {
    pub portion: Portion,
    /// Each chunk, and the name of its pack.
    pub chunks: Vec<(Digest, Id)>,
    pub has_nan: bool,
}

impl WriteResult {
    /// Serializes it for another process that runs the same version of tensorkeep.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        super::communicator::pack(self)
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        super::communicator::unpack(bytes)
    }
}

/// Writes one rank's share. Keep it until the commit, so that clean-up can tell its packs from those of a dead save.
pub struct RankWriter {
    plan: WritePlan,
    blocks: Vec<Tensor>,
    writer: TensorWriter,
}

impl RankWriter {
    pub(crate) fn in_context(context: &Context, plan: WritePlan) -> Result<Self> {
        let blocks = plan.blocks()?;
        Ok(Self { writer: TensorWriter::new(context, &blocks, MAX_UNINDEXED_PACKS), plan, blocks })
    }

    /// Returns once the share is durable. `source` lends its [`blocks`](WritePlan::blocks).
    ///
    /// A later call writes only what clean-up has retired since.
    pub fn write(&mut self, source: &mut dyn TensorSource) -> Result<WriteResult> {
        let Self { plan, blocks, writer } = self;
        let path_of = |block: usize| plan.state.tensor_paths().swap_remove(plan.portions[block].tensor);
        let entries = until_committed(|| {
            writer.context.read_or_empty(|catalog| catalog.check_writable())?;
            let entries = writer.write(blocks, source).map_err(|error| name_torn(error, path_of))?;
            Ok(writer.publish()?.then_some(entries))
        })?;
        self.report(entries)
    }

    fn report(&self, entries: u64) -> Result<WriteResult> {
        let TensorWriter { table, written, .. } = &self.writer;
        let written: HashSet<Id> = written.iter().map(|written| written.pack.name).collect();
        let (mut blocks, mut packs, mut named) = (Vec::new(), Vec::new(), HashSet::new());
        for ((portion, hashes), &has_nan) in self.plan.portions.iter().zip(&table.hashes).zip(&table.has_nan) {
            let mut chunks = Vec::new();
            for hash in hashes {
                let pack = table.location(hash)?;
                if named.insert(pack.name) {
                    packs.push((pack, written.contains(&pack.name)));
                }
                chunks.push((*hash, pack.name));
            }
            blocks.push(Block { portion: portion.clone(), chunks, has_nan });
        }
        let WritePlan { state, is_partial, checksums, .. } = &self.plan;
        let tensors = state.tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape().to_vec())).collect();
        let (tree, resume) = (state.tree.clone(), state.resume.clone());
        let (is_partial, checksums) = (*is_partial, checksums.clone());
        Ok(WriteResult { tree, resume, tensors, is_partial, blocks, checksums, packs, entries })
    }
}
