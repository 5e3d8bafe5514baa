//! Writes the copy of one pack in which some chunks become differences, or cease to be.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::chunks::decode::{ChunkDecoder, hinted_packs, opened};
use crate::chunks::pack_cache::OpenPack;
use crate::chunks::{Context, PackSink, Uploads};
use crate::codec::{DIFFERENCE, Encoder};
use crate::schema::pack::{Base, PackRef, ReadAhead, StoredChunk};
use crate::tree::Dtype;
use crate::util::error::{Error, Result};
use crate::util::id::{Digest, Id};

/// What naming a base adds to a row of the index, at most.
const ROW_GROWTH: u32 = 64;

/// A difference is slower to read, so it must save more than the chunk's stored size divided by this.
const MIN_GAIN: u32 = 32;

/// The form that a chunk is to take.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// The chunk becomes a difference only if that saves enough.
    Difference {
        base: Digest,
        dtype: Dtype,
    },
    SelfContained,
}

pub(crate) struct Job {
    pub pack: Arc<OpenPack>,
    /// The chunks that are to change form. The others are copied as they are.
    pub forms: HashMap<Digest, Form>,
}

/// Durable packs that hold every chunk of an old one.
pub(super) struct Replacement {
    pub old: PackRef,
    /// This is empty in a dry run.
    pub new: Vec<PackRef>,
    /// The packs with the bases of the new differences.
    pub bases: BTreeMap<Id, PackRef>,
    /// The size of the new packs. In a dry run it is an estimate.
    pub size: u64,
    pub recoded: u64,
    /// The uploads stay open, so that clean-up tries to spare the new packs.
    _uploads: Option<Uploads>,
}

pub(super) struct Recoder<'a> {
    context: &'a Context,
    /// The packs in which to look for bases, with their sizes.
    live: &'a HashMap<Id, u64>,
    dry_run: bool,
    chunk_decoder: ChunkDecoder,
    encoder: Encoder,
    /// The stored bytes of the chunk that was recoded last.
    recoded: Vec<u8>,
}

impl<'a> Recoder<'a> {
    pub fn new(context: &'a Context, live: &'a HashMap<Id, u64>, dry_run: bool) -> Result<Self> {
        let (chunk_decoder, encoder) = (ChunkDecoder::default(), Encoder::new()?);
        Ok(Self { context, live, dry_run, chunk_decoder, encoder, recoded: Vec::new() })
    }

    /// Returns `None` if no chunk changes its form.
    pub fn recode(&mut self, Job { pack, forms }: &Job) -> Result<Option<Replacement>> {
        let storage = &*self.context.storage;
        let (old, mut uploads) = (PackRef { name: pack.name, size: pack.size() }, Uploads::new(self.context));
        let mut copy =
            Replacement { old, new: Vec::new(), bases: BTreeMap::new(), size: old.size, recoded: 0, _uploads: None };
        let (chunks, mut ahead) = (pack.index.in_order(), ReadAhead::new(storage, pack.name));
        let mut sink = PackSink::new(&uploads);
        for (number, chunk) in chunks.iter().enumerate() {
            let stored = ahead.first_of(&chunks[number..])?;
            let recoded = match forms.get(&chunk.hash) {
                Some(&Form::Difference { base, dtype }) => self.subtract(chunk, stored, base, dtype, &mut copy)?,
                Some(Form::SelfContained) => self.expand(pack.name, chunk, stored)?,
                None => None,
            };
            copy.recoded += u64::from(recoded.is_some());
            // Nothing is written until it is clear that something changes.
            if self.dry_run || copy.recoded == 0 {
                continue;
            }
            if copy.recoded == 1 && recoded.is_some() {
                let mut earlier = ReadAhead::new(storage, pack.name);
                for before in 0..number {
                    sink.add(chunks[before], earlier.first_of(&chunks[before..number])?)?;
                }
            }
            let (row, stored) = recoded.map_or((*chunk, stored), |row| (row, &self.recoded));
            sink.add(row, stored)?;
        }
        if copy.recoded > 0 && !self.dry_run {
            copy.new = sink.close()?.into_iter().map(|written| written.pack).collect();
            copy.size = copy.new.iter().map(|pack| pack.size).sum();
            if !uploads.publish()?.is_empty() {
                return Ok(None);
            }
            copy._uploads = Some(uploads);
        }
        Ok((copy.recoded > 0).then_some(copy))
    }

    fn read_base(&mut self, hash: Digest) -> Result<PackRef> {
        let packs = opened(self.context, hinted_packs(self.context, self.live, hash));
        let name = self.chunk_decoder.read_base(&*self.context.storage, hash, packs)?;
        Ok(PackRef { name, size: self.live[&name] })
    }

    fn subtract(
        &mut self,
        chunk: &StoredChunk,
        stored: &[u8],
        base: Digest,
        dtype: Dtype,
        copy: &mut Replacement,
    ) -> Result<Option<StoredChunk>> {
        let location = self.read_base(base)?;
        self.chunk_decoder.verify_hash(copy.old.name, chunk, stored)?;
        self.chunk_decoder.subtract(&mut self.encoder, dtype, chunk, &mut self.recoded)?;
        let saves = chunk.length.saturating_sub(self.recoded.len() as u32 + ROW_GROWTH);
        if saves <= chunk.length / MIN_GAIN {
            return Ok(None);
        }
        let row = StoredChunk::new(chunk.hash, chunk.size as usize, DIFFERENCE, &self.recoded);
        let row = StoredChunk { base: Some(Base { hash: base, saves }), ..row };
        // The self-contained copy is about to be deleted, so first check that the difference decodes correctly.
        self.chunk_decoder
            .verify_hash(copy.old.name, &row, &self.recoded)
            .map_err(|error| Error::internal(error.message()))?;
        copy.bases.insert(location.name, location);
        copy.size = copy.size.saturating_sub(saves.into());
        Ok(Some(row))
    }

    fn expand(&mut self, pack: Id, chunk: &StoredChunk, stored: &[u8]) -> Result<Option<StoredChunk>> {
        let bases = chunk.base.into_iter().flat_map(|base| hinted_packs(self.context, self.live, base.hash));
        let bases = opened(self.context, bases);
        let expanded = self.chunk_decoder.verify_and_expand(&*self.context.storage, (pack, chunk, stored), bases)?;
        let Some((row, bytes)) = expanded else { return Ok(None) };
        self.recoded = bytes;
        Ok(Some(row))
    }
}
