//! A pack: stored chunks one after another, then their index.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::envelope::{self, FORMAT_VERSION, Magic};
use super::layout::pack_key;
use crate::storage::{Storage, Upload};
use crate::util::error::{Error, Result};
use crate::util::fail_point;
use crate::util::id::{Digest, Id, checksum};

const MAGIC: &Magic = b"TKEEPPAK";
const INDEX_MAGIC: &Magic = b"TKEEPIDX";
const HEADER: usize = 10;

/// A pack is closed at this size: large enough for few requests, small enough to sync while others are encoded.
pub(crate) const TARGET_SIZE: u64 = 32 << 20;

/// How much of a remote pack is fetched at once when its chunks are read in order.
const READ_AHEAD: u64 = 16 << 20;

/// No chunk is larger, raw or stored.
pub(crate) const MAX_CHUNK: u32 = 16 << 20;

/// A pack, as the log names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PackRef {
    pub name: Id,
    pub size: u64,
}

/// One row of a pack's index.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredChunk {
    pub hash: Digest,
    /// The size of the raw bytes.
    pub size: u32,
    pub codec: u8,
    pub offset: u64,
    /// The size of the stored bytes.
    pub length: u32,
    /// The checksum of the stored bytes.
    pub checksum: u64,
    /// This is set only if the chunk is stored as a difference.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Base>,
}

/// The chunk that another is stored as a difference from.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Base {
    pub hash: Digest,
    /// How many bytes the difference saves. Clean-up weighs this against the cost of keeping the base.
    pub saves: u32,
}

impl StoredChunk {
    /// The index row for `stored`. Its offset is set when it is added to a pack.
    pub fn new(hash: Digest, size: usize, codec: u8, stored: &[u8]) -> Self {
        let (size, length) = (size as u32, stored.len() as u32);
        Self { hash, size, codec, offset: 0, length, checksum: checksum(stored), base: None }
    }

    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.length)
    }

    pub fn check(&self, pack: Id, stored: &[u8]) -> Result<()> {
        match checksum(stored) == self.checksum || fail_point::is_off("check-every-byte") {
            true => Ok(()),
            false => Err(Error::damaged(format!(
                "the chunk at byte {} of {} fails its checksum",
                self.offset,
                pack_key(pack)
            ))),
        }
    }

    /// Reads and checks the stored bytes.
    pub fn read<'a>(&self, storage: &dyn Storage, pack: Id, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let stored = crate::codec::grow(buffer, self.length as usize)?;
        read_exactly(storage, pack, self.offset, stored)?;
        self.check(pack, stored).map(|()| &*stored)
    }
}

