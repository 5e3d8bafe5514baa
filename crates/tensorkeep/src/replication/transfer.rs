//! Copies one checkpoint: its chunks, its manifests, and then the log entry that makes it exist there.

use super::history::Placement;
use super::protection::{NamedVersion, Protection};
use super::records::{CopiedContent, Records};
use super::source_reader::SourceReader;
use super::uploader::ChunkUploader;
use crate::catalog::Catalog;
use crate::checkpoint::load::CheckpointReader;
use crate::chunks::{Context, prepare_store, until_committed};
use crate::schema::log::{self, Change};
use crate::util::error::Result;
use crate::util::id::Id;

/// Chooses a checkpoint's placement from the destination's catalog, or refuses the copy.
type Arrange<'a> = dyn Fn(&Catalog) -> Result<Placement> + Sync + 'a;

pub(crate) struct Transfer<'a> {
    pub from: &'a Context,
    pub to: &'a Context,
    pub id: Id,
    /// The version that the ref named, if any. An alias in that ref moves at the destination.
    pub named: Option<&'a NamedVersion>,
}

impl Transfer<'_> {
    /// Returns the bytes written.
    pub fn run(&self, arrange: &Arrange) -> Result<u64> {
        let (label, records, protection) = self.from.read(|catalog| {
            let saved = catalog.resolve(&self.id.to_string())?;
            Ok((saved.record.label(), Records::of(catalog, &[self.id]), Protection::of(catalog, saved)))
        })?;
        self.copy(&records, &protection, arrange).map_err(|error| {
            let (from, to) = (self.from.storage.location(), self.to.storage.location());
            let error = error.context(format!("cannot copy {label} from {from} to {to}"));
            match error.is_damage() {
                true => error.hint("`tensorkeep verify` shows which checkpoints of the source are intact"),
                false => error,
            }
        })
    }

    fn copy(&self, records: &Records, protection: &Protection, arrange: &Arrange) -> Result<u64> {
        let source_reader = SourceReader::open(self.from, self.id)?;
        let (storage, uploader) = (&*self.to.storage, ChunkUploader::new(self.to, &source_reader));
        until_committed(|| {
            self.to.read_or_empty(|catalog| catalog.check_writable().and_then(|()| arrange(catalog)))?;
            prepare_store(self.to)?;
            let is_there = uploader.sent() == 0 && self.is_whole_there()?;
            let Some(packs) = (if is_there { Some(Vec::new()) } else { uploader.send_chunks()? }) else {
                return Ok(None);
            };
            let manifests = if is_there { Some(Vec::new()) } else { uploader.send_manifests()? };
            let Some(manifests) = manifests else { return Ok(None) };

            let done = self.to.transact(|catalog| {
                let Placement { sequence, changes: placement_changes } = arrange(catalog)?;
                let mut names = packs.iter().map(|pack| pack.name).chain(manifests.iter().map(|one| one.name));
                if !names.all(|name| uploader.is_unretired(catalog, name)) {
                    return Ok((Vec::new(), None));
                }
                let delivered = CopiedContent { id: self.id, sequence, manifests: &manifests, packs: &packs };
                let mut update = records.update_for(catalog, (!is_there).then_some(delivered));
                // This goes into the same entry, so that retention there never sees the checkpoint unprotected.
                protection.merge_into(catalog, self.named, &mut update);
                let mut changes = std::mem::take(&mut update.changes);
                match catalog.checkpoints.get(&self.id).filter(|saved| saved.held) {
                    None if is_there => return Ok((Vec::new(), None)),
                    Some(saved) if is_there && saved.damaged => {
                        changes.push(Change::Mark { checkpoint: self.id, damaged: false });
                    }
                    _ => {}
                }
                changes.extend(placement_changes);
                Ok((changes, Some(update)))
            })?;
            let Some(update) = done else { return Ok(None) };
            update.report(self.to);
            // Another process may have committed it, with an entry that is not durable yet.
            if is_there {
                log::sync(storage, self.to.peek(|catalog| catalog.next).saturating_sub(1))?;
            }
            self.to.summarise_index();
            Ok(Some(uploader.sent()))
        })
    }

    /// Any encoding counts, since sending the checkpoint again would undo a compaction.
    fn is_whole_there(&self) -> Result<bool> {
        Ok(self.to.peek(|catalog| super::holds(catalog, self.id))
            && CheckpointReader::is_safely_held(self.to, self.id)?)
    }
}
