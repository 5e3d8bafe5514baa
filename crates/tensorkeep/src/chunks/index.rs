//! Which live packs may hold a chunk, or a difference from it. These are hints: only a pack's own index is trusted.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::schema::pack::PackIndex;
use crate::schema::summary;
use crate::storage::Storage;
use crate::util::error::{ErrorKind, Result};
use crate::util::id::{Digest, Id};
use crate::util::parallel::POLL;
use crate::util::waiting::{self, READS_IN_FLIGHT};
use crate::util::watch::Unwatched;

/// A summary is written only once at least this many live packs are missing from the last one.
const SUMMARY_INTERVAL: usize = 256;
/// The minimum for a remote store, where each of those packs costs a request.
const REMOTE_SUMMARY_INTERVAL: usize = 16;

/// For each pack, the first 8 bytes of each hash that its index mentions.
#[derive(Serialize, Deserialize)]
struct Stored {
    packs: BTreeMap<Id, ByteBuf>,
}

#[derive(Default)]
pub(crate) struct ChunkIndex {
    hints: BTreeSet<(u64, Id)>,
    indexed: HashSet<Id>,
    unsummarised: HashSet<Id>,
    has_tried_summary: bool,
    /// The catalog's generation and the length of its `arrivals` when a save last updated this index.
    pub seen: Option<(u64, usize)>,
}

impl ChunkIndex {
    /// Indexes the `live` packs, given with their sizes. Returns `false` if it paused to let the caller check for an
    /// interruption.
    pub fn update(&mut self, storage: &dyn Storage, live: &HashMap<Id, u64>) -> Result<bool> {
        let started = Instant::now();
        let unindexed: Vec<_> = live.iter().filter(|(pack, _)| !self.indexed.contains(pack)).collect();
        let read = |&(&pack, &size): &(&Id, &u64)| match PackIndex::read(storage, pack, size) {
            Err(error) if *error.kind() == ErrorKind::Interrupted => Err(error),
            // Stop during an outage, or each remaining pack would wait for the network again.
            Err(error) if storage.is_remote() && error.is_outage() => Err(error),
            // Whatever is wrong with one old pack must not stop a save.
            other => Ok((pack, other.ok())),
        };
        for batch in unindexed.chunks(if storage.is_remote() { 4 * READS_IN_FLIGHT } else { 1 }) {
            let found = match batch {
                [one] => vec![read(one)?],
                _ => waiting::par_map(&Unwatched, batch, read)?,
            };
            let known = self.indexed.len();
            for (pack, index) in found {
                if let Some(index) = index {
                    self.add(pack, index.mentioned());
                }
            }
            if self.indexed.len() > known && started.elapsed() > 4 * POLL {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the index covers many more packs than the `live` count.
    pub fn is_bloated(&self, live: usize) -> bool {
        self.indexed.len() > live + live / 4 + 64
    }

    /// Forgets packs that are gone, once there are many. `live` must hold every live pack.
    pub fn prune(&mut self, live: &HashMap<Id, u64>) {
        self.unsummarised.retain(|pack| live.contains_key(pack));
        if self.is_bloated(live.len()) {
            self.hints.retain(|(_, pack)| live.contains_key(pack));
            self.indexed.retain(|pack| live.contains_key(pack));
            self.seen = None;
        }
    }

    pub fn load_summary_once(&mut self, storage: &dyn Storage) {
        if std::mem::replace(&mut self.has_tried_summary, true) {
            return;
        }
        let Some(Stored { packs }) = summary::CHUNKS.newest(storage, Some) else { return };
        let hints = packs.iter().flat_map(|(pack, prefixes)| {
            prefixes.as_chunks().0.iter().map(|prefix| (u64::from_be_bytes(*prefix), *pack))
        });
        self.hints.append(&mut hints.collect());
        self.indexed.extend(packs.keys());
    }

    /// Removes the unindexed packs from `live` if there are more than `most` of them.
    pub fn limit(&self, live: &mut HashMap<Id, u64>, most: usize) {
        if live.len() > most && live.keys().filter(|pack| !self.indexed.contains(pack)).count() > most {
            live.retain(|pack, _| self.indexed.contains(pack));
        }
    }

    pub fn add<'a>(&mut self, pack: Id, hashes: impl Iterator<Item = &'a Digest>) {
        self.hints.extend(hashes.map(|hash| (hash.prefix(), pack)));
        self.indexed.insert(pack);
        self.unsummarised.insert(pack);
    }

    /// Whether the pack is indexed. It is not if it could not be read, or if another thread has pruned it.
    pub fn covers(&self, pack: &Id) -> bool {
        self.indexed.contains(pack)
    }

    /// The packs that may hold this chunk or a difference from it. Some may no longer be live.
    pub fn packs_with(&self, hash: Digest) -> impl Iterator<Item = Id> {
        self.hints.range((hash.prefix(), Id::MIN)..=(hash.prefix(), Id::MAX)).map(|(_, pack)| *pack)
    }

    /// Writes a summary if that would spare the next process many reads.
    pub fn summarise(&mut self, storage: &dyn Storage, entries: u64) -> Result<()> {
        let interval = if storage.is_remote() { REMOTE_SUMMARY_INTERVAL } else { SUMMARY_INTERVAL };
        if self.has_tried_summary && self.unsummarised.len() >= interval.max(self.indexed.len() / 64) {
            self.unsummarised.clear();
            let mut packs: BTreeMap<Id, ByteBuf> = BTreeMap::new();
            self.hints.iter().for_each(|(prefix, pack)| packs.entry(*pack).or_default().extend(prefix.to_be_bytes()));
            summary::CHUNKS.replace(storage, entries, &Stored { packs })?;
        }
        Ok(())
    }
}
