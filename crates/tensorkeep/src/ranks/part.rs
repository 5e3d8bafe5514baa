//! One rank's work in a save: it gets its portions into durable packs, and reports where they are.

use std::collections::HashSet;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::Share;
use super::replicas::Checksum;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::id::{Digest, Id};
use crate::layout::pack_key;
use crate::pack::PackRef;
use crate::process::lock;
use crate::save::{Progress, ROUNDS, Source, Storing, Uploads, overtaken_by_clean_up};
use crate::store::Store;
use crate::tree::{Dtype, Portion, Tensor, Value};

/// A rank opens the packs of others, to share their chunks, only if they are this few. Else each would open all.
const FOREIGN_PACKS: usize = 256;

/// What one rank has written of a checkpoint. It is never stored: it travels to the rank that commits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    pub(super) tree: Value,
    pub(super) resume: Value,
    pub(super) tensors: Vec<(Dtype, Vec<u64>)>,
    pub(super) is_partial: bool,
    pub(super) blocks: Vec<Block>,
    pub(super) checksums: Vec<Checksum>,
    /// The packs that the blocks need, each with whether this rank wrote it.
    pub(super) packs: Vec<(PackRef, bool)>,
    /// So many entries of the log are known not to retire any of the packs.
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

impl Part {
    /// The form in which it travels, between processes that run one version of tensorkeep.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        super::peers::pack(self)
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        super::peers::unpack(bytes)
    }
}

/// Writes one rank's share. Keep it until the commit, so that clean-up can tell its packs from those of a dead save.
pub struct PartWriter {
    context: Context,
    share: Share,
    blocks: Vec<Tensor>,
    progress: Mutex<Progress>,
    doubts: Option<u64>,
    published: Vec<String>,
}

impl PartWriter {
    /// Writes nothing yet.
    pub fn new(store: &Store, share: Share) -> Result<Self> {
        Self::in_context(&store.context, share)
    }

    pub(crate) fn in_context(context: &Context, share: Share) -> Result<Self> {
        let blocks = share.blocks()?;
        let progress = Mutex::new(Progress::new(&blocks));
        Ok(Self { context: context.clone(), share, blocks, progress, doubts: None, published: Vec::new() })
    }

    /// Returns once the share is durable. `source` lends its [`blocks`](Share::blocks).
    ///
    /// A later call writes only what clean-up has retired since.
    pub fn write(&mut self, source: &mut dyn Source) -> Result<Part> {
        // The packs of a failed write never get their names.
        self.write_rounds(source).inspect_err(|_| lock(&self.progress).homes.clear())
    }

    fn write_rounds(&mut self, source: &mut dyn Source) -> Result<Part> {
        for _ in 0..ROUNDS {
            self.context.read_or_empty(|catalog| catalog.check_writable())?;
            let mut uploads = Uploads::new(&*self.context.storage);
            let (context, tensors, progress) = (&self.context, &self.blocks[..], &self.progress);
            let storing = Storing { context, uploads: &uploads, tensors, progress, most_unindexed: FOREIGN_PACKS };
            let entries = storing.run(source, &mut self.doubts)?;
            let swept = uploads.publish()?;
            self.published.extend(uploads.keep());
            let mut progress = lock(&self.progress);
            if swept.is_empty() {
                let mut index = self.context.index();
                progress.written.iter().for_each(|(pack, hashes)| index.add(pack.name, hashes.iter()));
                return self.report(&progress, entries);
            }
            progress.homes.retain(|_, home| home.is_some_and(|pack| !swept.contains(&pack_key(pack.name))));
        }
        Err(overtaken_by_clean_up())
    }

    fn report(&self, progress: &Progress, entries: u64) -> Result<Part> {
        let written: HashSet<Id> = progress.written.iter().map(|(pack, _)| pack.name).collect();
        let (mut blocks, mut packs, mut named) = (Vec::new(), Vec::new(), HashSet::new());
        for ((portion, hashes), &has_nan) in self.share.portions.iter().zip(&progress.chunks).zip(&progress.has_nan) {
            let mut chunks = Vec::new();
            for hash in hashes {
                let home = progress.homes.get(hash).copied().flatten();
                let home = home.ok_or_else(|| Error::internal("a chunk was not stored"))?;
                packs.extend(named.insert(home.name).then(|| (home, written.contains(&home.name))));
                chunks.push((*hash, home.name));
            }
            blocks.push(Block { portion: portion.clone(), chunks, has_nan });
        }
        let Share { state, is_partial, checksums, .. } = &self.share;
        let tensors = state.tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape().to_vec())).collect();
        let (tree, resume) = (state.tree.clone(), state.resume.clone());
        Ok(Part {
            tree,
            resume,
            tensors,
            is_partial: *is_partial,
            blocks,
            checksums: checksums.clone(),
            packs,
            entries,
        })
    }
}

impl Drop for PartWriter {
    fn drop(&mut self) {
        self.published.iter().for_each(|key| self.context.storage.release(key));
    }
}
