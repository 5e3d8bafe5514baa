//! What every operation works with: the storage, this process's view of it, and whoever is watching.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::catalog::Catalog;
use crate::chunk_index::ChunkIndex;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::layout;
use crate::ledger::Ledger;
use crate::log::Change;
use crate::pack_cache::PackCache;
use crate::process::{PerProcess, lock};
use crate::storage::Storage;
use crate::watch::{Unwatched, Watcher};

#[derive(Default)]
struct Caches {
    ledger: Mutex<Ledger>,
    index: Mutex<ChunkIndex>,
    packs: PackCache,
}

#[derive(Clone)]
pub(crate) struct Context {
    pub storage: Arc<dyn Storage>,
    pub watcher: Arc<dyn Watcher>,
    caches: Arc<PerProcess<Caches>>,
}

impl Context {
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self { storage, watcher: Arc::new(Unwatched), caches: Arc::default() }
    }

    pub fn watched(&self, watcher: Arc<dyn Watcher>) -> Self {
        Self { watcher, ..self.clone() }
    }

    fn with_ledger<T>(&self, work: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        let mut ledger = lock(&self.caches.get().ledger);
        let outcome = work(&mut ledger);
        let warnings = std::mem::take(&mut ledger.warnings);
        drop(ledger);
        warnings.iter().for_each(|warning| self.watcher.warning(warning));
        outcome
    }

    /// Looks at the catalog as of now. Fails where there is no store.
    pub fn read<T>(&self, look: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        self.with_ledger(|ledger| {
            ledger.catch_up(&*self.storage)?;
            if ledger.has_store() { look(&ledger.catalog) } else { Err(layout::no_store(&*self.storage)) }
        })
    }

    /// Like [`read`](Self::read), but a store that is yet to be made counts as empty.
    pub fn read_or_empty<T>(&self, look: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        self.with_ledger(|ledger| ledger.catch_up(&*self.storage).and_then(|()| look(&ledger.catalog)))
    }

    /// Looks at the catalog as it was last seen, without touching the storage.
    pub fn peek<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(&lock(&self.caches.get().ledger).catalog)
    }

    /// See [`Ledger::transact`].
    pub fn transact<T>(&self, decide: impl FnMut(&Catalog) -> Result<(Vec<Change>, T)>) -> Result<T> {
        self.with_ledger(|ledger| ledger.transact(&*self.storage, decide))
    }

    pub fn packs(&self) -> &PackCache {
        &self.caches.get().packs
    }

    pub fn index(&self) -> MutexGuard<'_, ChunkIndex> {
        lock(&self.caches.get().index)
    }

    /// Brings the chunk index and the pack cache up to the `live` packs.
    pub fn update_index(&self, live: &HashMap<Id, u64>) -> Result<()> {
        self.packs().retain(|pack| live.contains_key(&pack));
        while !self.index().update(&*self.storage, live) {
            self.check_interrupt()?;
        }
        Ok(())
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if self.watcher.interrupted() { Err(Error::interrupted()) } else { Ok(()) }
    }
}