/// Reads the chunks of one pack in their order. From a remote storage it takes many in one request.
pub(crate) struct ReadAhead<'a> {
    storage: &'a dyn Storage,
    pack: Id,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> ReadAhead<'a> {
    pub fn new(storage: &'a dyn Storage, pack: Id) -> Self {
        Self { storage, pack, start: 0, bytes: Vec::new() }
    }

    /// Reads and checks the stored bytes of `chunks[0]`. The others are those that will be asked for next.
    pub fn first_of(&mut self, chunks: &[StoredChunk]) -> Result<&[u8]> {
        let chunk = chunks.first().ok_or_else(|| Error::internal("no chunk to read"))?;
        if chunk.offset < self.start || chunk.end() > self.start + self.bytes.len() as u64 {
            let reach = if self.storage.is_remote() { chunk.offset + READ_AHEAD } else { 0 };
            let ends = chunks.iter().map(StoredChunk::end).take_while(|&end| end <= reach);
            let end = ends.fold(chunk.end(), u64::max);
            // A pack that is cut short may still have this chunk.
            if !(self.fill(chunk.offset, end)? || (end > chunk.end() && self.fill(chunk.offset, chunk.end())?)) {
                return Err(missing(self.pack));
            }
        }
        let stored = &self.bytes[(chunk.offset - self.start) as usize..][..chunk.length as usize];
        chunk.check(self.pack, stored).map(|()| stored)
    }

    fn fill(&mut self, start: u64, end: u64) -> Result<bool> {
        let mut bytes = std::mem::take(&mut self.bytes);
        let length = crate::codec::grow(&mut bytes, (end - start) as usize)?.len();
        bytes.truncate(length);
        let is_read = self.storage.read_at(&pack_key(self.pack), start, &mut bytes)?;
        if is_read {
            (self.start, self.bytes) = (start, bytes);
        }
        Ok(is_read)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredIndex {
    chunks: Vec<StoredChunk>,
}

/// The chunks of one pack.
#[derive(Debug, Default)]
pub(crate) struct PackIndex {
    pub chunks: HashMap<Digest, StoredChunk>,
}

impl PackIndex {
    /// Reads the index at the end of a pack of `size` bytes.
    pub fn read(storage: &dyn Storage, pack: Id, size: u64) -> Result<Self> {
        const USUAL_TAIL: u64 = 8 << 10;
        let key = pack_key(pack);
        let damaged = || Error::damaged(format!("the index of {key} is damaged"));
        let read_tail = |length: u64| {
            let mut tail = Vec::new();
            crate::codec::grow(&mut tail, length as usize)?;
            read_exactly(storage, pack, size - length, &mut tail).map(|()| tail)
        };
        let mut tail = read_tail(size.min(USUAL_TAIL))?;
        let length = u64::from(u32::from_le_bytes(*tail.last_chunk().ok_or_else(damaged)?)) + 4;
        let chunks_end = size.checked_sub(length).ok_or_else(damaged)?;
        if length > tail.len() as u64 {
            tail = read_tail(length)?;
        }
        let sealed = &tail[tail.len() - length as usize..tail.len() - 4];
        let index: StoredIndex = envelope::open(INDEX_MAGIC, sealed, &format!("the index of {key}"))?.body;
        let fits = |chunk: &StoredChunk| {
            chunk.size.max(chunk.length) <= MAX_CHUNK && chunk.offset <= chunks_end && chunk.end() <= chunks_end
        };
        if !index.chunks.iter().all(fits) {
            return Err(damaged());
        }
        Ok(Self { chunks: index.chunks.into_iter().map(|chunk| (chunk.hash, chunk)).collect() })
    }

    /// The row of a chunk, if this version can decode it without any other.
    pub fn self_contained(&self, hash: Digest) -> Option<&StoredChunk> {
        self.chunks.get(&hash).filter(|chunk| chunk.base.is_none() && crate::codec::is_known(chunk.codec))
    }

    /// The hashes of the chunks, and of the bases of those that are differences.
    pub fn mentioned(&self) -> impl Iterator<Item = &Digest> {
        self.chunks.keys().chain(self.chunks.values().filter_map(|chunk| Some(&chunk.base.as_ref()?.hash)))
    }

    /// The chunks, sorted by offset.
    pub fn in_order(&self) -> Vec<StoredChunk> {
        let mut chunks: Vec<_> = self.chunks.values().copied().collect();
        chunks.sort_by_key(|chunk| chunk.offset);
        chunks
    }
}

fn header() -> Vec<u8> {
    [&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

/// Readers never need the header, which is there for tools such as `file`; only a full check looks at it.
pub(crate) fn check_header(storage: &dyn Storage, pack: Id) -> Result<()> {
    let mut found = [0; HEADER];
    read_exactly(storage, pack, 0, &mut found)?;
    if header() == found { Ok(()) } else { Err(Error::damaged(format!("the header of {} is damaged", pack_key(pack)))) }
}

pub(crate) fn missing(pack: Id) -> Error {
    Error::damaged(format!("{} is missing or cut short", pack_key(pack)))
}

pub(crate) fn read_exactly(storage: &dyn Storage, pack: Id, offset: u64, buffer: &mut [u8]) -> Result<()> {
    if storage.read_at(&pack_key(pack), offset, buffer)? { Ok(()) } else { Err(missing(pack)) }
}

/// A pack being written.
pub(crate) struct PackWriter {
    pub name: Id,
    upload: Box<dyn Upload>,
    size: u64,
    chunks: Vec<StoredChunk>,
}

impl PackWriter {
    pub fn new(name: Id, mut upload: Box<dyn Upload>) -> Result<Self> {
        upload.append(&header())?;
        Ok(Self { name, upload, size: HEADER as u64, chunks: Vec::new() })
    }

    pub fn add(&mut self, chunk: StoredChunk, stored: &[u8]) -> Result<()> {
        self.upload.append(stored)?;
        self.chunks.push(StoredChunk { offset: self.size, ..chunk });
        self.size += stored.len() as u64;
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.size >= TARGET_SIZE
    }

    /// Appends the index. The pack is durable only once the caller finishes the returned upload.
    pub fn close(mut self) -> Result<(PackRef, Box<dyn Upload>)> {
        let mut tail = envelope::seal(INDEX_MAGIC, &StoredIndex { chunks: self.chunks })?;
        tail.extend((tail.len() as u32).to_le_bytes());
        self.upload.append(&tail)?;
        let pack = PackRef { name: self.name, size: self.size + tail.len() as u64 };
        Ok((pack, self.upload))
    }
}
