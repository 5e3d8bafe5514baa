//! Repair: writes off lost log entries, and gives checkpoints back the objects that they need. It only ever adds.

mod entry;
mod plan;
mod rescue;

use plan::{Inspection, Plan};
use serde::Serialize;

use crate::catalog::Checkpoint;
use crate::chunks::{Context, Uploads};
use crate::curves::check;
use crate::schema::layout::{self, MARKER, PACKS, Presence, SUMMARIES};
use crate::schema::log::Overwritten;
use crate::util::error::{Error, Result};
use crate::util::fail_point;
use crate::util::id::Id;

/// How many tries a repair gets if clean-up or another repair keeps interfering.
const ROUNDS: usize = 10;

/// The run for checkpoints whose own is unknown. If the name is taken, a hyphen and a number follow.
const RECOVERED: &str = "recovered";

pub(crate) fn is_recovered_run(name: &str) -> bool {
    name.strip_prefix(RECOVERED).is_some_and(|rest| {
        rest.is_empty() || rest.strip_prefix('-').is_some_and(|number| number.parse::<u32>().is_ok())
    })
}

/// What a repair did, or in a dry run would do.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Repaired {
    /// Whether every held checkpoint can be read afterwards.
    pub ok: bool,
    /// What was fixed in the marker, the log and the history without loss, one line for each.
    pub fixed: Vec<String>,
    /// What is gone, one line for each.
    pub lost: Vec<String>,
    /// Checkpoints that had a bad or missing part, and are whole again.
    pub healed: Vec<Checkpoint>,
    /// Content that no entry named. It is in a new run, such as `recovered`, unless the mirror had its record.
    pub recovered: Vec<Checkpoint>,
    /// Checkpoints that are pinned now, since a lost entry may have exempted them from retention.
    pub pinned: Vec<Checkpoint>,
    /// Checkpoints that still cannot be read in full. What is left of them stays until they are removed.
    pub damaged: Vec<Checkpoint>,
}

pub(crate) fn repair(context: &Context, mirror: Option<&Context>, dry_run: bool) -> Result<Repaired> {
    let overwritten = Overwritten::find(&*context.storage)?;
    for _ in 0..ROUNDS {
        let inspection = Inspection::gather(context)?;
        let mut uploads = Uploads::new(context);
        let plan = Plan::make(context, &inspection, mirror, Some(&uploads).filter(|_| !dry_run))?;
        if !dry_run {
            // The repair may adopt an orphan pack whose writer died before syncing its name.
            if !fail_point::is_off("sync-adopted-packs") {
                context.storage.sync(PACKS)?;
            }
            if !uploads.publish()?.is_empty() {
                continue;
            }
        }
        let decide = |catalog: &_| entry::decide(catalog, &inspection, &plan);
        let repaired = if dry_run { context.read(decide)?.1 } else { context.transact(decide)? };
        if let Some(mut repaired) = repaired {
            repaired.fixed.extend(mend_marker(context, dry_run)?);
            for entry in &overwritten {
                repaired.lost.push(entry.damage().message().to_owned());
                if !dry_run {
                    entry.write_off(&*context.storage)?;
                }
            }
            let (faults, unread) = check::faults(context)?;
            unread.iter().for_each(|reason| context.watcher.warning(reason));
            for fault in faults {
                let is_whole = fault.mend(context, mirror, dry_run)?;
                if is_whole { &mut repaired.fixed } else { &mut repaired.lost }.push(fault.message);
            }
            return Ok(repaired);
        }
    }
    Err(Error::conflict("this repair was repeatedly interrupted by a clean-up in another process")
        .hint("stop other writers, and try again"))
}

/// Runs last, once the log is known to be of this version. The log identifies the store while the marker is absent.
fn mend_marker(context: &Context, dry_run: bool) -> Result<Option<String>> {
    let storage = &*context.storage;
    if layout::look(storage)? != Presence::UnmarkedStore {
        return Ok(None);
    }
    if !dry_run {
        if let Some(damaged) = storage.read(MARKER)? {
            storage.create(&format!("{SUMMARIES}/damaged-marker-{}", Id::random()?), &damaged)?;
            storage.delete(MARKER)?;
        }
        layout::ensure(storage)?;
    }
    Ok(Some(format!("{MARKER} is damaged or missing, and held nothing that is needed")))
}
