//! A manifest: what one checkpoint holds, with its chunks named by hash and not by location.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::envelope::{self, Magic};
use super::layout::manifest_key;
use super::pack::MAX_CHUNK;
use crate::storage::Storage;
use crate::tree::{Dtype, Region, State, Tensor, Value, check_tiling};
use crate::util::error::{Error, Result};
use crate::util::headroom;
use crate::util::id::{Digest, Id};

pub(super) const MAGIC: &Magic = b"TKEEPMAN";

/// Tensors are cut into chunks of this many bytes, from their own start.
pub const CHUNK_SIZE: usize = 1 << 20;

/// About how many bytes of memory a save or a load needs to keep track of one tensor.
pub(crate) const PER_TENSOR: usize = 1024;

/// A manifest, as the log names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ManifestRef {
    pub name: Id,
    pub size: u64,
    pub hash: Digest,
}

impl ManifestRef {
    /// Gives a sealed manifest a new name.
    pub fn of(bytes: &[u8]) -> Result<Self> {
        Ok(Self { name: Id::random()?, size: bytes.len() as u64, hash: Digest::of(bytes) })
    }
}

/// Unknown fields are refused: they might name chunks, which clean-up would then not know to keep.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest<V = Value> {
    chunk_size: u32,
    tensors: Vec<StoredTensor>,
    /// A manifest that is being written only borrows its values.
    tree: V,
    resume: V,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    files: Vec<StoredFile>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    directory: bool,
    /// The packs that the numbers in `homes` index.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    packs: Vec<Id>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTensor {
    dtype: Dtype,
    shape: Vec<u64>,
    chunks: Vec<Digest>,
    /// If the tensor is sharded, `chunks` lists the chunks of one shard after another.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shards: Vec<Region>,
    /// The pack of each chunk at the time of the save. These are hints, which spare a rank from opening every pack.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    homes: Vec<u32>,
}

/// A file whose bytes are those of its segments, which are tensors, one after another.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredFile {
    pub path: String,
    pub executable: bool,
    pub segments: Vec<usize>,
}

/// The files of a checkpoint. A state checkpoint has none.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub files: Vec<StoredFile>,
    /// Whether they were saved as a directory, even if there is only one.
    pub directory: bool,
}

/// A state, and the chunks of each of its tensors.
pub(crate) struct Contents {
    pub state: State,
    pub chunk_size: usize,
    pub chunks: Vec<Vec<Digest>>,
    /// The shards of each tensor: none if it is stored whole.
    pub shards: Vec<Vec<Region>>,
    homes: Vec<Vec<u32>>,
    /// The packs that it was first saved in, if the manifest records them.
    pub first_packs: Vec<Id>,
    pub listing: Listing,
}

impl Contents {
    /// The pack that a chunk was first saved in, if the manifest records it.
    pub fn home_of(&self, tensor: usize, chunk: usize) -> Option<Id> {
        self.first_packs.get(*self.homes[tensor].get(chunk)? as usize).copied()
    }

    /// For messages: the file that a tensor is part of, or else its path in the tree.
    pub fn path_of(&self, tensor: usize) -> String {
        let file = self.listing.files.iter().find(|file| file.segments.contains(&tensor));
        file.map_or_else(|| self.state.tensor_paths().swap_remove(tensor), |file| file.path.clone())
    }
}

impl Manifest {
    /// The stored form of `state`, whose tensors were cut into `chunks` of [`CHUNK_SIZE`].
    pub fn seal(state: &State, chunks: &[Vec<Digest>], listing: &Listing) -> Result<Vec<u8>> {
        headroom::count(state.tensors.len() * PER_TENSOR)?;
        let stored = |(tensor, chunks): (&Tensor, &Vec<Digest>)| StoredTensor {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            chunks: chunks.clone(),
            shards: Vec::new(),
            homes: Vec::new(),
        };
        let manifest = Manifest {
            chunk_size: CHUNK_SIZE as u32,
            tensors: state.tensors.iter().zip(chunks).map(stored).collect(),
            tree: &state.tree,
            resume: &state.resume,
            files: listing.files.clone(),
            directory: listing.directory,
            packs: Vec::new(),
        };
        envelope::seal(MAGIC, &manifest)
    }

