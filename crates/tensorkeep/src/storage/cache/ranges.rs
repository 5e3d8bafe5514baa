//! Caches ranges of remote packs in the download directory. They cannot go stale, since a pack never changes.
//!
//! A file holds the chunks that start in one range of a pack, each at its offset, with holes for those not yet fetched.
//! Nothing is synced or trusted. A hole or a torn write fails the chunk's checksum, and the chunk is fetched again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Cache, Slot};
use crate::util::environment::cache_root;
use crate::util::error::Result;
use crate::util::id::{Digest, Id};
use crate::util::parallel::POLL;
use crate::util::system::FileExt;
use crate::util::waiting;
use crate::util::watch::Watcher;

/// The size of a range. One request of a load fetches only chunks that start in the same range.
pub(crate) const RANGE_SIZE: u64 = 8 << 20;

/// How long to wait for another process that is fetching the same range, and may be suspended.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct RangeCache {
    cache: Cache,
    may_add: bool,
    untrimmed: AtomicU64,
}

/// One range, which no other process fetches until this is dropped.
pub(crate) struct CachedRange<'a> {
    ranges: &'a RangeCache,
    slot: Slot,
}

impl RangeCache {
    /// Opens the cache for a load of `bytes`. A load larger than the cache adds nothing, since it would evict all else.
    pub fn open(bytes: u64) -> Result<Option<Self>> {
        let cache = cache_root().map(|_| Cache::from_environment()).transpose()?;
        let usable = cache.filter(|cache| cache.limit > 0 && cache.make().is_ok());
        Ok(usable.map(|cache| Self { may_add: bytes <= cache.limit, cache, untrimmed: 0.into() }))
    }

    /// Locks the range that holds `offset`. Returns `None` if that fails, and the load then does without the cache.
    pub fn claim(&self, pack: Id, offset: u64, watcher: &dyn Watcher) -> Result<Option<CachedRange<'_>>> {
        let key = Digest::of(format!("pack {pack} {}", offset / RANGE_SIZE).as_bytes()).to_string();
        let started = Instant::now();
        loop {
            match self.cache.try_claim(&key) {
                Ok(Some(slot)) => {
                    slot.mark_used();
                    return Ok(Some(CachedRange { ranges: self, slot }));
                }
                Ok(None) if started.elapsed() < TIMEOUT => waiting::sleep(watcher, POLL / 5)?,
                _ => return Ok(None),
            }
        }
    }
}

impl Drop for RangeCache {
    fn drop(&mut self) {
        if !self.may_add || *self.untrimmed.get_mut() > 0 {
            self.cache.trim();
        }
    }
}

impl CachedRange<'_> {
    /// Reads from `offset` in the pack, and returns whether `buffer` was filled. The caller must check the bytes.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.slot.open_complete().is_some_and(|file| file.read_exact_at(buffer, offset % RANGE_SIZE).is_ok())
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let RangeCache { cache, may_add: true, untrimmed } = self.ranges else { return };
        let _ = self.slot.open_to_patch().and_then(|file| file.write_all_at(bytes, offset % RANGE_SIZE));
        if untrimmed.fetch_add(bytes.len() as u64, Relaxed) > cache.limit / 16 {
            untrimmed.store(1, Relaxed);
            cache.trim();
        }
    }
}
