//! Copies checkpoints between stores. At the destination, a copy follows all the ordering rules of a save.

mod annotations;
pub(crate) mod fetch;
pub(crate) mod history;
mod mirror;
mod protection;
pub(crate) mod reconcile;
pub(crate) mod records;
mod run_edits;
mod source_reader;
pub(crate) mod transfer;
pub(crate) mod update;
mod uploader;

pub(crate) use fetch::{Fetch, holds};
use history::RunHistory;
pub use mirror::Mirror;
use protection::NamedVersion;
use serde::Serialize;
use transfer::Transfer;

use crate::catalog::{Catalog, Checkpoint};
use crate::chunks::Context;
use crate::curves::{self, copy::warn_of_failure};
use crate::util::error::Result;

/// What a push or a pull did.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Transferred {
    /// The checkpoint, as the destination has it.
    pub checkpoint: Checkpoint,
    /// The bytes that the destination gained: 0 if it had the checkpoint and its run's points already.
    pub sent: u64,
}

pub(crate) fn copy(from: &Context, to: &Context, reference: &str) -> Result<Transferred> {
    let (id, run, source, named) = from.read(|catalog| {
        let saved = catalog.resolve(reference)?;
        saved.held_content()?;
        let run = &saved.record.run;
        Ok((saved.record.id, run.clone(), RunHistory::of(catalog, run), NamedVersion::of(catalog, reference)))
    })?;
    let before = to.read_or_empty(|catalog| Ok(RunHistory::of(catalog, &run)))?;
    let arrange = |catalog: &Catalog| {
        if let Some(named) = &named {
            named.check(catalog, id)?;
        }
        Ok(source.placement_in(&RunHistory::of(catalog, &run), id))
    };
    let sent = Transfer { from, to, id, named: named.as_ref() }.run(&arrange)?;
    let points = curves::copy::copy(from, to, &run).or_else(|error| warn_of_failure(from, &run, error).map(|()| 0))?;

    let (checkpoint, after) =
        to.read(|catalog| Ok((catalog.view(catalog.resolve(&id.to_string())?), RunHistory::of(catalog, &run))))?;
    if let Some(latest) = after.head().filter(|_| source.would_surprise(&before, &after, id)) {
        let (label, location) = (checkpoint.label(), to.storage.location());
        let instead = before.head().filter(|_| latest.id == id).map_or(&label, |before| &before.label);
        to.watcher.warning(&format!(
            "run {run:?} has another history in {location}: its latest there is {}, not {instead}\n\
             hint: that store has both checkpoints; to choose one, run `tensorkeep rewind ID` there",
            latest.label
        ));
    }
    // Archiving is not copied, and a copy does not revive an archived version.
    let was_registered = from.peek(|catalog| catalog.checkpoints.get(&id).is_some_and(|it| !it.versions.is_empty()));
    if (was_registered || named.is_some()) && checkpoint.versions.is_empty() && !checkpoint.pinned {
        to.watcher.warning(&format!(
            "nothing protects {} in {}: its version is archived in one of the two stores\n\
             hint: pin or register it there to keep it",
            checkpoint.label(),
            to.storage.location()
        ));
    }
    Ok(Transferred { checkpoint, sent: sent + points })
}
