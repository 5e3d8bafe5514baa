//! Keeps a catalog up to date with the log, and appends entries that were decided on its latest state.

use super::{Catalog, MIN_FOR_RUN_SUMMARIES, RunSummaries};
use crate::schema::envelope::FORMAT_VERSION;
use crate::schema::layout::{self, LOG, Presence, manifest_key};
use crate::schema::log::{self, Change, Entry, Step};
use crate::schema::{purge, summary};
use crate::storage::Storage;
use crate::util::error::{Error, Result, split_damage};
use crate::util::fail_point;
use crate::util::id::Id;

/// The minimum number of entries between two summaries.
const SUMMARY_INTERVAL: u64 = 100;
/// The minimum for a remote store, where each entry after the summary costs a request.
const REMOTE_SUMMARY_INTERVAL: u64 = 8;

#[derive(Default)]
pub(crate) struct CatalogCache {
    pub catalog: Catalog,
    /// The caller passes these to the watcher once it holds no lock.
    pub warnings: Vec<String>,
    found: Option<Presence>,
    /// How many entries the newest known summary covers.
    summarised: u64,
    /// How many entries the newest known run summaries cover.
    runs_summarised: u64,
    /// The name of the run, while `catalog` is a run summary. Once the whole catalog is loaded, it stays loaded.
    pub only_run: Option<String>,
    /// The last entry that this cache wrote, which is therefore known to be durable.
    own_entry: Option<Id>,
    /// The newest summary whose last entry was not found. It is compared with the log once that has been read.
    unconfirmed: Option<Catalog>,
    /// Whether this cache has marked the log as empty, and has written no entry since.
    has_marked_empty: bool,
}

/// Returns the changes to append, given the current catalog.
pub(crate) type Decide<'a> = dyn FnMut(&Catalog) -> Result<Vec<Change>> + Send + 'a;

impl CatalogCache {
    /// Whether there was a store at the last catch-up.
    pub fn has_store(&self) -> bool {
        matches!(self.found, Some(Presence::Store | Presence::UnmarkedStore))
    }

    /// Prepares the store for packs and manifests, if the last catch-up showed that it is not ready.
    pub fn ensure_store(&mut self, storage: &dyn Storage, wanted_run: Option<&str>) -> Result<()> {
        if self.found != Some(Presence::Store) {
            layout::ensure(storage)?;
            self.catch_up(storage, wanted_run)?;
        }
        if self.catalog.next == 0 {
            log::mark_empty(storage)?;
            self.has_marked_empty = true;
        }
        Ok(())
    }

    /// Reads the new log entries. With a `wanted_run`, the catalog may come from that run's summary and know no other.
    pub fn catch_up(&mut self, storage: &dyn Storage, wanted_run: Option<&str>) -> Result<()> {
        let found = layout::look(storage)?;
        if found == Presence::UnmarkedStore && self.found != Some(found) {
            self.warnings.push(layout::damaged_marker(storage));
        }
        let is_first_look = self.found.is_none();
        if let Some(run) = wanted_run.filter(|_| is_first_look && found == Presence::Store) {
            self.start_with_one_run(storage, run);
        }
        if self.only_run.is_some() {
            self.found = Some(found);
            if self.only_run.as_deref() == wanted_run && self.catch_up_one_run(storage)? {
                return Ok(());
            }
        }
        let had_only_one_run = self.only_run.take().is_some();
        if is_first_look
            || had_only_one_run
            || !matches_log(storage, &self.catalog)?
            || lost_entry_is_back(storage, &self.catalog)?
        {
            self.reload(storage);
        }
        self.found = Some(found);
        if found == Presence::NoStore {
            return Ok(());
        }
        let was_complete = self.catalog.check_complete().is_ok();
        let walked = log::walk(storage, self.catalog.next, |step| {
            match step {
                Step::Entry(entry) => self.catalog.apply(entry.body, entry.writer),
                Step::Lost { last, cause } => self.catalog.mark_lost(last, cause),
            }
            Ok(())
        });
        if let Some(summary) = self.unconfirmed.take_if(|_| walked.is_ok()) {
            self.catalog.mark_lost_up_to(&summary);
        }
        if walked.is_ok()
            && self.catalog.last_entry.is_none()
            && self.catalog.lost.is_none()
            && log::is_missing(storage)?
        {
            let cause =
                Error::damaged(format!("{LOG}/ is missing or empty, although the store has packs or manifests"));
            self.catalog.mark_lost(log::AFTER_MISSING - 1, cause);
        }
        if was_complete && let Err(error) = self.catalog.check_complete() {
            self.warnings
                .push(error.context(format!("part of the log in {} is unreadable", storage.location())).to_string());
        }
        walked
    }

