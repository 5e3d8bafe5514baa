//! Finds kept checkpoints whose files a purge has deleted, so that they no longer outrank intact ones.

use std::collections::HashSet;

use crate::catalog::{CheckpointEntry, Content};
use crate::chunks::Context;
use crate::schema::layout::{self, MANIFESTS, PACKS};
use crate::schema::log::Change;
use crate::schema::manifest::Manifest;
use crate::util::error::{Result, split_damage};
use crate::util::id::Id;

/// Marks the run's purged checkpoints as damaged, with a warning.
pub(super) fn mark_purged(context: &Context, run: &str) -> Result<()> {
    let storage = &*context.storage;
    if !storage.may_be_purged() {
        return Ok(());
    }
    // The log is read first, so that all that it names was there before the listing.
    context.read(|_| Ok(()))?;
    let (manifests, packs) = (layout::list_ids(storage, MANIFESTS)?, layout::list_ids(storage, PACKS)?);
    let present: HashSet<Id> = manifests.into_iter().chain(packs).collect();
    let suspects: Vec<_> = context.peek(|catalog| {
        let lacks_a_file = |content: &&Content| {
            let live_packs = content.packs.iter().filter(|pack| catalog.packs.contains_key(pack));
            let manifests = content.manifests.iter().map(|manifest| &manifest.name);
            manifests.chain(live_packs).any(|name| !present.contains(name))
        };
        let suspect = |saved: &CheckpointEntry| {
            let manifests = saved.content.as_deref().filter(lacks_a_file)?.manifests.clone();
            Some((saved.record.id, saved.record.label(), manifests))
        };
        catalog.resumable(run).filter(|saved| !saved.damaged).filter_map(suspect).collect()
    });
    if suspects.is_empty() {
        return Ok(());
    }
    // Their chunks may have fresh copies in other packs.
    context.index_reusable(usize::MAX)?;
    let has_all_chunks = |manifest: Manifest| {
        let index = context.index();
        manifest.chunks().all(|(_, hash)| index.packs_with(hash).any(|pack| present.contains(&pack)))
    };
    let mut lost = Vec::new();
    for (id, label, manifests) in suspects {
        for manifest in &manifests {
            if !split_damage(Manifest::read(storage, manifest))?.is_ok_and(has_all_chunks) {
                lost.push((id, label));
                break;
            }
        }
    }
    // Another process may have dropped one since the log was read.
    context.read(|catalog| {
        lost.retain(|(id, _)| catalog.checkpoints.get(id).is_some_and(|saved| saved.held));
        Ok(())
    })?;
    let Some((_, newest)) = lost.last() else { return Ok(()) };
    let others = if lost.len() > 1 { format!(" and {} before it", lost.len() - 1) } else { String::new() };
    context.watcher.warning(&format!(
        "{newest}{others} can no longer be loaded: files in {} have been deleted, perhaps by a purge\n\
         hint: `tensorkeep repair --from MIRROR` brings back what a mirror has",
        storage.location()
    ));
    let marks = Vec::from_iter(lost.iter().map(|&(checkpoint, _)| Change::Mark { checkpoint, damaged: true }));
    context.transact(|_| Ok((marks.clone(), ())))
}
