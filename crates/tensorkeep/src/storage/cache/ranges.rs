//! Caches ranges of remote packs in the download directory. They cannot go stale, since a pack never changes.
//!
//! A file holds the chunks that start in one range of a pack, each at its offset, with holes for those not yet fetched.
//! Nothing is synced or trusted. A hole or a torn write fails the chunk's checksum, and the chunk is fetched again.

use std::fs::File;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Cache, Slot};
use crate::util::environment::cache_root;
use crate::util::error::Result;
use crate::util::id::{Digest, Id};
use crate::util::parallel::POLL;
use crate::util::process::lock;
use crate::util::system::FileExt;
use crate::util::waiting;
use crate::util::watch::Watcher;

/// The size of a range. One request of a load fetches only chunks that start in the same range.
pub(crate) const RANGE_SIZE: u64 = 8 << 20;

/// How long to wait for another process that is fetching the same range, and may be suspended.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A restore to a GPU and an export read in batches, which are smaller than this.
const LARGEST_BATCH: u64 = 256 << 20;

/// The cache as the reads of one checkpoint use it.
pub(crate) struct RangeCache {
    cache: Cache,
    is_checkpoint_too_large: bool,
    /// The bytes of all reads so far.
    asked: AtomicU64,
    /// How much may be added before the cache is measured again.
    room: Mutex<u64>,
}

/// The cache as one read uses it.
#[derive(Clone, Copy)]
pub(crate) struct CachedRead<'a> {
    ranges: &'a RangeCache,
    may_add: bool,
}

/// One range, which no other process fetches until this is dropped.
pub(crate) struct CachedRange<'a> {
    read: CachedRead<'a>,
    slot: Slot,
}

impl RangeCache {
    /// Opens the cache for a checkpoint of `size` bytes, unless it is turned off or has no place.
    pub fn open(size: u64) -> Result<Option<Self>> {
        let cache = cache_root().map(|_| Cache::from_environment()).transpose()?;
        let usable = cache.filter(|cache| cache.limit > 0 && cache.make().is_ok());
        let (asked, room) = Default::default();
        Ok(usable.map(|cache| Self { is_checkpoint_too_large: size > cache.limit, cache, asked, room }))
    }

    /// A load that is larger than the cache adds nothing, since it would evict all else and then its own start. If the
    /// checkpoint is that large, a small read may be one batch of such a load.
    pub fn begin(&self, bytes: u64) -> CachedRead<'_> {
        let asked = self.asked.fetch_add(bytes, Relaxed).saturating_add(bytes);
        let may_add = !self.is_checkpoint_too_large || (bytes > LARGEST_BATCH && asked <= self.cache.limit);
        CachedRead { ranges: self, may_add }
    }

    /// Lengthens a file, after making room. The room is measured often, since other processes take from it too.
    fn grow(&self, file: &File, length: u64) -> io::Result<()> {
        let mut room = lock(&self.room);
        let growth = length.saturating_sub(file.metadata()?.len());
        if growth > *room {
            *room = self.cache.make_room(growth).min(growth + self.cache.limit / 16);
            // A full cache is freed in larger steps, or it would be measured for every range.
            if *room < 2 * growth && growth < self.cache.limit / 16 {
                *room = self.cache.make_room(self.cache.limit / 16).min(self.cache.limit / 16);
            }
        }
        *room = room.checked_sub(growth).ok_or(io::ErrorKind::StorageFull)?;
        if growth > 0 { file.set_len(length) } else { Ok(()) }
    }
}

impl Drop for RangeCache {
    /// This removes the locks of ranges that were not added, and what other processes added at the same moment.
    fn drop(&mut self) {
        self.cache.trim();
    }
}

impl<'a> CachedRead<'a> {
    /// Locks the range that holds `offset`. Returns `None` if that fails, and the load then does without the cache.
    pub fn claim(self, pack: Id, offset: u64, watcher: &dyn Watcher) -> Result<Option<CachedRange<'a>>> {
        let key = Digest::of(format!("pack {pack} {}", offset / RANGE_SIZE).as_bytes()).to_string();
        let started = Instant::now();
        loop {
            match self.ranges.cache.try_claim(&key) {
                Ok(Some(slot)) => {
                    slot.mark_used();
                    return Ok(Some(CachedRange { read: self, slot }));
                }
                Ok(None) if started.elapsed() < TIMEOUT => waiting::sleep(watcher, POLL / 5)?,
                _ => return Ok(None),
            }
        }
    }
}

impl CachedRange<'_> {
    /// Reads from `offset` in the pack, and returns whether `buffer` was filled. The caller must check the bytes.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.slot.open_complete().is_some_and(|file| file.read_exact_at(buffer, offset % RANGE_SIZE).is_ok())
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        if self.read.may_add {
            let _ = self.slot.open_to_patch().and_then(|file| {
                self.read.ranges.grow(&file, offset % RANGE_SIZE + bytes.len() as u64)?;
                file.write_all_at(bytes, offset % RANGE_SIZE)
            });
        }
    }
}
