//! Copies later annotations, pins and versions to a store that already holds the checkpoints.

use super::annotations::Annotations;
use super::protection::Protection;
use super::reconcile::append_if_any;
use super::run_edits::RunEdits;
use crate::catalog::Catalog;
use crate::chunks::Context;
use crate::schema::log::Change;
use crate::util::error::Result;
use crate::util::id::Id;

/// The changes that the destination lacks, and warnings about those that it cannot take.
#[derive(Default)]
pub(crate) struct Update {
    pub changes: Vec<Change>,
    warnings: Vec<String>,
}

impl Update {
    pub fn warn(&mut self, message: String, hint: &str) {
        self.warnings.push(format!("{message}\nhint: {hint}"));
    }

    /// Call this once the changes are in the log of `to`, and no lock is held.
    pub fn report(&self, to: &Context) {
        for warning in &self.warnings {
            to.watcher.warning(&format!("in {}, {warning}", to.storage.location()));
        }
    }
}

/// The annotations and protection, in one store, of the checkpoints of a run that another store holds.
pub(crate) struct RunMetadata {
    checkpoints: Vec<(Id, Annotations, Protection)>,
    edits: RunEdits,
}

impl RunMetadata {
    /// Uses the cached catalogs of both stores.
    pub fn of(run: &str, from: &Context, to: &Context) -> Self {
        let held: Vec<Id> =
            to.peek(|catalog| catalog.runs.get(run).iter().flat_map(|run| &run.held).map(|(_, id)| *id).collect());
        from.peek(|catalog| {
            let known = held.iter().filter_map(|id| catalog.checkpoints.get(id));
            let known = known.map(|saved| (saved.record.id, Annotations::of(saved), Protection::of(catalog, saved)));
            Self { checkpoints: known.collect(), edits: RunEdits::of(catalog, run) }
        })
    }

    fn for_catalog(&self, catalog: &Catalog) -> Update {
        let mut update = Update::default();
        for (_, annotations, protection) in self.checkpoints.iter().filter(|(id, ..)| super::holds(catalog, *id)) {
            annotations.merge_into(catalog, &mut update);
            protection.merge_into(catalog, None, &mut update);
        }
        update.changes.extend(self.edits.changes_for(catalog));
        update
    }

    pub fn send_to_mirror(&self, mirror: &Context) -> Result<()> {
        let mut update = mirror.peek(|catalog| self.for_catalog(catalog));
        if !update.changes.is_empty() {
            update = mirror.transact(|catalog| {
                let mut update = self.for_catalog(catalog);
                Ok((std::mem::take(&mut update.changes), update))
            })?;
        }
        update.report(mirror);
        Ok(())
    }

    /// Pins are not pulled, or a local unpin would never last. Conflicts are reported only by `send_to_mirror`.
    pub fn take_from_mirror(&self, local: &Context) -> Result<()> {
        let without_pins = |catalog: &Catalog| {
            let mut changes = self.for_catalog(catalog).changes;
            changes.retain(|change| !matches!(change, Change::Pin { .. }));
            changes
        };
        append_if_any(local, without_pins).map(drop)
    }
}
