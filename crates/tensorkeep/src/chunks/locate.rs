//! The one way to find the stored copies of chunks, even while clean-up moves them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Context;
use super::decode::ChunkDecoder;
use super::pack_cache::OpenPack;
use crate::schema::layout::{self, PACKS};
use crate::schema::pack::StoredChunk;
use crate::util::error::{Error, Result, split_damage};
use crate::util::fail_point;
use crate::util::id::{Digest, Id};

/// The most searches for a chunk while its checkpoint's packs stay the same and clean-up keeps retiring others.
const MAX_SEARCHES: usize = 4;

/// The copies of each chunk in a set of packs.
#[derive(Default)]
pub(crate) struct Copies {
    packs: HashMap<Digest, Vec<Arc<OpenPack>>>,
    /// The first reason why one of the packs could not be read.
    pub unreadable: Option<Error>,
}

impl Copies {
    pub fn in_packs(context: &Context, packs: &[Id]) -> Result<Self> {
        Self::gather(context, packs, None)
    }

    /// The copies of the `wanted` chunks and of their bases, in every pack of the store.
    fn anywhere(context: &Context, mut wanted: HashSet<Digest>) -> Result<Self> {
        let all = layout::list_ids(&*context.storage, PACKS)?;
        let copies = Self::gather(context, &all, Some(&wanted))?;
        let rows = wanted.iter().flat_map(|&hash| copies.of(hash));
        let bases: Vec<Digest> = rows.filter_map(|(_, chunk)| Some(chunk.base?.hash)).collect();
        if bases.is_empty() {
            return Ok(copies);
        }
        wanted.extend(bases);
        Self::gather(context, &all, Some(&wanted))
    }

    /// A search for `only` some chunks spans the whole store, so it bypasses the pack cache.
    fn gather(context: &Context, packs: &[Id], only: Option<&HashSet<Digest>>) -> Result<Self> {
        let is_wanted = |hash: &Digest| only.is_none_or(|only| only.contains(hash));
        let open = |&name: &Id| {
            let opened = match only {
                None => context.packs().open(&*context.storage, name),
                Some(_) => OpenPack::read(&*context.storage, name).map(Arc::new),
            };
            split_damage(opened.map(|pack| pack.index.chunks.keys().any(is_wanted).then_some(pack)))
        };
        let mut copies = Self::default();
        for opened in context.each(packs, open)? {
            match opened {
                Ok(Some(pack)) => {
                    for hash in pack.index.chunks.keys().filter(|hash| is_wanted(hash)) {
                        copies.packs.entry(*hash).or_default().push(pack.clone());
                    }
                }
                Ok(None) => {}
                Err(damage) => _ = copies.unreadable.get_or_insert(damage),
            }
        }
        for (hash, packs) in copies.packs.iter_mut().filter(|(_, packs)| packs.len() > 1) {
            packs.sort_by_key(|pack| pack.index.chunks[hash].base.is_some());
        }
        Ok(copies)
    }

    /// Each pack with this chunk, and its row there. Self-contained copies come first.
    pub fn of(&self, hash: Digest) -> impl Iterator<Item = (&Arc<OpenPack>, StoredChunk)> {
        self.packs.get(&hash).into_iter().flatten().map(move |pack| (pack, pack.index.chunks[&hash]))
    }

    /// The packs to look into for the base of `chunk`, if it is a difference.
    pub fn bases_of(&self, chunk: &StoredChunk) -> impl Iterator<Item = Result<Arc<OpenPack>>> {
        chunk.base.into_iter().flat_map(|base| self.of(base.hash)).map(|(pack, _)| Ok(pack.clone()))
    }

    /// The first copy that matches its hash, in a self-contained stored form.
    pub fn read_valid(
        &self,
        context: &Context,
        hash: Digest,
        chunk_decoder: &mut ChunkDecoder,
    ) -> Result<Option<(StoredChunk, Vec<u8>)>> {
        let (storage, mut buffer) = (&*context.storage, Vec::new());
        for (pack, chunk) in self.of(hash) {
            let read = chunk.read(storage, pack.name, &mut buffer).and_then(|stored| {
                let expanded =
                    chunk_decoder.verify_and_expand(storage, (pack.name, &chunk, stored), self.bases_of(&chunk))?;
                Ok(expanded.unwrap_or_else(|| (chunk, stored.to_vec())))
            });
            if let Ok(valid) = split_damage(read)? {
                return Ok(Some(valid));
            }
        }
        Ok(None)
    }
}

/// Calls `take` with the copies in the packs that a checkpoint names now, and then with those in all packs.
///
/// `take` returns the chunks that it still lacks. The result is `true` once it lacks none, and `false` if the rest must
/// be damaged. The search fails if the checkpoint is dropped meanwhile.
pub(crate) fn search(
    context: &Context,
    checkpoint: Id,
    mut take: impl FnMut(&Copies) -> Result<HashSet<Digest>>,
) -> Result<bool> {
    let (mut searched_at, mut searched_in) = (None, Vec::new());
    loop {
        let (retirements, packs) = context.read(|catalog| {
            let content = catalog.resolve(&checkpoint.to_string())?.held_content()?;
            Ok(((catalog.generation, catalog.retired.len()), Vec::from_iter(content.packs.iter().copied())))
        })?;
        // A failed search proves damage only if clean-up moved nothing meanwhile. A busy store may never be that quiet,
        // so a few failed searches among the same packs count too.
        let nothing_has_moved = searched_at.replace(retirements) == Some(retirements);
        if nothing_has_moved
            || fail_point::is_off("follow-moved-chunks")
            || searched_in.iter().filter(|&earlier| *earlier == packs).count() >= MAX_SEARCHES
        {
            return Ok(false);
        }
        let lacking = take(&Copies::in_packs(context, &packs)?)?;
        if lacking.is_empty() || take(&Copies::anywhere(context, lacking)?)?.is_empty() {
            return Ok(true);
        }
        searched_in.push(packs);
    }
}

pub(crate) fn in_no_pack() -> Error {
    Error::damaged("a chunk is in no pack")
}
