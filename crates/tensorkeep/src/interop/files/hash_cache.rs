//! Remembers the digests of large files on disk, so that one that is unchanged is hashed once, by any process.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use super::{FileEntry, OnDisk};
use crate::util::environment::cache_root;
use crate::util::id::Digest;

/// A smaller file is hashed in about the time that a look into the cache can take.
const MIN_SIZE: u64 = 1 << 20;

/// Files share this many slots, which bounds the cache. A file that loses its slot is hashed again.
const SLOTS: u64 = 4096;

/// Returns the file's slot in the cache, and a key that tells it from other files with that slot.
fn slot_of(entry: &FileEntry) -> Option<(PathBuf, Digest)> {
    let OnDisk { path, stamp, .. } = entry.on_disk.as_ref().filter(|_| entry.size >= MIN_SIZE)?;
    // Machines that share a home directory have their own device and inode numbers, so the path counts too.
    let (path, (_, inode)) = (std::path::absolute(path).ok()?, stamp.file);
    let key =
        Digest::of(format!("{path:?} {inode} {} {:?} {:?}", stamp.size, stamp.modified, stamp.changed).as_bytes());
    Some((cache_root()?.join("digests").join(format!("{:03x}", key.prefix() % SLOTS)), key))
}

pub(super) fn recall(entry: &FileEntry) -> Option<Digest> {
    let (slot, key) = slot_of(entry)?;
    let bytes = fs::read(slot).ok()?;
    let [digest, checksum] = bytes.as_chunks().0 else { return None };
    (checksum_of(key, Digest(*digest)).0 == *checksum).then_some(Digest(*digest))
}

/// A torn entry fails its checksum, so this needs no lock. A failure only costs time later.
pub(super) fn remember(entry: &FileEntry, digest: Digest) {
    if let Some((slot, key)) = slot_of(entry).filter(|_| entry.on_disk.as_ref().is_some_and(has_settled)) {
        let _ = slot.parent().map(fs::create_dir_all);
        let _ = fs::write(slot, [digest.0, checksum_of(key, digest).0].concat());
    }
}

fn checksum_of(key: Digest, digest: Digest) -> Digest {
    Digest::of(&[key.0, digest.0].concat())
}

/// A file that was seen within one tick of the file system's clock may have been written again under the same stamp.
fn has_settled(OnDisk { stamp, seen_at, .. }: &OnDisk) -> bool {
    let (seconds, nanoseconds) = stamp.changed;
    let tick = if nanoseconds == 0 { Duration::from_secs(2) } else { Duration::from_millis(10) };
    let changed = u64::try_from(seconds)
        .ok()
        .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds as u32) + tick));
    changed.is_some_and(|changed| changed < *seen_at)
}