    fn start_with_one_run(&mut self, storage: &dyn Storage, run: &str) {
        if let Some(catalog) = summary::RUNS.newest(storage, Some).and_then(|all: RunSummaries| all.open(run)) {
            (self.runs_summarised, self.only_run) = (catalog.next, Some(run.into()));
            self.catalog = catalog;
            self.catalog.retired_since = self.runs_summarised;
        }
    }

    /// Returns `false` if the whole catalog is needed after all, which includes when new run summaries are due.
    fn catch_up_one_run(&mut self, storage: &dyn Storage) -> Result<bool> {
        let mut is_usable =
            self.catalog.next < self.runs_summarised + min_interval(storage) && matches_log(storage, &self.catalog)?;
        if is_usable {
            log::walk(storage, self.catalog.next, |step| {
                match step {
                    Step::Entry(entry) if is_usable && entry.body.changes.iter().all(Change::fits_run_summary) => {
                        self.catalog.apply(entry.body, entry.writer);
                    }
                    _ => is_usable = false,
                }
                Ok(())
            })?;
        }
        let is_recent = self.catalog.next < self.runs_summarised + min_interval(storage);
        Ok(is_usable && is_recent && self.only_run.as_ref().is_some_and(|run| self.catalog.is_enough_for(run)))
    }

    /// Starts over from the newest trusted summary: on first use, or after the store was replaced or restored.
    fn reload(&mut self, storage: &dyn Storage) {
        let generation = self.catalog.generation + 1;
        self.unconfirmed = None;
        self.catalog = trusted_summary(storage, &mut self.unconfirmed).unwrap_or_default();
        self.catalog.generation = generation;
        self.catalog.retired_since = self.catalog.next;
        self.summarised = self.catalog.next;
    }

    /// Appends the changes that `decide` returns, if any. After a lost race it is asked again.
    pub fn transact(&mut self, storage: &dyn Storage, wanted_run: Option<&str>, decide: &mut Decide) -> Result<()> {
        loop {
            self.catch_up(storage, wanted_run)?;
            if !self.has_store() {
                return Err(layout::no_store(storage));
            }
            let log_is_old = self.relies_on_old_entries(storage).unwrap_or(false);
            if log_is_old && self.only_run.is_some() {
                self.catch_up(storage, None)?;
            }
            let changes = decide(&self.catalog)?;
            if changes.is_empty() {
                return Ok(());
            }
            self.catalog.check_writable()?;
            // The previous entry's writer may have died before syncing it, and a power cut must leave no gap.
            if let Some((before, _)) = self.catalog.last_entry.filter(|(_, id)| Some(*id) != self.own_entry)
                && !fail_point::is_off("sync-previous-entry")
            {
                log::sync(storage, before)?;
            }
            let entry = Entry { number: self.catalog.next, id: Id::random()?, changes };
            if log::append(storage, &entry, &mut self.warnings)? {
                self.own_entry = Some(entry.id);
                if std::mem::take(&mut self.has_marked_empty) || entry.number == 0 {
                    log::unmark_empty(storage);
                }
                self.catalog.apply(entry, FORMAT_VERSION);
                self.summarise(storage, log_is_old);
                // A failure is ignored: the log is enough to identify the store, and the next entry tries again.
                let _ = layout::renew_if_old(storage);
                return Ok(());
            }
        }
    }

