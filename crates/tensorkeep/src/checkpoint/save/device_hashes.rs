//! The hashes that a device took of chunks when `save` was called. They check its copies, and spare hashing twice.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::source::RawChunk;
use crate::codec::has_nan;
use crate::tree::Dtype;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Digest;

pub(crate) struct DeviceHash {
    pub hash: Digest,
    /// It is set once the bytes on the host are known to have that hash.
    pub has_nan: OnceLock<bool>,
    /// Whether those bytes are left from the save before.
    pub is_kept: bool,
}

/// The hashes of each tensor's chunks. A tensor that no device has hashed has none.
#[derive(Default)]
pub struct DeviceHashes {
    pub(crate) tensors: Vec<Vec<DeviceHash>>,
    pub(crate) any_differed: AtomicBool,
}

impl DeviceHashes {
    fn of(&self, chunk: &RawChunk) -> Option<&DeviceHash> {
        self.tensors.get(chunk.tensor)?.get(chunk.number)
    }

    /// The hash of `raw`, which are the chunk's bytes, and whether they hold a NaN.
    pub(super) fn describe(&self, chunk: &RawChunk, dtype: Dtype, raw: &[u8]) -> Result<(Digest, bool)> {
        let Some(known) = self.of(chunk) else { return Ok((Digest::of(raw), has_nan(dtype, raw))) };
        if known.has_nan.get().is_none() {
            self.compare(chunk, known, raw)?;
        }
        Ok((known.hash, *known.has_nan.get_or_init(|| has_nan(dtype, raw))))
    }

    /// Bytes are never written under a hash that they had only at an earlier save.
    pub(super) fn check_before_writing(&self, chunk: &RawChunk, raw: &[u8]) -> Result<()> {
        self.of(chunk).filter(|known| known.is_kept).map_or(Ok(()), |known| self.compare(chunk, known, raw))
    }

    fn compare(&self, chunk: &RawChunk, known: &DeviceHash, raw: &[u8]) -> Result<()> {
        if Digest::of(raw) == known.hash {
            return Ok(());
        }
        self.any_differed.store(true, Relaxed);
        let cause = "it changed on the GPU before it was copied, so nothing is saved";
        Err(Error::new(ErrorKind::Torn { tensor: chunk.tensor }, cause)
            .hint("use snapshot=\"host\" if anything but an optimizer's step changes it straight after a save"))
    }
}

/// If `error` tells of a torn tensor, puts that tensor's path before it.
pub(crate) fn name_torn(error: Error, path_of: impl FnOnce(usize) -> String) -> Error {
    match *error.kind() {
        ErrorKind::Torn { tensor } => error.context(path_of(tensor)),
        _ => error,
    }
}
