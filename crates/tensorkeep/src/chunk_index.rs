//! Which live packs may hold a chunk. These are hints: only a pack's own index is believed.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::id::{Digest, Id};
use crate::pack::PackIndex;
use crate::parallel::POLL;
use crate::storage::Storage;
use crate::summary;

/// A summary is written once this many live packs, at the least, are in none.
const SUMMARY_INTERVAL: usize = 256;

/// For each pack, the first 8 bytes of each of its chunks' hashes.
#[derive(Serialize, Deserialize)]
struct Stored {
    packs: BTreeMap<Id, ByteBuf>,
}

#[derive(Default)]
pub(crate) struct ChunkIndex {
    hints: BTreeSet<(u64, Id)>,
    indexed: HashSet<Id>,
    unsummarised: HashSet<Id>,
    /// Live packs whose index could not be read.
    pub unreadable: HashSet<Id>,
}

impl ChunkIndex {
    /// Brings the index up to the `live` packs, given with their sizes. Returns `false` if it stopped half-way,
    /// so that the caller can look for an interruption.
    pub fn update(&mut self, storage: &dyn Storage, live: &HashMap<Id, u64>) -> bool {
        let started = Instant::now();
        self.begin_with_summary(storage, live);
        self.unreadable.clear();
        for (&pack, &size) in live {
            if self.indexed.contains(&pack) {
                continue;
            }
            match PackIndex::read(storage, pack, size) {
                Ok(index) => {
                    self.add(pack, index.chunks.keys());
                    if started.elapsed() > 4 * POLL {
                        return false;
                    }
                }
                // Whatever is wrong with one old pack must not stop a save.
                Err(_) => _ = self.unreadable.insert(pack),
            }
        }
        self.unsummarised.retain(|pack| live.contains_key(pack));
        if self.indexed.len() > live.len() + live.len() / 4 + 64 {
            self.hints.retain(|(_, pack)| live.contains_key(pack));
            self.indexed.retain(|pack| live.contains_key(pack));
        }
        true
    }

    fn begin_with_summary(&mut self, storage: &dyn Storage, live: &HashMap<Id, u64>) {
        if self.indexed.is_empty() && !live.is_empty() {
            let stored = summary::CHUNKS.newest(storage, |_: &Stored| true);
            for (pack, prefixes) in stored.into_iter().flat_map(|stored| stored.packs) {
                self.insert(pack, prefixes.as_chunks().0.iter().map(|prefix| u64::from_be_bytes(*prefix)));
            }
        }
    }

    /// Leaves in `live` only the packs that are indexed already, if more than `most` are not.
    pub fn limit(&mut self, storage: &dyn Storage, live: &mut HashMap<Id, u64>, most: usize) {
        if live.len() > most {
            self.begin_with_summary(storage, live);
            if live.keys().filter(|pack| !self.indexed.contains(pack)).count() > most {
                live.retain(|pack, _| self.indexed.contains(pack));
            }
        }
    }

    pub fn add<'a>(&mut self, pack: Id, hashes: impl Iterator<Item = &'a Digest>) {
        self.insert(pack, hashes.map(Digest::prefix));
        self.unsummarised.insert(pack);
    }

    fn insert(&mut self, pack: Id, prefixes: impl Iterator<Item = u64>) {
        self.hints.extend(prefixes.map(|prefix| (prefix, pack)));
        self.indexed.insert(pack);
    }

    /// May include packs that are no longer live.
    pub fn packs_with(&self, hash: Digest) -> impl Iterator<Item = Id> {
        self.hints.range((hash.prefix(), Id::MIN)..=(hash.prefix(), Id::MAX)).map(|(_, pack)| *pack)
    }

    /// Writes a summary if that would spare the next process many reads.
    pub fn summarise(&mut self, storage: &dyn Storage, entries: u64) {
        if self.unsummarised.len() >= SUMMARY_INTERVAL.max(self.indexed.len() / 64) {
            self.unsummarised.clear();
            let mut packs: BTreeMap<Id, ByteBuf> = BTreeMap::new();
            self.hints.iter().for_each(|(prefix, pack)| packs.entry(*pack).or_default().extend(prefix.to_be_bytes()));
            let _ = summary::CHUNKS.replace(storage, entries, &Stored { packs });
        }
    }
}
