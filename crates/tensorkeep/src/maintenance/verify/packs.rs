//! Reads and checks every chunk of every pack.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use crate::chunks::Context;
use crate::chunks::decode::{ChunkDecoder, opened};
use crate::chunks::pack_cache::OpenPack;
use crate::schema::layout::{self, PACKS};
use crate::schema::pack::{self, PackRef, ReadAhead, StoredChunk};
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::{Digest, Id};
use crate::util::parallel::{Task, threads_for};
use crate::util::process::lock;

#[derive(Default)]
pub(crate) struct CheckedPacks {
    /// The packs with a valid, self-contained copy of each chunk.
    pub valid: HashMap<Digest, Vec<PackRef>>,
    /// The packs with a valid difference for each chunk, and the hash of its base.
    pub differences: HashMap<Digest, Vec<(PackRef, Digest)>>,
    /// Packs whose differences are checked once all bases are known.
    postponed: Vec<OpenPack>,
    pub faults: Vec<(Id, Error)>,
}

/// Goes on until no live pack is unchecked, since clean-up may move chunks while this runs.
pub(crate) fn check_packs(context: &Context) -> Result<CheckedPacks> {
    let storage = &*context.storage;
    let (packs, mut seen) = (Mutex::new(CheckedPacks::default()), HashSet::new());
    let mut names: BTreeSet<Id> = layout::list_ids(storage, PACKS)?.into_iter().collect();
    let mut retirements = None;
    loop {
        let (now, total) = context.read(|catalog| {
            names.extend(catalog.packs.keys());
            names.retain(|name| seen.insert(*name));
            let total = names.iter().filter_map(|name| catalog.packs.get(name)).map(|pack| pack.size).sum();
            Ok((catalog.retired.len(), total))
        })?;
        if retirements.replace(now) == Some(now) || names.is_empty() {
            let mut packs = std::mem::take(&mut *lock(&packs));
            packs.faults.sort_by_key(|(pack, _)| *pack);
            packs.faults.dedup_by_key(|(pack, _)| *pack);
            return Ok(packs);
        }
        let checker = |_| Checker { context, packs: &packs, chunk_decoder: ChunkDecoder::default() };
        let mut workers: Vec<_> = (0..context.readers(threads_for(total, 8 << 20))).map(checker).collect();
        let task = Task::new(&*context.watcher, "verifying", total);
        task.run(&mut workers, std::mem::take(&mut names).into_iter(), Checker::check_pack)?;
        let postponed = std::mem::take(&mut lock(&packs).postponed);
        task.run(&mut workers, postponed.iter(), Checker::check_differences)?;
    }
}

struct Checker<'a> {
    context: &'a Context,
    packs: &'a Mutex<CheckedPacks>,
    chunk_decoder: ChunkDecoder,
}

impl Checker<'_> {
    /// Checks everything in a pack except its differences.
    fn check_pack(&mut self, name: Id) -> Result<u64> {
        let storage = &*self.context.storage;
        self.context.packs().forget(name);
        let pack = match split_damage(OpenPack::read(storage, name))? {
            Ok(pack) => pack,
            Err(damage) => {
                lock(self.packs).faults.push((name, damage));
                return Ok(0);
            }
        };
        let (differences, others): (Vec<_>, Vec<_>) = pack.index.in_order().into_iter().partition(is_difference);
        let fault = self.check_chunks(&pack, &others)?.or(split_damage(pack::check_header(storage, name))?.err());
        let done = pack.size().saturating_sub(length_of(&differences));
        let mut packs = lock(self.packs);
        packs.faults.extend(fault.map(|fault| (name, fault)));
        if !differences.is_empty() {
            packs.postponed.push(pack);
        }
        Ok(done)
    }

    fn check_differences(&mut self, pack: &OpenPack) -> Result<u64> {
        let differences: Vec<_> = pack.index.in_order().into_iter().filter(is_difference).collect();
        let fault = self.check_chunks(pack, &differences)?;
        lock(self.packs).faults.extend(fault.map(|fault| (pack.name, fault)));
        Ok(length_of(&differences))
    }

    /// Returns the first fault.
    fn check_chunks(&mut self, pack: &OpenPack, chunks: &[StoredChunk]) -> Result<Option<Error>> {
        let (mut fault, here) = (None, PackRef { name: pack.name, size: pack.size() });
        let mut ahead = ReadAhead::new(&*self.context.storage, pack.name);
        for (number, chunk) in chunks.iter().enumerate() {
            let stored = ahead.first_of(&chunks[number..]);
            let checked = split_damage(stored.and_then(|stored| self.verify_hash(pack.name, chunk, stored)))?;
            let mut packs = lock(self.packs);
            match (checked, chunk.base) {
                (Err(damage), _) => _ = fault.get_or_insert(damage),
                (Ok(()), None) => packs.valid.entry(chunk.hash).or_insert_with(|| Vec::with_capacity(1)).push(here),
                (Ok(()), Some(base)) => packs.differences.entry(chunk.hash).or_default().push((here, base.hash)),
            }
        }
        Ok(fault)
    }

    fn verify_hash(&mut self, pack: Id, chunk: &StoredChunk, stored: &[u8]) -> Result<()> {
        if let Some(base) = chunk.base {
            let locations = lock(self.packs).valid.get(&base.hash).cloned().unwrap_or_default();
            let locations = opened(self.context, locations.into_iter().map(|location| location.name));
            // A base that is bad, or that clean-up has just moved, is no fault of this pack.
            if split_damage(self.chunk_decoder.read_base(&*self.context.storage, base.hash, locations))?.is_err() {
                return Ok(());
            }
        }
        self.chunk_decoder.verify_hash(pack, chunk, stored)
    }
}

fn is_difference(chunk: &StoredChunk) -> bool {
    chunk.base.is_some()
}

fn length_of(chunks: &[StoredChunk]) -> u64 {
    chunks.iter().map(|chunk| u64::from(chunk.length)).sum()
}

impl CheckedPacks {
    pub fn differences_of(&self, hash: &Digest) -> &[(PackRef, Digest)] {
        self.differences.get(hash).map_or(&[], Vec::as_slice)
    }

    pub fn is_readable(&self, hash: &Digest) -> bool {
        self.valid.contains_key(hash) || self.differences_of(hash).iter().any(|(_, base)| self.valid.contains_key(base))
    }

    /// The packs with a valid copy of a chunk in any form, self-contained ones first.
    pub fn holders(&self, hash: &Digest) -> impl Iterator<Item = PackRef> {
        let self_contained = self.valid.get(hash).into_iter().flatten();
        self_contained.chain(self.differences_of(hash).iter().map(|(pack, _)| pack)).copied()
    }
}