    /// Whether opening the store needs an entry that a purge may soon delete.
    fn relies_on_old_entries(&self, storage: &dyn Storage) -> Result<bool> {
        if !storage.may_be_purged() || self.catalog.next == 0 {
            return Ok(false);
        }
        let newest = summary::CATALOG.covered(storage).unwrap_or(0);
        // A summary that this cache has neither read nor written may be damaged.
        let covered = if self.only_run.is_some() { newest } else { newest.min(self.summarised) };
        purge::is_old_or_gone(storage, &log::entry_key(covered.saturating_sub(1)))
    }

    fn summarise(&mut self, storage: &dyn Storage, log_is_old: bool) {
        let (next, count, minimum) = (self.catalog.next, self.catalog.checkpoints.len(), min_interval(storage));
        if self.only_run.is_some() || self.catalog.check_complete().is_err() {
            return;
        }
        // The interval grows with the catalog, so that summaries cost each entry about the same.
        let interval = minimum.max(count as u64 / if storage.is_remote() { 512 } else { 16 });
        if log_is_old || next >= self.summarised + interval {
            self.summarised = next;
            let written = summary::CATALOG.replace(storage, next, &self.catalog);
            if log_is_old && let Err(error) = written {
                let error = error.context("could not renew log entries over 9 days old, which a purge may delete");
                self.warnings.push(error.to_string());
            }
        }
        if count >= MIN_FOR_RUN_SUMMARIES && next >= self.runs_summarised + minimum {
            self.runs_summarised = summary::RUNS.covered(storage).filter(|&count| count <= next).unwrap_or(0);
            if next >= self.runs_summarised + minimum {
                self.runs_summarised = next;
                let _ = RunSummaries::of(&self.catalog).and_then(|runs| summary::RUNS.replace(storage, next, &runs));
            }
        }
    }
}

fn min_interval(storage: &dyn Storage) -> u64 {
    if storage.is_remote() { REMOTE_SUMMARY_INTERVAL } else { SUMMARY_INTERVAL }
}

/// The newest catalog summary that matches this store's log. The newest one that does not is left in `unconfirmed`.
pub(crate) fn trusted_summary(storage: &dyn Storage, unconfirmed: &mut Option<Catalog>) -> Option<Catalog> {
    summary::CATALOG.newest(storage, |mut catalog: Catalog| {
        if matches_log(storage, &catalog).unwrap_or(false) {
            return Some(catalog);
        }
        if outlives_its_entries(storage, &catalog).unwrap_or(false) {
            catalog.last_entry = None;
            return Some(catalog);
        }
        unconfirmed.get_or_insert(catalog);
        None
    })
}

/// Whether every entry that `summary` covers is gone, and either the next entry or a manifest ties it to this store.
fn outlives_its_entries(storage: &dyn Storage, summary: &Catalog) -> Result<bool> {
    if let Some(first) = log::first(storage)?.filter(|&first| first <= summary.next) {
        return Ok(first == summary.next);
    }
    for &name in summary.manifests.keys() {
        if storage.stat(&manifest_key(name))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the store's log is still the one that `catalog` was built from.
fn matches_log(storage: &dyn Storage, catalog: &Catalog) -> Result<bool> {
    let Some((number, id)) = catalog.last_entry else { return Ok(true) };
    let entry = split_damage(log::read(storage, number))?;
    Ok(matches!(entry, Ok(Some(entry)) if entry.body.id == id))
}

/// Whether the last entry that `catalog` had to skip can be read now.
fn lost_entry_is_back(storage: &dyn Storage, catalog: &Catalog) -> Result<bool> {
    let Some((number, _)) = catalog.lost else { return Ok(false) };
    if catalog.has_lost_its_log() && catalog.next == log::AFTER_MISSING && catalog.last_entry.is_none() {
        return log::exists(storage);
    }
    Ok(matches!(split_damage(log::read(storage, number))?, Ok(Some(_))))
}
