//! A manifest: what one checkpoint holds, with its chunks named by hash and never by place.

use serde::{Deserialize, Serialize};

use crate::envelope::{self, Magic};
use crate::error::{Error, Result};
use crate::id::{Digest, Id};
use crate::layout::manifest_key;
use crate::pack::MAX_CHUNK;
use crate::storage::Storage;
use crate::tree::{Dtype, State, Tensor, Value};

const MAGIC: &Magic = b"TKEEPMAN";

/// Tensors are cut into chunks of this many bytes, from their own start.
pub const CHUNK_SIZE: usize = 1 << 20;

/// A manifest, as the log names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ManifestRef {
    pub name: Id,
    pub size: u64,
    pub hash: Digest,
}

/// Unknown fields are refused: they might name chunks, which clean-up would then not know to keep.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest {
    chunk_size: u32,
    tensors: Vec<StoredTensor>,
    tree: Value,
    resume: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    files: Vec<StoredFile>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTensor {
    dtype: Dtype,
    shape: Vec<u64>,
    chunks: Vec<Digest>,
    /// Set where this is a box within a larger tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard: Option<Shard>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Shard {
    /// The larger tensor's index in the checkpoint's first manifest.
    of: usize,
    start: Vec<u64>,
}

/// A file whose bytes are those of its segments, which are tensors, one after another.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredFile {
    path: String,
    executable: bool,
    segments: Vec<usize>,
}

/// A state, and the chunks of each of its tensors.
pub(crate) struct Contents {
    pub state: State,
    pub chunk_size: usize,
    pub chunks: Vec<Vec<Digest>>,
}

impl Manifest {
    /// The stored form of `state`, whose tensors were cut into `chunks` of [`CHUNK_SIZE`].
    pub fn seal(state: &State, chunks: &[Vec<Digest>]) -> Result<Vec<u8>> {
        let stored = |(tensor, chunks): (&Tensor, &Vec<Digest>)| StoredTensor {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            chunks: chunks.clone(),
            shard: None,
        };
        let manifest = Self {
            chunk_size: CHUNK_SIZE as u32,
            tensors: state.tensors.iter().zip(chunks).map(stored).collect(),
            tree: state.tree.clone(),
            resume: state.resume.clone(),
            files: Vec::new(),
        };
        envelope::seal(MAGIC, &manifest)
    }

    pub fn read(storage: &dyn Storage, manifest: &ManifestRef) -> Result<Self> {
        let key = manifest_key(manifest.name);
        let bytes = storage.read(&key)?.ok_or_else(|| Error::damaged(format!("{key} is missing")))?;
        if Digest::of(&bytes) != manifest.hash {
            return Err(Error::damaged(format!("{key} fails its checksum")));
        }
        Ok(envelope::open(MAGIC, &bytes, &key)?.body)
    }

    /// Every chunk that this needs, with the index of its tensor.
    pub fn chunks(&self) -> impl Iterator<Item = (usize, Digest)> {
        self.tensors.iter().enumerate().flat_map(|(index, tensor)| tensor.chunks.iter().map(move |&hash| (index, hash)))
    }

    /// Fails for what the format allows but this version does not load: files and shards.
    pub fn into_contents(self) -> Result<Contents> {
        if !self.files.is_empty() || self.tensors.iter().any(|tensor| tensor.shard.is_some()) {
            return Err(Error::too_new("it holds files or shards, which this version cannot load"));
        }
        let malformed = |cause: &str| Error::damaged(format!("its manifest is malformed: {cause}"));
        if !(1..=MAX_CHUNK).contains(&self.chunk_size) {
            return Err(malformed("impossible chunk size"));
        }
        let mut state = State { tree: self.tree, resume: self.resume, tensors: Vec::new() };
        let mut chunks = Vec::new();
        for stored in self.tensors {
            let tensor = Tensor::new(stored.dtype, stored.shape).map_err(|error| malformed(error.message()))?;
            if tensor.size().div_ceil(self.chunk_size.into()) != stored.chunks.len() as u64 {
                return Err(malformed("a tensor has the wrong number of chunks"));
            }
            state.tensors.push(tensor);
            chunks.push(stored.chunks);
        }
        state.check().map_err(|error| malformed(error.message()))?;
        Ok(Contents { state, chunk_size: self.chunk_size as usize, chunks })
    }
}
