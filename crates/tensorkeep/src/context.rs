//! What every operation works with: the storage, this process's view of it, and whoever is watching.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use crate::catalog::Catalog;
use crate::chunk_index::ChunkIndex;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::layout;
use crate::ledger::Ledger;
use crate::log::Change;
use crate::pack_cache::PackCache;
use crate::parallel::POLL;
use crate::process::{PerProcess, lock};
use crate::storage::Storage;
use crate::waiting;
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
        let storage = self.storage.watched(&watcher).unwrap_or_else(|| self.storage.clone());
        Self { storage, watcher, caches: self.caches.clone() }
    }

    /// Does `work`, which uses the storage, under a lock. The watcher can end a wait for the network, or for the lock.
    fn locked<S: Send, T: Send>(&self, state: &Mutex<S>, work: impl FnOnce(&mut S) -> Result<T> + Send) -> Result<T> {
        if !self.storage.is_remote() {
            return work(&mut lock(state));
        }
        waiting::aside(&*self.watcher, || {
            loop {
                match state.try_lock() {
                    Ok(mut state) => return work(&mut state),
                    Err(TryLockError::Poisoned(state)) => return work(&mut state.into_inner()),
                    Err(TryLockError::WouldBlock) => waiting::sleep(&*self.watcher, POLL / 25)?,
                }
            }
        })
    }

    /// Does `work`, which uses the storage, on each item: on several at once if that is remote.
    pub fn each<I: Sync, T: Send>(&self, items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
        if self.storage.is_remote() {
            return waiting::at_once(&*self.watcher, items, work);
        }
        let in_turn = |(count, item): (usize, &I)| {
            if count % 64 == 63 {
                self.check_interrupt()?;
            }
            work(item)
        };
        items.iter().enumerate().map(in_turn).collect()
    }

    /// How many threads should read and decode, if `for_the_cores` would keep the processor busy.
    pub fn readers(&self, for_the_cores: usize) -> usize {
        if self.storage.is_remote() { waiting::READS_IN_FLIGHT } else { for_the_cores }
    }

    fn with_ledger<T: Send>(&self, work: impl FnOnce(&mut Ledger) -> Result<T> + Send) -> Result<T> {
        let (outcome, warnings) =
            self.locked(&self.caches.get().ledger, |ledger| Ok((work(ledger), std::mem::take(&mut ledger.warnings))))?;
        warnings.iter().for_each(|warning| self.watcher.warning(warning));
        outcome
    }

    /// Looks at the catalog as of now. Fails where there is no store.
    pub fn read<T: Send>(&self, look: impl FnOnce(&Catalog) -> Result<T> + Send) -> Result<T> {
        self.with_ledger(|ledger| {
            ledger.catch_up(&*self.storage)?;
            if ledger.has_store() { look(&ledger.catalog) } else { Err(layout::no_store(&*self.storage)) }
        })
    }

    /// Like [`read`](Self::read), but a store that is yet to be made counts as empty.
    pub fn read_or_empty<T: Send>(&self, look: impl FnOnce(&Catalog) -> Result<T> + Send) -> Result<T> {
        self.with_ledger(|ledger| ledger.catch_up(&*self.storage).and_then(|()| look(&ledger.catalog)))
    }

    /// Looks at the catalog as it was last seen, without touching the storage.
    pub fn peek<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(&lock(&self.caches.get().ledger).catalog)
    }

    /// See [`Ledger::transact`].
    pub fn transact<T: Send>(&self, decide: impl FnMut(&Catalog) -> Result<(Vec<Change>, T)> + Send) -> Result<T> {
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
        self.add_to_index(live).map(|()| self.index().prune(live))
    }

    /// Like [`update_index`](Self::update_index) for the packs that may be shared, at a cost that goes by how many are new.
    ///
    /// If more than `most` would have to be opened, none of those is.
    pub fn index_reusable(&self, most: usize) -> Result<()> {
        let live = self.peek(|catalog| catalog.packs.len());
        let seen = Some(self.index()).filter(|index| !index.is_bloated(live)).and_then(|index| index.seen);
        let (now, mut packs, are_all) = self.peek(|catalog| {
            let now = (catalog.doubts, catalog.arrivals.len());
            let new = seen.filter(|(doubts, _)| *doubts == now.0).and_then(|(_, count)| catalog.arrivals.get(count..));
            let Some(new) = new else { return (now, catalog.reusable_packs(), true) };
            let new = new.iter().filter_map(|&name| catalog.reusable(name));
            (now, new.map(|pack| (pack.name, pack.size)).collect(), false)
        });
        self.locked(&self.caches.get().index, |index| {
            index.limit(&*self.storage, &mut packs, most);
            Ok(())
        })?;
        if are_all {
            self.update_index(&packs)?;
        } else {
            self.packs().retain(|_| true);
            self.add_to_index(&packs)?;
        }
        self.index().seen = Some(now);
        Ok(())
    }

    fn add_to_index(&self, packs: &HashMap<Id, u64>) -> Result<()> {
        while !self.locked(&self.caches.get().index, |index| index.update(&*self.storage, packs))? {
            self.check_interrupt()?;
        }
        Ok(())
    }

    /// Writes a summary of the chunk index if one is due. A failure costs only time.
    pub fn summarise_index(&self) {
        let entries = self.peek(|catalog| catalog.next);
        let _ = self.locked(&self.caches.get().index, |index| index.summarise(&*self.storage, entries));
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if self.watcher.interrupted() { Err(Error::interrupted()) } else { Ok(()) }
    }
}
