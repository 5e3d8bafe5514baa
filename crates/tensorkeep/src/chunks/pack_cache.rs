//! The indexes of packs that this process has read lately, and which of their chunks it has found valid.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::schema::layout::pack_key;
use crate::schema::pack::{self, PackIndex, ReadAhead, StoredChunk};
use crate::storage::{Stat, Storage};
use crate::util::error::{Result, split_damage};
use crate::util::fail_point;
use crate::util::id::{Digest, Id};
use crate::util::process::lock;

/// Checks expire after this long. A long run keeps reusing the same frozen chunks, and should notice if they rot.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);

/// A pack whose index has been read.
pub(crate) struct OpenPack {
    pub name: Id,
    pub index: PackIndex,
    pub stat: Stat,
    opened: Instant,
    valid: Mutex<HashSet<Digest>>,
    /// How many bytes have been fetched only to check them. The lock is held during a fetch.
    fetched: Mutex<u64>,
}

impl OpenPack {
    /// Reads the index afresh.
    pub fn read(storage: &dyn Storage, name: Id) -> Result<Self> {
        Self::read_with(storage, name, stat(storage, name)?)
    }

    fn read_with(storage: &dyn Storage, name: Id, stat: Stat) -> Result<Self> {
        let index = PackIndex::read(storage, name, stat.size)?;
        Ok(Self { name, index, stat, opened: Instant::now(), valid: Mutex::default(), fetched: Mutex::default() })
    }

    pub fn size(&self) -> u64 {
        self.stat.size
    }

    /// Records the result of checking a chunk's stored bytes.
    pub fn note(&self, hash: Digest, valid: bool) {
        let mut known = lock(&self.valid);
        if valid {
            known.insert(hash)
        } else {
            known.remove(&hash)
        };
    }

    /// Checks a chunk unless that was done lately.
    pub fn check_once(&self, storage: &dyn Storage, chunk: &StoredChunk, buffer: &mut Vec<u8>) -> Result<()> {
        if storage.is_remote() {
            self.check_ahead(storage, chunk)?;
        }
        if !self.is_valid(chunk) {
            if !fail_point::is_off("check-before-sharing") {
                chunk.read(storage, self.name, buffer)?;
            }
            self.note(chunk.hash, true);
        }
        Ok(())
    }

    fn is_valid(&self, chunk: &StoredChunk) -> bool {
        lock(&self.valid).contains(&chunk.hash)
    }

    /// Checks `chunk` and those after it in one request. The read-ahead grows with the bytes fetched so far.
    fn check_ahead(&self, storage: &dyn Storage, chunk: &StoredChunk) -> Result<()> {
        let mut fetched = lock(&self.fetched);
        if self.is_valid(chunk) {
            return Ok(());
        }
        let is_near = |next: &StoredChunk| next.offset >= chunk.offset && next.end() <= chunk.end() + 16 * *fetched;
        let mut chunks = self.index.in_order();
        chunks.retain(|next| is_near(next) && !self.is_valid(next));
        let mut ahead = ReadAhead::new(storage, self.name);
        for (number, next) in chunks.iter().enumerate() {
            let outcome = split_damage(ahead.first_of(&chunks[number..]))?;
            self.note(next.hash, outcome.is_ok());
            *fetched += u64::from(next.length);
        }
        Ok(())
    }
}

fn stat(storage: &dyn Storage, name: Id) -> Result<Stat> {
    storage.stat(&pack_key(name))?.ok_or_else(|| pack::missing(name))
}

#[derive(Default)]
pub(crate) struct PackCache {
    packs: Mutex<HashMap<Id, Arc<OpenPack>>>,
}

impl PackCache {
    /// A cached pack is used only while the file's size and modification time stay the same.
    pub fn open(&self, storage: &dyn Storage, name: Id) -> Result<Arc<OpenPack>> {
        let stat = stat(storage, name)?;
        let known = lock(&self.packs).get(&name).cloned();
        if let Some(pack) = known.filter(|pack| pack.stat == stat && pack.opened.elapsed() < TRUSTED_FOR) {
            return Ok(pack);
        }
        let pack = Arc::new(OpenPack::read_with(storage, name, stat)?);
        lock(&self.packs).insert(name, pack.clone());
        Ok(pack)
    }

    pub fn forget(&self, name: Id) {
        lock(&self.packs).remove(&name);
    }

    pub fn retain(&self, is_wanted: impl Fn(Id) -> bool) {
        lock(&self.packs).retain(|&name, pack| is_wanted(name) && pack.opened.elapsed() < TRUSTED_FOR);
    }
}
