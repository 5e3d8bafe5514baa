//! Gets sound chunks and manifests from wherever they are, a mirror included, and stores them under new names.

use std::collections::{HashMap, HashSet};

use crate::context::Context;
use crate::error::{Result, split_damage};
use crate::id::{Digest, Id};
use crate::layout::manifest_key;
use crate::manifest::ManifestRef;
use crate::pack::{PackRef, PackWriter, StoredChunk, WrittenPack};
use crate::record::Record;
use crate::save::Uploads;
use crate::verify::Checker;

pub(super) struct Rescue<'a> {
    context: &'a Context,
    mirror: Option<&'a Context>,
    mirror_is_indexed: bool,
    /// `None` in a dry run.
    uploads: Option<&'a Uploads<'a>>,
    checker: Checker,
    /// Begins with the stored bytes of the chunk that was checked last.
    stored: Vec<u8>,
    pack: Option<PackWriter>,
    copied: HashSet<Digest>,
    homes: HashMap<Digest, PackRef>,
}

impl<'a> Rescue<'a> {
    pub fn new(context: &'a Context, mirror: Option<&'a Context>, uploads: Option<&'a Uploads<'a>>) -> Self {
        let (checker, stored, copied, homes) = Default::default();
        Self { context, mirror, mirror_is_indexed: false, uploads, checker, stored, pack: None, copied, homes }
    }

    /// Copies a chunk out of one of these packs, or else out of the mirror. Returns `false` if no copy is sound.
    pub fn copy_chunk(&mut self, hash: Digest, packs: &[PackRef]) -> Result<bool> {
        self.context.check_interrupt()?;
        if self.copied.contains(&hash) || self.copy_from(self.context, hash, packs.iter().map(|pack| pack.name))? {
            return Ok(true);
        }
        let Some(mirror) = self.mirror else { return Ok(false) };
        if !std::mem::replace(&mut self.mirror_is_indexed, true) {
            let live =
                mirror.read(|catalog| Ok(catalog.packs.iter().map(|(name, pack)| (*name, pack.size)).collect()))?;
            mirror.update_index(&live)?;
        }
        let hinted: Vec<Id> = mirror.index().packs_with(hash).collect();
        self.copy_from(mirror, hash, hinted.into_iter())
    }

    fn copy_from(&mut self, store: &Context, hash: Digest, packs: impl Iterator<Item = Id>) -> Result<bool> {
        for name in packs {
            let Ok(pack) = split_damage(store.packs().open(&*store.storage, name))? else { continue };
            if let Some(chunk) = pack.index.chunks.get(&hash)
                && let Ok(stored) = split_damage(chunk.read(&*store.storage, name, &mut self.stored))?
                && split_damage(self.checker.check_chunk(name, chunk, stored))?.is_ok()
            {
                self.add(chunk)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stores the chunk that was checked last.
    fn add(&mut self, chunk: &StoredChunk) -> Result<()> {
        self.copied.insert(chunk.hash);
        let Some(uploads) = self.uploads else { return Ok(()) };
        let pack = match &mut self.pack {
            Some(pack) => pack,
            none => none.insert(uploads.begin_pack()?),
        };
        pack.add(*chunk, &self.stored[..chunk.length as usize])?;
        if pack.is_full() { self.close_pack() } else { Ok(()) }
    }

    fn close_pack(&mut self) -> Result<()> {
        let Some(writer) = self.pack.take() else { return Ok(()) };
        let WrittenPack { pack, upload, hashes } = writer.close()?;
        self.homes.extend(hashes.into_iter().map(|hash| (hash, pack)));
        upload.finish()
    }

    /// Returns the new pack of each chunk that was copied.
    pub fn finish(mut self) -> Result<HashMap<Digest, PackRef>> {
        self.close_pack().map(|()| self.homes)
    }

    pub fn write_manifest(&self, bytes: &[u8]) -> Result<ManifestRef> {
        let name = Id::random()?;
        if let Some(uploads) = self.uploads {
            let mut upload = uploads.begin(manifest_key(name))?;
            upload.append(bytes)?;
            upload.finish()?;
        }
        Ok(ManifestRef { name, size: bytes.len() as u64, hash: Digest::of(bytes) })
    }

    /// The bytes with this hash, which the mirror has for the checkpoint `id` or else for any other.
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

    /// The record of the mirror's one checkpoint with just this manifest that the store does not know.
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
