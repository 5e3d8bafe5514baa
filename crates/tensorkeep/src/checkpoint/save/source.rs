//! Where a save gets its tensors' bytes, and how they are cut into chunks.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use super::DeviceHashes;
use crate::schema::manifest::CHUNK_SIZE;
use crate::tree::Tensor;
use crate::util::error::{Error, Result};
use crate::util::headroom;

/// Some of a tensor's bytes. A tensor's pieces come in order, and may have any lengths.
#[derive(Debug, Clone, Copy)]
pub struct Piece<'a> {
    /// The tensor's index in [`State::tensors`](crate::State::tensors).
    pub tensor: usize,
    /// Its next bytes.
    pub bytes: &'a [u8],
}

/// Lends the bytes of a state's tensors, so that one that must be fetched or rearranged is never whole in memory.
///
/// A slice, array or `Vec` with the bytes of each tensor is a source.
pub trait TensorSource {
    /// Passes all bytes of the `wanted` tensors to `take`, in any number of calls, and stops at the first error.
    ///
    /// The pieces of one call are processed in parallel. This is called again if clean-up deletes what a save wrote.
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()>;

    /// Whether the bytes cannot change while they are lent, not even from a Python thread. A save then skips a copy.
    fn is_steady(&self) -> bool {
        false
    }

    /// What a device has found the bytes to be.
    #[doc(hidden)]
    fn device_hashes(&self) -> Arc<DeviceHashes> {
        Arc::default()
    }
}

fn lend_whole<B: AsRef<[u8]>>(all: &[B], wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
    let piece = |&tensor: &usize| Some(Piece { tensor, bytes: all.get(tensor)?.as_ref() });
    take(&wanted.iter().filter_map(piece).collect::<Vec<_>>())
}

impl<B: AsRef<[u8]>> TensorSource for &[B] {
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        lend_whole(self, wanted, take)
    }
}

impl<B: AsRef<[u8]>, const N: usize> TensorSource for [B; N] {
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        lend_whole(self, wanted, take)
    }
}

impl<B: AsRef<[u8]>> TensorSource for Vec<B> {
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        lend_whole(self, wanted, take)
    }
}

/// Checks that a source gives exactly the bytes of the wanted tensors.
pub(crate) struct ByteCounter<'a> {
    tensors: &'a [Tensor],
    given: HashMap<usize, u64>,
}

impl<'a> ByteCounter<'a> {
    pub fn new(tensors: &'a [Tensor], wanted: &[usize]) -> Self {
        Self { tensors, given: wanted.iter().map(|&tensor| (tensor, 0)).collect() }
    }

    /// Returns where in its tensor the piece begins.
    pub fn count(&mut self, piece: &Piece) -> Result<u64> {
        let (Some(given), Some(tensor)) = (self.given.get_mut(&piece.tensor), self.tensors.get(piece.tensor)) else {
            return Err(Error::invalid(format!(
                "bytes were given for tensor {}, which was not asked for",
                piece.tensor
            )));
        };
        let start = std::mem::replace(given, *given + piece.bytes.len() as u64);
        if *given > tensor.size() { Err(wrong_size(piece.tensor, tensor, *given)) } else { Ok(start) }
    }

    pub fn finish(&self) -> Result<()> {
        let short = self.given.iter().find(|(tensor, given)| **given != self.tensors[**tensor].size());
        short.map_or(Ok(()), |(&tensor, &given)| Err(wrong_size(tensor, &self.tensors[tensor], given)))
    }
}

fn wrong_size(index: usize, tensor: &Tensor, given: u64) -> Error {
    Error::invalid(format!("tensor {index} takes {} bytes, but {given} were given", tensor.size()))
}

/// The raw bytes of one chunk.
pub(super) struct RawChunk<'a> {
    pub tensor: usize,
    pub number: usize,
    pub bytes: Cow<'a, [u8]>,
}

/// Cuts pieces into chunks. A chunk that spans several pieces is copied together.
pub(super) struct Chunker<'a> {
    pub counter: ByteCounter<'a>,
    unfinished: HashMap<usize, Vec<u8>>,
}

impl<'a> Chunker<'a> {
    pub fn new(tensors: &'a [Tensor], wanted: &[usize]) -> Self {
        Self { counter: ByteCounter::new(tensors, wanted), unfinished: HashMap::new() }
    }

    pub fn cut<'b>(&mut self, pieces: &[Piece<'b>]) -> Result<Vec<RawChunk<'b>>> {
        let mut chunks = Vec::new();
        for piece @ &Piece { tensor, mut bytes } in pieces {
            let mut position = self.counter.count(piece)? as usize;
            let size = self.counter.tensors[tensor].size() as usize;
            while !bytes.is_empty() {
                let number = position / CHUNK_SIZE;
                let end = size.min((number + 1) * CHUNK_SIZE);
                let part;
                (part, bytes) = bytes.split_at(bytes.len().min(end - position));
                position += part.len();
                let joined = match self.unfinished.remove(&tensor) {
                    Some(mut start) => {
                        headroom::reserve(&mut start, part.len())?;
                        start.extend_from_slice(part);
                        Cow::Owned(start)
                    }
                    None => Cow::Borrowed(part),
                };
                match position == end {
                    true => chunks.push(RawChunk { tensor, number, bytes: joined }),
                    false => {
                        headroom::count(part.len())?;
                        self.unfinished.insert(tensor, joined.into_owned());
                    }
                }
            }
        }
        Ok(chunks)
    }
}
