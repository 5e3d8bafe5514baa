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
use crate::unpack::{Unpacker, opened};
use crate::verify::Packs;

pub(super) struct Rescue<'a> {
    context: &'a Context,
    mirror: Option<&'a Context>,
    mirror_is_indexed: bool,
    /// `None` in a dry run.
    uploads: Option<&'a Uploads<'a>>,
    unpacker: Unpacker,
    pack: Option<PackWriter>,
    copied: HashSet<Digest>,
    homes: HashMap<Digest, PackRef>,
}

impl<'a> Rescue<'a> {
    pub fn new(context: &'a Context, mirror: Option<&'a Context>, uploads: Option<&'a Uploads<'a>>) -> Self {
        let (unpacker, copied, homes) = Default::default();
        Self { context, mirror, mirror_is_indexed: false, uploads, unpacker, pack: None, copied, homes }
    }

    /// Copies a chunk out of one of these packs, or else out of the mirror. Returns `false` if no copy is sound.
    pub fn copy_chunk(&mut self, hash: Digest, packs: &Packs) -> Result<bool> {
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
        let (storage, mut buffer) = (&*store.storage, Vec::new());
        for pack in opened(store, holders(hash)) {
            let pack = pack?;
            let Some(chunk) = pack.index.chunks.get(&hash) else { continue };
            let Ok(stored) = split_damage(chunk.read(storage, pack.name, &mut buffer))? else { continue };
            let bases = opened(store, chunk.base.into_iter().flat_map(|base| holders(base.hash)));
            match split_damage(self.unpacker.detach(storage, (pack.name, chunk, stored), bases))? {
                Ok(Some((whole, stored))) => return self.add(&whole, &stored).map(|()| true),
                Ok(None) => return self.add(chunk, stored).map(|()| true),
                Err(_) => {}
            }
        }
        Ok(false)
    }

    fn add(&mut self, chunk: &StoredChunk, stored: &[u8]) -> Result<()> {
        self.copied.insert(chunk.hash);
        let Some(uploads) = self.uploads else { return Ok(()) };
        let pack = match &mut self.pack {
            Some(pack) => pack,
            none => none.insert(uploads.begin_pack()?),
        };
        pack.add(*chunk, stored)?;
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