    /// The stored form of a `state` that several ranks wrote, given each tensor's shards, and its chunks with their packs.
    pub fn seal_parts(state: &State, shards: Vec<Vec<Region>>, chunks: &[Vec<(Digest, Id)>]) -> Result<Vec<u8>> {
        let (mut packs, mut positions, mut tensors) = (Vec::new(), HashMap::new(), Vec::new());
        for ((tensor, shards), chunks) in state.tensors.iter().zip(shards).zip(chunks) {
            let position = |&(_, pack): &(Digest, Id)| {
                *positions.entry(pack).or_insert_with(|| {
                    packs.push(pack);
                    packs.len() as u32 - 1
                })
            };
            let (homes, chunks) =
                (chunks.iter().map(position).collect(), chunks.iter().map(|(hash, _)| *hash).collect());
            tensors.push(StoredTensor { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), chunks, shards, homes });
        }
        let (chunk_size, tree, resume) = (CHUNK_SIZE as u32, &state.tree, &state.resume);
        let manifest = Manifest { chunk_size, tensors, tree, resume, files: Vec::new(), directory: false, packs };
        envelope::seal(MAGIC, &manifest)
    }

    pub fn read(storage: &dyn Storage, manifest: &ManifestRef) -> Result<Self> {
        Self::read_sealed(storage, manifest).map(|(manifest, _)| manifest)
    }

    /// Reads and checks a manifest, and also returns its stored bytes.
    pub fn read_sealed(storage: &dyn Storage, manifest: &ManifestRef) -> Result<(Self, Vec<u8>)> {
        let key = manifest_key(manifest.name);
        let bytes = storage.read(&key)?.ok_or_else(|| Error::damaged(format!("{key} is missing")))?;
        if Digest::of(&bytes) != manifest.hash {
            return Err(Error::damaged(format!("{key} fails its checksum")));
        }
        Ok((Self::open(&bytes, manifest.name)?, bytes))
    }

    pub fn open(bytes: &[u8], name: Id) -> Result<Self> {
        Ok(envelope::open(MAGIC, bytes, &manifest_key(name))?.body)
    }

    /// Every chunk that this needs, with the index of its tensor.
    pub fn chunks(&self) -> impl Iterator<Item = (usize, Digest)> {
        self.tensors.iter().enumerate().flat_map(|(index, tensor)| tensor.chunks.iter().map(move |&hash| (index, hash)))
    }

    pub fn into_contents(self) -> Result<Contents> {
        let malformed = |cause: &str| Error::damaged(format!("its manifest is malformed: {cause}"));
        if !(1..=MAX_CHUNK).contains(&self.chunk_size) {
            return Err(malformed("impossible chunk size"));
        }
        headroom::count(self.tensors.len() * PER_TENSOR)?;
        let mut state = State { tree: self.tree, resume: self.resume, tensors: Vec::new() };
        let (mut chunks, mut shards, mut homes) = (Vec::new(), Vec::new(), Vec::new());
        for stored in self.tensors {
            let tensor = Tensor::new(stored.dtype, stored.shape).map_err(|error| malformed(error.message()))?;
            let chunks_in = |size: u64| size.div_ceil(self.chunk_size.into());
            let mut expected = chunks_in(tensor.size());
            if !stored.shards.is_empty() {
                check_tiling(&tensor, &stored.shards).map_err(|fault| malformed(&format!("of a tensor, {fault}")))?;
                expected = stored.shards.iter().map(|shard| chunks_in(shard.size_in(&tensor))).sum();
            }
            if expected != stored.chunks.len() as u64 {
                return Err(malformed("a tensor has the wrong number of chunks"));
            }
            state.tensors.push(tensor);
            chunks.push(stored.chunks);
            shards.push(stored.shards);
            homes.push(stored.homes);
        }
        state.check().map_err(|error| malformed(error.message()))?;
        if self.files.iter().flat_map(|file| &file.segments).any(|&segment| segment >= chunks.len()) {
            return Err(malformed("a file names a tensor that is not there"));
        }
        let listing = Listing { files: self.files, directory: self.directory };
        let chunk_size = self.chunk_size as usize;
        Ok(Contents { state, chunk_size, chunks, shards, homes, first_packs: self.packs, listing })
    }
}
