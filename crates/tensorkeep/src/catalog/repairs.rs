//! What a repair does to the catalog, and what is in doubt until there is one.

use std::sync::Arc;

use super::{Catalog, CheckpointEntry, Content, LivePack};
use crate::schema::log::{AFTER_MISSING, Mended, Repair, entry_key};
use crate::schema::summary;
use crate::util::error::Error;
use crate::util::id::Id;

impl Catalog {
    pub(super) fn repair(&mut self, Repair { catalog, doubtful, mended }: Repair) {
        if let Some(bytes) = catalog {
            // Processes may have seen different parts of the lost entries. This summary makes them agree.
            let Ok(restated) = summary::CATALOG.open(&bytes, "a repair") else {
                self.unknown = Some(self.next);
                return;
            };
            let Self { next, retired, generation, unknown, closed_by, .. } = std::mem::take(self);
            *self =
                Self { next, retired, retired_since: next, generation: generation + 1, unknown, closed_by, ..restated };
        }
        for pack in doubtful {
            self.name_pack(&pack);
            self.packs.entry(pack.name).and_modify(|pack| pack.doubtful = true);
        }
        mended.into_iter().for_each(|mended| self.mend(mended));
    }

    fn mend(&mut self, Mended { checkpoint, manifests, packs }: Mended) {
        packs.iter().for_each(|pack| self.name_pack(pack));
        let Some(content) = self.checkpoints.get_mut(&checkpoint).and_then(|saved| saved.content.as_mut()) else {
            return;
        };
        content.manifests.iter().for_each(|manifest| _ = self.manifests.remove(&manifest.name));
        self.manifests.extend(manifests.iter().map(|manifest| (manifest.name, checkpoint)));
        *content = Arc::new(Content { manifests, packs: packs.iter().map(|pack| pack.name).collect() });
    }

    /// Marks the entries up to the end of a `longer` catalog as lost, if that was built from the same log.
    pub fn mark_lost_up_to(&mut self, longer: &Self) {
        let agrees =
            |(id, saved): (&Id, &CheckpointEntry)| longer.checkpoints.get(id).is_some_and(|it| it.entry == saved.entry);
        if longer.next > self.next && self.checkpoints.iter().any(agrees) {
            let cause = format!("{} is missing, although a summary covers it", entry_key(self.next));
            self.mark_lost(longer.next - 1, Error::damaged(cause));
        }
    }

    /// Whether the whole log went missing, so that nobody can tell which runs there were.
    pub fn has_lost_its_log(&self) -> bool {
        self.lost.as_ref().is_some_and(|(last, _)| last + 1 == AFTER_MISSING)
    }

    /// Whether a lost entry may have retired a pack that seems to be live.
    pub fn may_be_retired(&self, pack: &LivePack) -> bool {
        pack.doubtful || self.lost.as_ref().is_some_and(|(lost, _)| pack.first_named <= *lost)
    }
}
