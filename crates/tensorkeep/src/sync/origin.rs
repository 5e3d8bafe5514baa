//! Reads a checkpoint's manifests and chunks at the source, as they are stored, and checks every byte.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::catalog::Content;
use crate::codec::grow;
use crate::context::Context;
use crate::error::{Error, Result, split_damage};
use crate::id::{Digest, Id};
use crate::layout::{self, PACKS};
use crate::manifest::Manifest;
use crate::pack::{self, StoredChunk};
use crate::unpack::{Unpacker, opened};
use crate::watch::Unwatched;

/// Chunks that lie side by side are fetched together, up to this many bytes.
const READ_SIZE: u64 = 8 << 20;

/// How often to search for a chunk while clean-up keeps moving things.
const SEARCHES: usize = 8;

pub(super) struct Origin {
    context: Context,
    id: Id,
    /// In their stored form.
    pub manifests: Vec<Vec<u8>>,
    pub chunks: HashSet<Digest>,
}

/// One stored copy of a chunk.
#[derive(Clone, Copy)]
pub(super) struct Located {
    pub pack: Id,
    pub chunk: StoredChunk,
    /// If it is a difference, a pack with its base.
    base_in: Option<Id>,
}

#[derive(Default)]
pub(super) struct Scratch {
    unpacker: Unpacker,
    stored: Vec<u8>,
}

impl Origin {
    pub fn open(context: &Context, id: Id) -> Result<Self> {
        // Workers read too, and a watcher is only for the calling thread.
        let context = context.watched(Arc::new(Unwatched));
        let mut origin = Self { context, id, manifests: Vec::new(), chunks: HashSet::new() };
        for manifest in &origin.content()?.0.manifests {
            // It is no damage if the checkpoint was dropped just now.
            let (manifest, sealed) = Manifest::read_sealed(&*origin.context.storage, manifest)
                .or_else(|error| origin.content().and(Err(error)))?;
            origin.chunks.extend(manifest.chunks().map(|(_, hash)| hash));
            origin.manifests.push(sealed);
        }
        Ok(origin)
    }

    /// Where it is now, and a mark that changes with every clean-up.
    fn content(&self) -> Result<(Arc<Content>, (u64, usize))> {
        self.context.read(|catalog| {
            let content = catalog.resolve(&self.id.to_string())?.held_content()?;
            Ok((content.clone(), (catalog.doubts, catalog.retired.len())))
        })
    }

    /// A copy of each of these chunks, in the order in which they lie.
    pub fn locate(&self, wanted: &HashSet<Digest>) -> Result<Vec<Located>> {
        let mut found = HashMap::new();
        self.search(wanted, |copies| {
            copies.into_iter().for_each(|copy| _ = found.entry(copy.chunk.hash).or_insert(copy));
            Ok((found.len() == wanted.len()).then_some(()))
        })?;
        let mut found: Vec<_> = found.into_values().collect();
        found.sort_by_key(|copy| (copy.pack, copy.chunk.offset));
        Ok(found)
    }

    /// Passes each chunk to `take` in a sound, self-contained stored form. All that leaves a store goes through here.
    pub fn read(
        &self,
        mut chunks: &[Located],
        scratch: &mut Scratch,
        mut take: impl FnMut(StoredChunk, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (storage, Scratch { unpacker, stored }) = (&*self.context.storage, scratch);
        let mut check = |Located { pack, chunk, base_in }: &Located, stored: &[u8]| {
            chunk.check(*pack, stored)?;
            unpacker.detach(storage, (*pack, chunk, stored), opened(&self.context, *base_in))
        };
        while let Some(first) = chunks.first() {
            let start = first.chunk.offset;
            let continues = |pair: &&[Located]| {
                let (before, Located { pack, chunk, .. }) = (pair[0].chunk, pair[1]);
                pack == first.pack && before.end() == chunk.offset && chunk.end() - start <= READ_SIZE
            };
            let span;
            (span, chunks) = chunks.split_at(1 + chunks.windows(2).take_while(continues).count());
            let bytes = grow(stored, span.iter().map(|copy| copy.chunk.length as usize).sum())?;
            let read = split_damage(pack::read_exactly(storage, first.pack, start, bytes))?;
            for copy @ Located { chunk, .. } in span {
                let bytes = &bytes[(chunk.offset - start) as usize..][..chunk.length as usize];
                let damage = match split_damage(read.clone().and_then(|()| check(copy, bytes)))? {
                    Ok(whole) => {
                        let (chunk, bytes) = whole.as_ref().map_or((chunk, bytes), |(chunk, bytes)| (chunk, bytes));
                        take(*chunk, bytes)?;
                        continue;
                    }
                    Err(damage) => damage,
                };
                let other = self.search(&HashSet::from([chunk.hash]), |copies| {
                    let mut buffer = Vec::new();
                    for copy @ Located { pack, chunk, .. } in &copies {
                        let read = chunk.read(storage, *pack, &mut buffer);
                        let whole = |bytes| Ok(check(copy, bytes)?.unwrap_or_else(|| (*chunk, bytes.to_vec())));
                        if let Ok(whole) = split_damage(read.and_then(whole))? {
                            return Ok(Some(whole));
                        }
                    }
                    Ok(None)
                });
                let (chunk, bytes) = split_damage(other)?.map_err(|_| damage)?;
                take(chunk, &bytes)?;
            }
        }
        Ok(())
    }

    /// Offers the copies in the packs that the checkpoint names now, and then those in all packs, until `accept` is content.
    fn search<T>(
        &self,
        wanted: &HashSet<Digest>,
        mut accept: impl FnMut(Vec<Located>) -> Result<Option<T>>,
    ) -> Result<T> {
        let (storage, mut damage, mut searched_at) = (&*self.context.storage, None, None);
        let mut copies_in = |packs: Vec<Id>| {
            let (mut copies, mut differences, mut readable) = (Vec::new(), Vec::new(), Vec::new());
            for pack in packs {
                match split_damage(self.context.packs().open(storage, pack))? {
                    Ok(open) => readable.push(open),
                    Err(error) => _ = damage.get_or_insert(error),
                }
            }
            for open in &readable {
                for &chunk in open.index.chunks.values().filter(|chunk| wanted.contains(&chunk.hash)) {
                    let located = |base_in| Located { pack: open.name, chunk, base_in };
                    let Some(base) = chunk.base else {
                        copies.push(located(None));
                        continue;
                    };
                    let bases = readable.iter().filter(|other| other.index.self_contained(base.hash).is_some());
                    differences.extend(bases.map(|other| located(Some(other.name))));
                }
            }
            copies.append(&mut differences);
            Ok::<_, Error>(copies)
        };
        for _ in 0..SEARCHES {
            let (content, clean_ups) = self.content()?;
            if searched_at.replace(clean_ups) == Some(clean_ups) {
                break;
            }
            if let Some(found) = accept(copies_in(content.packs.iter().copied().collect())?)? {
                return Ok(found);
            }
            if let Some(found) = accept(copies_in(layout::list_ids(storage, PACKS)?)?)? {
                return Ok(found);
            }
        }
        Err(damage.unwrap_or_else(|| Error::damaged("a chunk is in no pack")))
    }
}
