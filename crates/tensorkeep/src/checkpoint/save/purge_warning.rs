//! Warns of kept checkpoints that a purge of old files, or a bucket's lifecycle rule, would delete.

use crate::chunks::Context;
use crate::schema::layout::manifest_key;
use crate::schema::purge::is_old_or_gone;

/// Warns, once, when the run keeps a checkpoint that a purge would take.
pub(crate) fn warn_of_old_checkpoints(context: &Context, run: &str) {
    let storage = &*context.storage;
    if storage.is_remote() {
        if storage.may_be_purged() && context.is_first_time("lifecycle rule".into()) {
            context.watcher.warning(&format!(
                "a lifecycle rule of the bucket will delete the objects in {}, and kept checkpoints with them\n\
                 hint: take this prefix out of the rule; `Keep` frees what is no longer needed",
                storage.location()
            ));
        }
        return;
    }
    let oldest = context.peek(|catalog| {
        let saved = catalog.runs.get(run)?.held.first().and_then(|(_, id)| catalog.checkpoints.get(id))?;
        Some((saved.record.label(), saved.content.as_ref()?.manifests.first()?.name))
    });
    if let Some((label, manifest)) = oldest
        && is_old_or_gone(storage, &manifest_key(manifest)).unwrap_or(false)
        && context.is_first_time(format!("old checkpoints of {run}"))
    {
        context.watcher.warning(&format!(
            "{label} is over 9 days old: if {} is on a file system that purges old files, as a cluster's scratch \
             space does, only the newest checkpoint is safe there\n\
             hint: older checkpoints need a mirror; pass mirror=..., or copy them with `tensorkeep push`",
            storage.location()
        ));
    }
}
