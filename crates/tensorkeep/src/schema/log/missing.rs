//! Tells a log that has gone missing from one that has no entry yet.

use super::exists;
use crate::schema::layout::{self, LOG, MANIFESTS, PACKS};
use crate::storage::{Creation, Storage};
use crate::util::error::Result;
use crate::util::fail_point;

/// The entry number at which a missing log continues. It is past any real entry, so the old ones can still be restored.
pub(crate) const AFTER_MISSING: u64 = 1_000_000_000;

/// The file that marks the log as empty. It is in the log's directory, so it is lost along with the log.
fn empty_key() -> String {
    format!("{LOG}/empty")
}

/// This must be called before packs or manifests are written to a store whose log has no entry.
pub(crate) fn mark_empty(storage: &dyn Storage) -> Result<()> {
    match storage.create(&empty_key(), b"This store's first save has begun.\n")? {
        Creation::Unknown(error) if storage.stat(&empty_key())?.is_none() => Err(error),
        _ => Ok(()),
    }
}

/// A failure is ignored, since the mark does no harm while there are entries.
pub(crate) fn unmark_empty(storage: &dyn Storage) {
    let _ = storage.delete(&empty_key());
}

/// Whether the store has packs or manifests, and no log to say what they are.
pub(crate) fn is_missing(storage: &dyn Storage) -> Result<bool> {
    // With the checks in this order, a concurrent first save always shows either its mark or its entry.
    let is_bare = layout::list_ids(storage, MANIFESTS)?.is_empty() && layout::list_ids(storage, PACKS)?.is_empty();
    Ok(!fail_point::is_off("missing-log-is-damage")
        && !is_bare
        && storage.stat(&empty_key())?.is_none()
        && !exists(storage)?)
}
