//! Gets valid chunks and manifests from wherever they are, a mirror included, and stores them under new names.

use std::collections::{HashMap, HashSet};

use crate::chunks::decode::ChunkDecoder;
use crate::chunks::locate::Copies;
use crate::chunks::{Context, PackSink, Uploads};
use crate::maintenance::verify::CheckedPacks;
use crate::schema::layout::manifest_key;
use crate::schema::manifest::ManifestRef;
use crate::schema::pack::PackRef;
use crate::schema::record::Record;
use crate::util::error::Result;
use crate::util::id::{Digest, Id};

pub(super) struct Rescue<'a> {
    context: &'a Context,
    mirror: Option<&'a Context>,
    mirror_is_indexed: bool,
    /// `None` in a dry run.
    uploads: Option<&'a Uploads>,
    chunk_decoder: ChunkDecoder,
    sink: Option<PackSink<'a>>,
    copied: HashSet<Digest>,
}

impl<'a> Rescue<'a> {
    pub fn new(context: &'a Context, mirror: Option<&'a Context>, uploads: Option<&'a Uploads>) -> Self {
        let (chunk_decoder, copied, sink) = (ChunkDecoder::default(), HashSet::new(), uploads.map(PackSink::new));
        Self { context, mirror, mirror_is_indexed: false, uploads, chunk_decoder, sink, copied }
    }

    /// Copies a chunk out of one of these packs, or else out of the mirror. Returns `false` if no copy is valid.
    pub fn copy_chunk(&mut self, hash: Digest, packs: &CheckedPacks) -> Result<bool> {
        self.context.check_interrupt()?;
        let holders = |hash| packs.holders(&hash).map(|pack| pack.name).collect();
        if self.copied.contains(&hash) || self.copy_from(self.context, hash, holders)? {
            return Ok(true);
        }
        let Some(mirror) = self.mirror else { return Ok(false) };
        if !std::mem::replace(&mut self.mirror_is_indexed, true) {
            let live =
                mirror.read(|catalog| Ok(catalog.packs.iter().map(|(name, pack)| (*name, pack.size)).collect()))?;
            mirror.update_index(&live)?;
        }
        self.copy_from(mirror, hash, |hash| mirror.index().packs_with(hash).collect())
    }

    fn copy_from(&mut self, store: &Context, hash: Digest, holders: impl Fn(Digest) -> Vec<Id>) -> Result<bool> {
        let mut packs = holders(hash);
        let bases = Copies::in_packs(store, &packs)?.of(hash).filter_map(|(_, chunk)| chunk.base).collect::<Vec<_>>();
        packs.extend(bases.iter().flat_map(|base| holders(base.hash)));
        let Some((chunk, stored)) =
            Copies::in_packs(store, &packs)?.read_valid(store, hash, &mut self.chunk_decoder)?
        else {
            return Ok(false);
        };
        self.copied.insert(hash);
        if let Some(sink) = &mut self.sink {
            sink.add(chunk, &stored)?;
        }
        Ok(true)
    }

    /// Returns the new pack of each chunk that was copied.
    pub fn finish(self) -> Result<HashMap<Digest, PackRef>> {
        let written = self.sink.map(PackSink::close).transpose()?.unwrap_or_default();
        Ok(written.iter().flat_map(|written| written.hashes.iter().map(|hash| (*hash, written.pack))).collect())
    }

    pub fn write_manifest(&self, bytes: &[u8]) -> Result<ManifestRef> {
        self.uploads.map_or_else(|| ManifestRef::of(bytes), |uploads| uploads.write_manifest(bytes))
    }

    /// Finds a manifest with this hash in the mirror, trying that of the checkpoint `id` first.
    pub fn manifest_in_mirror(&self, id: Id, hash: Digest) -> Result<Option<Vec<u8>>> {
        let Some(mirror) = self.mirror else { return Ok(None) };
        let mut found: Vec<_> = mirror.read(|catalog| {
            let manifests = catalog.held().flat_map(|(saved, content)| {
                content.manifests.iter().filter(|one| one.hash == hash).map(|one| (saved.record.id != id, one.name))
            });
            Ok(manifests.collect())
        })?;
        found.sort_unstable();
        for (_, name) in found {
            if let Some(bytes) = mirror.storage.read(&manifest_key(name))?.filter(|bytes| Digest::of(bytes) == hash) {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// The mirror's record for this manifest, if exactly one checkpoint there has it alone and is unknown to the store.
    pub fn record_in_mirror(&self, hash: Digest) -> Result<Option<Record>> {
        let Some(mirror) = self.mirror else { return Ok(None) };
        let mut records: Vec<Record> = mirror.read(|catalog| {
            let same = catalog.held().filter(|(_, content)| matches!(content.manifests[..], [one] if one.hash == hash));
            Ok(same.map(|(saved, _)| saved.record.clone()).collect())
        })?;
        self.context.peek(|catalog| records.retain(|record| !catalog.checkpoints.contains_key(&record.id)));
        Ok(records.pop().filter(|_| records.is_empty()))
    }
}
