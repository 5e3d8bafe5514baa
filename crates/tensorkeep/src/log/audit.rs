//! A reading of every entry, which no summary or earlier look may stand in for.

use std::collections::HashSet;

use super::{Change, Step, walk};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::storage::Storage;

#[derive(Default)]
pub(crate) struct Audit {
    /// What is wrong with each stretch of lost entries that no repair has written off.
    pub lost: Vec<Error>,
    pub written_off: Vec<Error>,
    /// Every pack and manifest that a readable entry has retired.
    pub retired: HashSet<Id>,
}

pub(crate) fn audit(storage: &dyn Storage, check_interrupt: impl Fn() -> Result<()>) -> Result<Audit> {
    let mut audit = Audit::default();
    walk(storage, 0, |step| {
        match step {
            Step::Lost { cause, .. } => audit.lost.push(cause),
            Step::Entry(entry) => entry.body.changes.into_iter().for_each(|change| match change {
                Change::Retire(retired) => audit.retired.extend(retired.packs.into_iter().chain(retired.manifests)),
                Change::Repair(repair) if repair.catalog.is_some() => audit.written_off.append(&mut audit.lost),
                _ => {}
            }),
        }
        check_interrupt()
    })?;
    Ok(audit)
}
