//! What every operation works with: the storage, this process's caches of it, and the watcher.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use super::WrittenPack;
use super::index::ChunkIndex;
use super::pack_cache::PackCache;
use crate::catalog::Catalog;
use crate::catalog::cache::{CatalogCache, Decide, trusted_summary};
use crate::schema::history::Segment;
use crate::schema::layout;
use crate::schema::log::{self, Audit, Change};
use crate::storage::{self, Storage};
use crate::util::error::{Error, Result};
use crate::util::id::Id;
use crate::util::parallel::POLL;
use crate::util::process::{PerProcess, lock};
use crate::util::waiting;
use crate::util::watch::{Unwatched, Watcher};

/// The segments that each run had when it was last read.
type SegmentCache = Mutex<HashMap<String, Vec<Arc<Segment>>>>;

#[derive(Default)]
struct Caches {
    catalog: Mutex<CatalogCache>,
    index: Mutex<ChunkIndex>,
    packs: PackCache,
    segments: SegmentCache,
    warned_of: Mutex<HashSet<String>>,
}

#[derive(Clone)]
pub(crate) struct Context {
    pub storage: Arc<dyn Storage>,
    pub watcher: Arc<dyn Watcher>,
    caches: Arc<PerProcess<Caches>>,
    wanted_run: Option<Arc<str>>,
}

impl Context {
    pub fn open(location: &Path) -> Result<Self> {
        Self::new(storage::open(location)?)
    }

    pub fn new(storage: Arc<dyn Storage>) -> Result<Self> {
        // A remote store is not checked here: there is no watcher yet, so the wait could not be interrupted.
        if !storage.is_remote() {
            layout::look(&*storage)?;
        }
        Ok(Self { storage, watcher: Arc::new(Unwatched), caches: Arc::default(), wanted_run: None })
    }

    pub fn watched(&self, watcher: Arc<dyn Watcher>) -> Self {
        let storage = self.storage.watched(&watcher).unwrap_or_else(|| self.storage.clone());
        Self { storage, watcher, ..self.clone() }
    }

    /// A context for work that needs only this run's latest checkpoint, attempts, next sequence number and packs.
    ///
    /// Its catalog may be a run summary. A read through any other context loads the whole catalog.
    pub fn for_run(&self, run: &str) -> Self {
        Self { wanted_run: Some(run.into()), ..self.clone() }
    }

    /// Like [`for_run`](Self::for_run) if the ref can only mean a run's latest checkpoint. Otherwise a plain clone.
    pub fn for_ref(&self, reference: &str) -> Self {
        let run = reference.strip_suffix("@latest").or(Some(reference).filter(|word| Id::parse(word).is_none()));
        run.filter(|run| !run.contains(['/', '@', ':'])).map_or_else(|| self.clone(), |run| self.for_run(run))
    }

    fn has_only_one_run(&self) -> bool {
        lock(&self.caches.get().catalog).only_run.is_some()
    }

    /// Does `work`, which uses the storage, under a lock. The watcher can end a wait for the network, or for the lock.
    fn locked<S: Send, T: Send>(&self, state: &Mutex<S>, work: impl FnOnce(&mut S) -> Result<T> + Send) -> Result<T> {
        let (mut work, mut result) = (Some(work), None);
        self.under_lock(state, &mut |state| result = work.take().map(|work| work(state)))?;
        result.ok_or_else(|| Error::internal("work under a lock did not run"))?
    }

    fn under_lock<S: Send>(&self, state: &Mutex<S>, work: &mut (dyn FnMut(&mut S) + Send)) -> Result<()> {
        if !self.storage.is_remote() {
            work(&mut lock(state));
            return Ok(());
        }
        waiting::run_interruptible(&*self.watcher, &mut || {
            let mut state = loop {
                match state.try_lock() {
                    Ok(state) => break state,
                    Err(TryLockError::Poisoned(state)) => break state.into_inner(),
                    Err(TryLockError::WouldBlock) => waiting::sleep(&*self.watcher, POLL / 25)?,
                }
            };
            work(&mut state);
            Ok(())
        })
    }

    /// Does `work`, which uses the storage, on each item: on several at once if that is remote.
    pub fn each<I: Sync, T: Send>(&self, items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
        if self.storage.is_remote() {
            return waiting::par_map(&*self.watcher, items, work);
        }
        let in_turn = |(count, item): (usize, &I)| {
            if count % 64 == 63 {
                self.check_interrupt()?;
            }
            work(item)
        };
        items.iter().enumerate().map(in_turn).collect()
    }

    /// How many threads should read and decode, given that `cpu_threads` would keep the processor busy.
    pub fn readers(&self, cpu_threads: usize) -> usize {
        if self.storage.is_remote() { waiting::READS_IN_FLIGHT } else { cpu_threads }
    }

    fn with_catalog_cache<T: Send>(&self, work: impl FnOnce(&mut CatalogCache) -> Result<T> + Send) -> Result<T> {
        let (outcome, warnings) =
            self.locked(&self.caches.get().catalog, |cache| Ok((work(cache), std::mem::take(&mut cache.warnings))))?;
        warnings.iter().for_each(|warning| self.watcher.warning(warning));
        outcome
    }

