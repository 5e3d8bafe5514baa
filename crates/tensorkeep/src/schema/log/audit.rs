//! Reads the whole log again, to find lost entries and retired objects.

use std::collections::HashSet;

use super::{Change, Step, entry_key, walk};
use crate::schema::purge;
use crate::storage::Storage;
use crate::util::error::{Error, Result};
use crate::util::id::Id;

#[derive(Default)]
pub(crate) struct Audit {
    /// The error for each range of lost entries that no repair has written off.
    pub lost: Vec<Error>,
    pub written_off: Vec<Error>,
    /// Whether old entries were purged, and a summary covers them.
    pub was_purged: bool,
    /// Every pack and manifest that a readable entry has retired.
    pub retired: HashSet<Id>,
}

/// Missing old entries do not count as lost if a summary covers them all. `summarised` gives how many it covers.
pub(crate) fn audit(
    storage: &dyn Storage,
    summarised: impl FnOnce() -> u64,
    check_interrupt: impl Fn() -> Result<()>,
) -> Result<Audit> {
    let (mut audit, mut next, mut are_all_old) = (Audit::default(), 0, true);
    let mut last_lost = None;
    walk(storage, 0, |step| {
        match step {
            Step::Lost { last, cause } => {
                are_all_old &= looks_purged(storage, next)?;
                (next, last_lost) = (last + 1, Some(last));
                audit.lost.push(cause);
            }
            Step::Entry(entry) => {
                next += 1;
                for change in entry.body.changes {
                    match change {
                        Change::Retire(gone) => audit.retired.extend(gone.packs.into_iter().chain(gone.manifests)),
                        Change::Repair(repair) if repair.catalog.is_some() => {
                            audit.written_off.append(&mut audit.lost);
                            (are_all_old, last_lost) = (true, None);
                        }
                        _ => {}
                    }
                }
            }
        }
        check_interrupt()
    })?;
    if are_all_old && last_lost.is_some_and(|last| last < summarised()) {
        audit.lost.clear();
        audit.was_purged = true;
    }
    Ok(audit)
}

/// Whether the entry is missing, and the one before it is old or missing too.
fn looks_purged(storage: &dyn Storage, number: u64) -> Result<bool> {
    Ok(storage.stat(&entry_key(number))?.is_none()
        && purge::is_old_or_gone(storage, &entry_key(number.saturating_sub(1)))?)
}
