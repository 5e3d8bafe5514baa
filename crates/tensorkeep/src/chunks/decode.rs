//! Decodes a stored chunk, whether it is self-contained or a difference from a base.

use std::collections::HashMap;
use std::sync::Arc;

use super::Context;
use super::pack_cache::OpenPack;
use crate::codec::{Decoder, Differ, Encoder, Use, dtypes_of, grow};
use crate::schema::layout::pack_key;
use crate::schema::pack::{self, StoredChunk};
use crate::storage::Storage;
use crate::tree::Dtype;
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::{Digest, Id};

/// Decodes chunks one after another, reusing its memory.
#[derive(Default)]
pub(crate) struct ChunkDecoder {
    decoder: Decoder,
    differ: Differ,
    stored: Vec<u8>,
    raw: Vec<u8>,
    base: Vec<u8>,
    /// The hash and size of the chunk that `base` begins with.
    loaded_base: Option<(Digest, usize)>,
}

/// Opens `packs` lazily, and skips those that are damaged or missing.
pub(crate) fn opened(
    context: &Context,
    packs: impl IntoIterator<Item = Id>,
) -> impl Iterator<Item = Result<Arc<OpenPack>>> {
    let open = |name| context.packs().open(&*context.storage, name);
    packs.into_iter().map(open).filter(|pack| !pack.as_ref().is_err_and(Error::is_damage))
}

/// Those of the `live` packs that may hold a chunk, as far as the chunk index knows.
pub(crate) fn hinted_packs<T>(context: &Context, live: &HashMap<Id, T>, hash: Digest) -> Vec<Id> {
    context.index().packs_with(hash).filter(|name| live.contains_key(name)).collect()
}

impl ChunkDecoder {
    /// Loads the first valid, self-contained copy of a chunk in `packs` as the base. Returns the pack that has it.
    pub fn read_base(
        &mut self,
        storage: &dyn Storage,
        hash: Digest,
        packs: impl IntoIterator<Item = Result<Arc<OpenPack>>>,
    ) -> Result<Id> {
        self.fetch_base(hash, packs, |pack, chunk, stored| pack::read_exactly(storage, pack, chunk.offset, stored))
    }

    /// [`read_base`](Self::read_base) for a caller that has its own way to `fetch` stored bytes.
    pub fn fetch_base(
        &mut self,
        hash: Digest,
        packs: impl IntoIterator<Item = Result<Arc<OpenPack>>>,
        fetch: impl Fn(Id, &StoredChunk, &mut [u8]) -> Result<()>,
    ) -> Result<Id> {
        let mut failure = None;
        self.loaded_base = None;
        for pack in packs {
            let pack = pack?;
            let Some(chunk) = pack.index.self_contained(hash) else { continue };
            let base = grow(&mut self.base, chunk.size as usize)?;
            let stored = grow(&mut self.stored, chunk.length as usize)?;
            let checked = fetch(pack.name, chunk, stored).and_then(|()| chunk.check(pack.name, stored));
            match split_damage(checked.and_then(|()| self.decoder.decode(chunk.codec, stored, base, Use::AtOnce)))? {
                Ok(()) => {
                    self.loaded_base = Some((hash, base.len()));
                    return Ok(pack.name);
                }
                Err(damage) => {
                    pack.note(hash, false);
                    failure.get_or_insert(damage);
                }
            }
        }
        Err(failure.unwrap_or_else(|| Error::damaged("the base of a difference is in no pack")))
    }

    /// Fills `raw`. The base of a difference must have been [read](Self::read_base).
    pub fn decode(&mut self, chunk: &StoredChunk, stored: &[u8], raw: &mut [u8], when: Use) -> Result<()> {
        match (chunk.base, self.loaded_base) {
            (Some(base), Some((hash, size))) if base.hash == hash && chunk.codec == crate::codec::DIFFERENCE => {
                self.differ.decode(&mut self.decoder, stored, &self.base[..size], raw, when)
            }
            _ => self.decoder.decode(chunk.codec, stored, raw, when),
        }
    }

    /// Decodes a chunk and checks its hash, which a load does not. That catches a fault in its writer's memory.
    pub fn verify_hash(&mut self, pack: Id, chunk: &StoredChunk, stored: &[u8]) -> Result<()> {
        let describe = || format!("the chunk at byte {} of {}", chunk.offset, pack_key(pack));
        let mut buffer = std::mem::take(&mut self.raw);
        let raw = grow(&mut buffer, chunk.size as usize)?;
        let hash = self.decode(chunk, stored, raw, Use::AtOnce).map(|()| Digest::of(raw));
        self.raw = buffer;
        match hash.map_err(|error| error.context(describe()))? == chunk.hash {
            true => Ok(()),
            false => Err(Error::damaged(format!("{} does not match its hash", describe()))),
        }
    }

    /// Verifies a chunk that is to be copied. If it is a difference from one in `bases`, returns its self-contained form.
    pub fn verify_and_expand(
        &mut self,
        storage: &dyn Storage,
        (pack, chunk, stored): (Id, &StoredChunk, &[u8]),
        bases: impl IntoIterator<Item = Result<Arc<OpenPack>>>,
    ) -> Result<Option<(StoredChunk, Vec<u8>)>> {
        if let Some(base) = chunk.base {
            self.read_base(storage, base.hash, bases)?;
        }
        self.verify_hash(pack, chunk, stored)?;
        chunk.base.map(|_| self.expand(chunk, stored)).transpose()
    }

    fn expand(&mut self, chunk: &StoredChunk, stored: &[u8]) -> Result<(StoredChunk, Vec<u8>)> {
        let (raw, mut encoder) = (&self.raw[..chunk.size as usize], Encoder::new()?);
        let mut best = (crate::codec::RAW, raw.to_vec());
        for dtype in dtypes_of(stored) {
            let (codec, encoded) = encoder.encode(dtype, raw)?;
            if encoded.len() < best.1.len() {
                best = (codec, encoded.to_vec());
            }
        }
        Ok((StoredChunk::new(chunk.hash, raw.len(), best.0, &best.1), best.1))
    }

    /// Encodes the chunk that was just [verified](Self::verify_hash) into `out`, as a difference from the loaded base.
    ///
    /// The base's hash is checked too. If a good copy later replaced a corrupt base, the difference would break.
    pub fn subtract(
        &mut self,
        encoder: &mut Encoder,
        dtype: Dtype,
        chunk: &StoredChunk,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let base = self.loaded_base.map(|(hash, size)| (hash, &self.base[..size]));
        let Some((_, base)) = base.filter(|(hash, base)| Digest::of(base) == *hash) else {
            return Err(Error::damaged("a base does not match its hash"));
        };
        self.differ.encode(encoder, dtype, &mut self.raw[..chunk.size as usize], base, out)
    }
}
