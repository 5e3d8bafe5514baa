//! What a mirror adds to restoring and waiting.

use std::path::Path;

use super::Attempt;
use crate::catalog::{Catalog, Checkpoint};
use crate::checkpoint::load::CheckpointReader;
use crate::chunks::Context;
use crate::curves;
use crate::interop::reader::Reader;
use crate::interop::source::SourceName;
use crate::replication::{Fetch, holds};
use crate::util::error::{Error, ErrorKind, Result, split_damage};
use crate::util::id::Id;

impl Attempt {
    /// Brings the local store up to date from the mirror, if there is one. Fails if that cannot be reached.
    ///
    /// Every kind of restore begins with this. Afterwards the local store holds the latest and the best checkpoint of
    /// both stores. A read-only attempt copies nothing, and later reads from the mirror itself.
    pub fn pull_from_mirror(&self) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        self.state().map(drop)?;
        if let Some(mirror_worker) = &self.mirror_worker {
            mirror_worker.wait_until_idle(&*self.context.watcher)?;
        }
        if self.restart_is_unrecorded() {
            return Ok(());
        }
        let pulled = Fetch::new(&self.context, mirror, self.run()).and_then(|fetch| {
            fetch.compare(self.enabled)?;
            if self.enabled { fetch.pull_newest() } else { Ok(()) }
        });
        pulled.map_err(|error| match error.is_storage() {
            true => {
                error.context(format!("cannot look for a newer checkpoint in the mirror {mirror}, or cannot fetch it"))
            }
            false => error,
        })?;
        if let Some(mirror_worker) = &self.mirror_worker {
            curves::copy::copy_or_warn(&mirror.open(&self.context)?, &self.context, self.run())?;
            if !self.writer.has_begun() {
                // The rules apply in the mirror too, which may hold far more than a new machine does.
                self.writer.warn_of_stricter_rules(&[&mirror.open(&self.context)?, &self.context])?;
            }
            // The start is recorded only now, so that it inherits the settings of the attempts that were pulled.
            self.writer.begin(&self.context).or_else(|error| if error.is_storage() { Ok(()) } else { Err(error) })?;
            mirror_worker.request_sync();
        }
        Ok(())
    }

    /// Returns once the mirror has every checkpoint that is durable here and kept. Fails if it stays out of reach.
    pub fn wait_for_mirror(&self) -> Result<()> {
        let waited = self.mirror_worker.as_ref().map_or(Ok(()), |worker| worker.wait(&*self.context.watcher));
        self.with_all_ranks_if_stopping(waited)
    }

    pub(super) fn fetch(&self) -> Result<Option<Fetch<'_>>> {
        self.mirror.as_ref().map(|mirror| Fetch::new(&self.context, mirror, self.run())).transpose()
    }

    /// Tries the local copy, and if that is missing or damaged, the mirror's.
    pub(super) fn load_from_either<T>(
        &self,
        local: &Context,
        checkpoint: &Checkpoint,
        load: &mut impl FnMut(Reader) -> Result<T>,
    ) -> Result<T> {
        let mut load_from = |context: &Context| Reader::open(context, &checkpoint.id.to_string()).and_then(&mut *load);
        let is_held = |catalog: &Catalog| holds(catalog, checkpoint.id);
        let Some(fetch) = self.fetch()?.filter(|fetch| fetch.mirror.peek(is_held)) else {
            return load_from(local);
        };
        if self.context.peek(is_held) {
            match load_from(&self.context) {
                Err(error) if error.is_damage() => {
                    self.context.watcher.warning(&format!("{}; trying the mirror's copy", error.message()));
                }
                other => return other,
            }
        }
        if self.enabled {
            fetch.pull(checkpoint.id).and_then(|()| load_from(&self.context))
        } else {
            load_from(&fetch.mirror)
        }
    }

    pub(super) fn is_held_anywhere(&self, id: Id) -> Result<bool> {
        let is_held = |context: &Context| context.read_or_empty(|catalog| Ok(holds(catalog, id)));
        Ok(is_held(&self.context)? || self.fetch()?.map_or(Ok(false), |fetch| is_held(&fetch.mirror))?)
    }

    /// Returns the store to read `source` from, and its name there. A missing or damaged local copy is pulled first.
    pub(super) fn locate(&self, source: &SourceName) -> Result<(Context, SourceName)> {
        let unchanged = Ok((self.context.clone(), source.clone()));
        let (Some(fetch), SourceName::Ref(reference) | SourceName::Text(reference)) = (self.fetch()?, source) else {
            return unchanged;
        };
        let find = |context: &Context| {
            let found = context.read(|catalog| {
                catalog.resolve(reference).and_then(|saved| saved.held_content().map(|_| saved.record.id))
            });
            let is_absent = |error: &Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid);
            found.map(Some).or_else(|error| if is_absent(&error) { Ok(None) } else { Err(error) })
        };
        if matches!(source, SourceName::Text(text) if Path::new(text).exists()) {
            return unchanged;
        }
        let prefers_mirror = match fetch.prefers_mirror_for(reference)? {
            Some(prefers_mirror) => prefers_mirror,
            // Nothing was pulled for a read-only attempt, so what is latest or best here may be out of date.
            None => (!self.enabled && fetch.mirror_is_ahead()?) || find(&self.context)?.is_none(),
        };
        if !prefers_mirror {
            let Some(id) = find(&self.context)?.filter(|&id| fetch.mirror.peek(|catalog| holds(catalog, id))) else {
                return unchanged;
            };
            // The caller loads only once, so damage has to show before that.
            let Err(damage) = split_damage(
                CheckpointReader::open(&self.context, &id.to_string()).and_then(CheckpointReader::check_whole),
            )?
            else {
                return unchanged;
            };
            self.context.watcher.warning(&format!("{}; trying the mirror's copy", damage.message()));
            let context = if self.enabled { fetch.pull(id).map(|()| self.context.clone())? } else { fetch.mirror };
            return Ok((context, SourceName::Ref(id.to_string())));
        }
        let Some(id) = find(&fetch.mirror)? else { return unchanged };
        let context =
            if self.enabled { fetch.pull_as(id, reference).map(|()| self.context.clone())? } else { fetch.mirror };
        Ok((context, SourceName::Ref(id.to_string())))
    }
}
