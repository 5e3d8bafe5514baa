//! Freeing space takes log entries, which need space and inodes. The reserve files hold some back for a full disk.

use super::Change;
use crate::schema::layout::{PACKS, SUMMARIES};
use crate::storage::{Creation, Storage};
use crate::util::error::Result;

/// How much an entry helps on a full disk. The more it helps, the more of the reserve it may spend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Other,
    /// It lets a checkpoint be removed.
    Unprotect,
    /// It lets a file be deleted, which gives back the room that the entry took.
    Free,
}

impl Purpose {
    fn of(changes: &[Change]) -> Self {
        let all = |holds: fn(&Change) -> bool| changes.iter().all(holds);
        if all(|change| matches!(change, Change::Drop { .. } | Change::Retire(_)))
            && !all(|change| matches!(change, Change::Drop { .. }))
        {
            Self::Free
        } else if all(|change| matches!(change, Change::Pin { pinned: false, .. } | Change::Archive { .. })) {
            Self::Unprotect
        } else {
            Self::Other
        }
    }
}

/// Each file's name and size, and the lowest purpose that may spend it. They are spent in this order.
const FILES: [(&str, usize, Purpose); 6] = [
    ("reserve", 32 << 10, Purpose::Other),
    ("1.reserve", 4 << 10, Purpose::Unprotect),
    ("2.reserve", 4 << 10, Purpose::Unprotect),
    ("3.reserve", 4 << 10, Purpose::Free),
    ("4.reserve", 4 << 10, Purpose::Free),
    ("5.reserve", 4 << 10, Purpose::Free),
];

/// Makes the files that are missing, the last to be spent first.
pub(crate) fn ensure_reserve(storage: &dyn Storage) -> Result<()> {
    if storage.is_remote() {
        return Ok(());
    }
    let present = storage.list(SUMMARIES)?;
    for (name, size, _) in FILES.into_iter().rev().filter(|(name, ..)| !present.iter().any(|other| other == name)) {
        // The content is random, since a file system may compress zeros or deduplicate equal blocks.
        let mut noise = vec![0; size];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut noise);
        if let Creation::Unknown(error) = storage.create(&format!("{SUMMARIES}/{name}"), &noise)? {
            return Err(error);
        }
    }
    Ok(())
}

/// Frees a little room for an entry with these changes. Returns `false` if nothing is left that it may spend.
pub(super) fn spend(storage: &dyn Storage, changes: &[Change]) -> bool {
    if storage.is_remote() {
        return false;
    }
    if storage.sweep(PACKS).is_ok_and(|sweep| sweep.freed > 0) {
        return true;
    }
    let purpose = Purpose::of(changes);
    let allowed = FILES.iter().filter(|(.., least)| *least <= purpose);
    let mut keys = allowed.map(|(name, ..)| format!("{SUMMARIES}/{name}"));
    keys.any(|key| matches!(storage.stat(&key), Ok(Some(_))) && storage.delete(&key).is_ok())
}
