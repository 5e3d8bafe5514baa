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
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    directory: bool,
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
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredFile {
    pub path: String,
    pub executable: bool,
    pub segments: Vec<usize>,
}

/// The files of a checkpoint. One of state has none.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub files: Vec<StoredFile>,
    /// Whether they were a directory's, however many they are.
    pub directory: bool,
}

/// A state, and the chunks of each of its tensors.
pub(crate) struct Contents {
    pub state: State,
    pub chunk_size: usize,
    pub chunks: Vec<Vec<Digest>>,
    pub listing: Listing,
}

impl Contents {
    /// For messages: the file that a tensor is part of, or else its path in the tree.
    pub fn path_of(&self, tensor: usize) -> String {
        let file = self.listing.files.iter().find(|file| file.segments.contains(&tensor));
        file.map_or_else(|| self.state.tensor_paths().swap_remove(tensor), |file| file.path.clone())
    }
}

impl Manifest {
    /// The stored form of `state`, whose tensors were cut into `chunks` of [`CHUNK_SIZE`].
    pub fn seal(state: &State, chunks: &[Vec<Digest>], listing: &Listing) -> Result<Vec<u8>> {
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
            files: listing.files.clone(),
            directory: listing.directory,
        };
        envelope::seal(MAGIC, &manifest)
    }

    pub fn read(storage: &dyn Storage, manifest: &ManifestRef) -> Result<Self> {
        let key = manifest_key(manifest.name);
        let bytes = storage.read(&key)?.ok_or_else(|| Error::damaged(format!("{key} is missing")))?;
        if Digest::of(&bytes) != manifest.hash {
            return Err(Error::damaged(format!("{key} fails its checksum")));
        }
        Self::open(&bytes, manifest.name)
    }

    pub fn open(bytes: &[u8], name: Id) -> Result<Self> {
        Ok(envelope::open(MAGIC, bytes, &manifest_key(name))?.body)
    }

    /// Every chunk that this needs, with the index of its tensor.
    pub fn chunks(&self) -> impl Iterator<Item = (usize, Digest)> {
        self.tensors.iter().enumerate().flat_map(|(index, tensor)| tensor.chunks.iter().map(move |&hash| (index, hash)))
    }

    /// Fails for what the format allows but this version does not load: shards.
    pub fn into_contents(self) -> Result<Contents> {
        if self.tensors.iter().any(|tensor| tensor.shard.is_some()) {
            return Err(Error::too_new("it holds shards, which this version cannot load"));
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
        if self.files.iter().flat_map(|file| &file.segments).any(|&segment| segment >= chunks.len()) {
            return Err(malformed("a file names a tensor that is not there"));
        }
        let listing = Listing { files: self.files, directory: self.directory };
        Ok(Contents { state, chunk_size: self.chunk_size as usize, chunks, listing })
    }
}
