//! What a restore does with a mirror: it looks at both stores, and brings the newest into the local one.

use super::Mirror;
use super::history::{Placement, RunHistory};
use super::protection::NamedVersion;
use super::reconcile::{Histories, append_if_any};
use super::transfer::Transfer;
use super::update::RunMetadata;
use crate::catalog::{Catalog, Checkpoint};
use crate::chunks::Context;
use crate::curves::copy::copy_or_warn;
use crate::schema::layout;
use crate::schema::log::Change;
use crate::util::error::{ErrorKind, Result};
use crate::util::id::Id;

pub(crate) struct Fetch<'a> {
    local: &'a Context,
    pub mirror: Context,
    location: &'a Mirror,
    run: &'a str,
}

impl<'a> Fetch<'a> {
    pub fn new(local: &'a Context, mirror: &'a Mirror, run: &'a str) -> Result<Self> {
        Ok(Self { local, mirror: mirror.open(local)?, location: mirror, run })
    }

    fn histories(&self) -> Result<Histories> {
        let history = |context: &Context| context.read_or_empty(|catalog| Ok(RunHistory::resumable(catalog, self.run)));
        Ok(Histories { ours: history(self.local)?, theirs: history(&self.mirror)? })
    }

    pub fn mirror_is_ahead(&self) -> Result<bool> {
        Ok(self.histories()?.mirror_is_ahead())
    }

    /// Warns if the two stores have diverged. With `may_write`, it then brings them to one order.
    pub fn compare(&self, may_write: bool) -> Result<()> {
        if may_write {
            // A wrong path reads as an empty store, and only a write shows the difference.
            self.location.ensure(self.local)?;
            layout::ensure(&*self.local.storage)?;
        }
        let histories = self.histories()?;
        let mirror_wins = histories.mirror_is_ahead();
        if let Some(warning) = histories.warning(mirror_wins, &self.mirror.storage.location()) {
            self.local.watcher.warning(&warning);
        }
        if may_write { histories.reconcile(self.local, &self.mirror, mirror_wins, false).map(drop) } else { Ok(()) }
    }

    /// Pulls the newest checkpoint that is not known to be damaged, and the best, so that both refs resolve locally.
    pub fn pull_newest(&self) -> Result<()> {
        let is_lacking = |id| !self.local.peek(|catalog| holds(catalog, id));
        let pulled = |id| match self.pull(id) {
            Err(error) if error.is_damage() || *error.kind() == ErrorKind::NotFound => Ok(Err(error)),
            other => other.map(Ok),
        };
        let histories = self.histories()?;
        RunMetadata::of(self.run, &self.mirror, self.local).take_from_mirror(self.local)?;
        // Damage is not reported here, since the restore runs into it again.
        for id in histories.newest_first() {
            if !is_lacking(id) {
                break;
            }
            if pulled(id)?.is_ok() {
                // Retention spares a run's newest, so only the user can have dropped it.
                if let Some(latest) =
                    histories.theirs.head().filter(|latest| latest.id == id && histories.ours.knows(latest))
                {
                    self.local.watcher.warning(&format!(
                        "{} was removed here, but it is the newest in the mirror {}, so it is fetched again\n\
                         hint: remove it from both stores, or rewind to the one that the run should go on from",
                        latest.label, self.location
                    ));
                }
                break;
            }
        }
        let best = self.mirror.peek(|catalog| Some(catalog.best(self.run).filter(|best| !best.damaged)?.record.id));
        if let Some(Err(error)) = best.filter(|&id| is_lacking(id)).map(pulled).transpose()? {
            self.local
                .watcher
                .warning(&error.context("could not fetch the best checkpoint from the mirror").to_string());
        }
        Ok(())
    }

    /// The newest of both stores that is not among `skipped`.
    pub fn newest_but(&self, skipped: &[Checkpoint]) -> Result<Option<Checkpoint>> {
        let mut untried =
            self.histories()?.newest_first().into_iter().filter(|&id| skipped.iter().all(|one| one.id != id));
        Ok(untried.find_map(|id| {
            let view =
                |catalog: &Catalog| catalog.checkpoints.get(&id).filter(|one| one.held).map(|one| catalog.view(one));
            self.local.peek(view).or_else(|| self.mirror.peek(view))
        }))
    }

    /// Whether the mirror wins, if `reference` names a different model version in each store. Otherwise `None`.
    ///
    /// The mirror wins only for an alias that has been moved there, away from the version that it still names here.
    pub fn prefers_mirror_for(&self, reference: &str) -> Result<Option<bool>> {
        let Some((model, word)) = reference.split_once(':') else { return Ok(None) };
        let look = |catalog: &Catalog| {
            let (Ok(version), Some(model)) = (catalog.resolve_version(reference), catalog.models.get(model)) else {
                return Ok(None);
            };
            Ok(Some((version.checkpoint, model.history_of(word))))
        };
        let Some((ours, here)) = self.local.read_or_empty(look)? else { return Ok(None) };
        let Some((theirs, there)) = self.mirror.read_or_empty(look)? else { return Ok(None) };
        if ours.id == theirs.id {
            return Ok(None);
        }
        if there.is_ahead_of(&here) {
            return Ok(Some(true));
        }
        self.local.watcher.warning(&format!(
            "{reference} is {} here, but {} in the mirror {}; the local one is used\nhint: to choose, give the checkpoint's id",
            ours.label(),
            theirs.label(),
            self.location
        ));
        Ok(Some(false))
    }

    /// Copies a checkpoint from the mirror. This also repairs a damaged local copy.
    pub fn pull(&self, id: Id) -> Result<()> {
        self.pull_as(id, &id.to_string())
    }

    /// If `reference` is an alias of it in the mirror, it becomes one here.
    pub fn pull_as(&self, id: Id, reference: &str) -> Result<()> {
        let named = self.mirror.peek(|catalog| NamedVersion::of(catalog, reference));
        let transfer = Transfer { from: &self.mirror, to: self.local, id, named: named.as_ref() };
        let pulled = transfer.run(&|_| Ok(Placement::default()));
        if pulled.as_ref().is_err_and(|error| error.is_damage()) {
            mark_damaged(&self.mirror, id);
        }
        pulled?;
        // A fork shows the points that lead to the checkpoint that it began from.
        let other_run = self.mirror.peek(|catalog| Some(catalog.checkpoints.get(&id)?.record.run.clone()));
        other_run.filter(|run| run != self.run).map_or(Ok(()), |run| copy_or_warn(&self.mirror, self.local, &run))
    }
}

pub(crate) fn holds(catalog: &Catalog, id: Id) -> bool {
    catalog.checkpoints.get(&id).is_some_and(|saved| saved.held)
}

/// Records damage, so that retention never prefers a damaged checkpoint. A failure is ignored.
pub(crate) fn mark_damaged(context: &Context, checkpoint: Id) {
    let _ = append_if_any(context, |catalog| {
        let is_new = catalog.checkpoints.get(&checkpoint).is_some_and(|saved| !saved.damaged);
        if is_new { vec![Change::Mark { checkpoint, damaged: true }] } else { Vec::new() }
    });
}
