//! Notices kept checkpoints that a purge of old files has taken, so that they no longer outrank intact ones.

use std::collections::HashSet;

use crate::catalog::Content;
use crate::checkpoint::load::CheckpointReader;
use crate::chunks::Context;
use crate::schema::layout::{self, MANIFESTS, PACKS};
use crate::schema::log::Change;
use crate::util::error::{Result, split_damage};
use crate::util::id::Id;

/// Marks them as damaged, with a warning.
pub(super) fn mark_purged(context: &Context, run: &str) -> Result<()> {
    let storage = &*context.storage;
    if !storage.may_be_purged() {
        return Ok(());
    }
    let (manifests, packs) = (layout::list_ids(storage, MANIFESTS)?, layout::list_ids(storage, PACKS)?);
    let present: HashSet<Id> = manifests.into_iter().chain(packs).collect();
    let suspects: Vec<(Id, String)> = context.peek(|catalog| {
        let lacks_a_file = |content: &Content| {
            let live_packs = content.packs.iter().filter(|pack| catalog.packs.contains_key(pack));
            content
                .manifests
                .iter()
                .map(|manifest| &manifest.name)
                .chain(live_packs)
                .any(|name| !present.contains(name))
        };
        let suspects =
            catalog.resumable(run).filter(|saved| !saved.damaged && saved.content.as_deref().is_some_and(lacks_a_file));
        suspects.map(|saved| (saved.record.id, saved.record.label())).collect()
    });
    let mut lost = Vec::new();
    // Its chunks may have fresh copies in other packs. Finding that out takes a read, so it is done once.
    for (id, label) in suspects.into_iter().filter(|(id, _)| context.is_first_time(format!("files of {id}"))) {
        if split_damage(CheckpointReader::open(context, &id.to_string()).and_then(CheckpointReader::check_whole))?
            .is_err()
        {
            lost.push((id, label));
        }
    }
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