    /// Brings the catalog up to date and calls `look` with it. Fails if there is no store.
    pub fn read<T: Send>(&self, look: impl FnOnce(&Catalog) -> Result<T> + Send) -> Result<T> {
        self.with_catalog_cache(|cache| {
            cache.catch_up(&*self.storage, self.wanted_run.as_deref())?;
            if cache.has_store() { look(&cache.catalog) } else { Err(layout::no_store(&*self.storage)) }
        })
    }

    /// Like [`read`](Self::read), but a store that is yet to be made counts as empty.
    pub fn read_or_empty<T: Send>(&self, look: impl FnOnce(&Catalog) -> Result<T> + Send) -> Result<T> {
        self.with_catalog_cache(|cache| {
            cache.catch_up(&*self.storage, self.wanted_run.as_deref()).and_then(|()| look(&cache.catalog))
        })
    }

    /// Looks at the cached catalog without I/O. It may be a run summary if all reads were [for one run](Self::for_run).
    pub fn peek<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(&lock(&self.caches.get().catalog).catalog)
    }

    /// Like [`peek`](Self::peek), but first loads the whole catalog if only a run summary is cached.
    pub fn peek_whole<T: Send>(&self, look: impl FnOnce(&Catalog) -> T + Send) -> Result<T> {
        if self.has_only_one_run() { self.read_or_empty(|catalog| Ok(look(catalog))) } else { Ok(self.peek(look)) }
    }

    /// See [`CatalogCache::transact`].
    pub fn transact<T: Send>(&self, mut decide: impl FnMut(&Catalog) -> Result<(Vec<Change>, T)> + Send) -> Result<T> {
        let mut result = None;
        self.append_decided(&mut |catalog| {
            let (changes, decided) = decide(catalog)?;
            result = Some(decided);
            Ok(changes)
        })?;
        result.ok_or_else(|| Error::internal("a transaction decided nothing"))
    }

    fn append_decided(&self, decide: &mut Decide) -> Result<()> {
        self.with_catalog_cache(|cache| cache.transact(&*self.storage, self.wanted_run.as_deref(), decide))
    }

    /// See [`CatalogCache::ensure_store`].
    pub fn ensure_store(&self) -> Result<()> {
        self.with_catalog_cache(|cache| cache.ensure_store(&*self.storage, self.wanted_run.as_deref()))
    }

    /// Reads every entry afresh.
    pub fn audit_log(&self) -> Result<Audit> {
        let summarised = || trusted_summary(&*self.storage, &mut None).map_or(0, |summary| summary.next);
        log::audit(&*self.storage, summarised, || self.check_interrupt())
    }

    /// Returns `true` only on the first call with this `subject`, so that a warning is given once.
    pub fn is_first_time(&self, subject: String) -> bool {
        lock(&self.caches.get().warned_of).insert(subject)
    }

    pub fn packs(&self) -> &PackCache {
        &self.caches.get().packs
    }

    pub fn segments(&self) -> &SegmentCache {
        &self.caches.get().segments
    }

    pub fn index(&self) -> MutexGuard<'_, ChunkIndex> {
        lock(&self.caches.get().index)
    }

    /// Updates the chunk index and the pack cache to match the `live` packs.
    pub fn update_index(&self, live: &HashMap<Id, u64>) -> Result<()> {
        self.packs().retain(|pack| live.contains_key(&pack));
        self.load_index_summary(live)?;
        self.read_indexes(live).map(|()| self.index().prune(live))
    }

    /// Like [`update_index`](Self::update_index) for the reusable packs, at a cost proportional to the new ones.
    ///
    /// If more than `most` packs would have to be opened, none is.
    pub fn index_reusable(&self, most: usize) -> Result<()> {
        let live = self.peek(|catalog| catalog.packs.len());
        let seen = Some(self.index()).filter(|index| !index.is_bloated(live)).and_then(|index| index.seen);
        let (now, mut packs, are_all) = self.peek(|catalog| {
            let now = (catalog.generation, catalog.arrivals.len());
            let new = seen
                .filter(|(generation, _)| *generation == now.0)
                .and_then(|(_, count)| catalog.arrivals.get(count..));
            let Some(new) = new else { return (now, catalog.reusable_packs(), true) };
            let new = new.iter().filter_map(|&name| catalog.reusable(name));
            (now, new.map(|pack| (pack.name, pack.size)).collect(), false)
        });
        self.load_index_summary(&packs)?;
        self.index().limit(&mut packs, most);
        if are_all {
            self.update_index(&packs)?;
        } else {
            self.packs().retain(|_| true);
            self.read_indexes(&packs)?;
        }
        self.index().seen = Some(now);
        Ok(())
    }

    /// Loads the chunk summary, unless the catalog is a run summary, which knows too few packs for that to pay.
    fn load_index_summary(&self, live: &HashMap<Id, u64>) -> Result<()> {
        if live.is_empty() || self.has_only_one_run() {
            return Ok(());
        }
        self.locked(&self.caches.get().index, |index| {
            index.load_summary_once(&*self.storage);
            Ok(())
        })
    }

    fn read_indexes(&self, packs: &HashMap<Id, u64>) -> Result<()> {
        while !self.locked(&self.caches.get().index, |index| index.update(&*self.storage, packs))? {
            self.check_interrupt()?;
        }
        Ok(())
    }

    /// Indexes packs that this process has just written, without reading them back.
    pub fn add_to_index(&self, packs: &[WrittenPack]) {
        let mut index = self.index();
        for WrittenPack { pack, hashes } in packs {
            index.add(pack.name, hashes.iter());
        }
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
