//! Removal and clean-up on a full disk. Each entry written here retires a file, whose room then refills the reserve.

use super::gc::{self, Collected, Reach};
use crate::catalog::{Catalog, CheckpointEntry};
use crate::chunks::Context;
use crate::schema::layout::{self, manifest_key};
use crate::schema::log::{self, Change};
use crate::schema::manifest::ManifestRef;
use crate::util::error::{Error, Result};
use crate::util::id::Id;

/// An entry that retires this many manifests fits in one disk block.
const MANIFESTS_AT_ONCE: usize = 128;

/// Drops the checkpoints that `choose` returns, and deletes their manifests.
pub(crate) fn remove<T: Send>(
    context: &Context,
    choose: impl Fn(&Catalog) -> Result<(Vec<Id>, T)> + Sync,
) -> Result<T> {
    let removed = retry_without_gitignore(context, || {
        let (manifests, outcome) = context.transact(|catalog| {
            let (checkpoints, outcome) = choose(catalog)?;
            let saved = checkpoints.iter().filter_map(|id| catalog.checkpoints.get(id));
            let manifests: Vec<_> = saved.flat_map(manifests_of).collect();
            Ok((vec![Change::Drop { checkpoints }, retiring(&manifests)], (manifests, outcome)))
        })?;
        delete(context, &manifests);
        Ok(outcome)
    });
    removed.map_err(|error| {
        hint_if_full(error, "remove fewer checkpoints at a time, or delete any other file on that disk")
    })
}

/// Runs a full clean-up, and refills the reserve.
pub(crate) fn collect(context: &Context) -> Result<Collected> {
    match gc::collect(context, Reach::Everything) {
        Err(error) if error.is_out_of_space() && !context.storage.is_remote() => {}
        Err(error) => return Err(error),
        Ok(collected) => {
            let _ = log::ensure_reserve(&*context.storage);
            return Ok(collected);
        }
    }
    let mut freed = 0;
    let collected = retry_without_gitignore(context, || {
        // Manifests go first. Each is larger than its packs' names, which makes room for the entry that retires those.
        loop {
            let manifests = context.transact(|catalog| {
                catalog.check_complete()?;
                let dropped = catalog.checkpoints.values().filter(|saved| !saved.held);
                let manifests: Vec<_> = dropped.flat_map(manifests_of).take(MANIFESTS_AT_ONCE).collect();
                Ok((if !manifests.is_empty() { vec![retiring(&manifests)] } else { Vec::new() }, manifests))
            })?;
            if manifests.is_empty() {
                return gc::collect(context, Reach::Everything);
            }
            freed += delete(context, &manifests);
        }
    });
    let collected =
        collected.map_err(|error| hint_if_full(error, "delete any other file on that disk, and try again"))?;
    Ok(Collected { freed: collected.freed + freed, ..collected })
}

/// Runs `work`, and on a full disk again without the store's `.gitignore`. Then restores that file and the reserve.
fn retry_without_gitignore<T>(context: &Context, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let storage = &*context.storage;
    let mut outcome = work();
    if outcome.as_ref().is_err_and(Error::is_out_of_space)
        && let Some((key, patterns)) = layout::own_gitignore(storage)?
        && storage.delete(&key).is_ok()
    {
        outcome = work();
        if let Err(error) = storage.create(&key, &patterns) {
            let hint = "until that file is back, take care not to add the store to git";
            context.watcher.warning(&error.hint(hint).to_string());
        }
    }
    let _ = log::ensure_reserve(storage);
    outcome
}

fn manifests_of(saved: &CheckpointEntry) -> impl Iterator<Item = ManifestRef> {
    saved.content.iter().flat_map(|content| content.manifests.iter().cloned())
}

fn retiring(manifests: &[ManifestRef]) -> Change {
    Change::retiring(manifests.iter().map(|manifest| manifest.name))
}

/// Returns the bytes freed. A manifest that cannot be deleted is already retired, and is left to the next clean-up.
fn delete(context: &Context, manifests: &[ManifestRef]) -> u64 {
    let deleted = manifests.iter().filter(|manifest| context.storage.delete(&manifest_key(manifest.name)).is_ok());
    deleted.map(|manifest| manifest.size).sum()
}

/// Replaces the usual hint for a full disk, which would suggest the command that has just failed.
fn hint_if_full(error: Error, hint: &str) -> Error {
    if error.is_out_of_space() { error.hint(hint) } else { error }
}
