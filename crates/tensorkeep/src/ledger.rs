//! Keeps a catalog up with the log, and adds entries that were decided on the very latest one.

use crate::catalog::{Catalog, LEAST_FOR_NARROW, Narrow};
use crate::envelope::FORMAT_VERSION;
use crate::error::{Result, split_damage};
use crate::id::Id;
use crate::layout::{self, Found};
use crate::log::{self, Change, Entry, Step};
use crate::storage::Storage;
use crate::summary;

/// A summary is written after this many entries at the least.
const SUMMARY_INTERVAL: u64 = 100;
/// Where each entry since then costs a request.
const REMOTE_SUMMARY_INTERVAL: u64 = 8;

#[derive(Default)]
pub(crate) struct Ledger {
    pub catalog: Catalog,
    /// For the caller to pass on once it holds no lock.
    pub warnings: Vec<String>,
    found: Option<Found>,
    /// How many entries the newest known summary covers.
    summarised: u64,
    /// The same for narrow catalogs.
    narrowed: u64,
    /// The one run that the catalog is about, while it is a narrow one. Once whole, it stays so.
    pub narrow: Option<String>,
    /// The last entry that this has written, and so knows to be durable.
    own_entry: Option<Id>,
    /// The newest summary, if its last entry was not found, until the log has been read to its end.
    unconfirmed: Option<Catalog>,
}

impl Ledger {
    /// Whether there was a store at the last catch-up.
    pub fn has_store(&self) -> bool {
        matches!(self.found, Some(Found::Store | Found::UnmarkedStore))
    }

    /// With a `focus`, the catalog may be a narrow one of that run.
    pub fn catch_up(&mut self, storage: &dyn Storage, focus: Option<&str>) -> Result<()> {
        let found = layout::look(storage)?;
        if found == Found::UnmarkedStore && self.found != Some(found) {
            self.warnings.push(layout::damaged_marker(storage));
        }
        let is_first_look = self.found.is_none();
        if is_first_look && found == Found::Store {
            focus.inspect(|run| self.start_narrow(storage, run));
        }
        if self.narrow.is_some() {
            self.found = Some(found);
            if self.narrow.as_deref() == focus && self.catch_up_narrow(storage)? {
                return Ok(());
            }
        }
        let was_narrow = self.narrow.take().is_some();
        if is_first_look || was_narrow || !continues(storage, &self.catalog)? || is_mended(storage, &self.catalog)? {
            self.start_afresh(storage);
        }
        self.found = Some(found);
        if found == Found::NoStore {
            return Ok(());
        }
        let was_complete = self.catalog.check_complete().is_ok();
        let walked = log::walk(storage, self.catalog.next, |step| {
            match step {
                Step::Entry(entry) => self.catalog.apply(entry.body, entry.writer),
                Step::Lost { last, cause } => self.catalog.lose(last, cause),
            }
            Ok(())
        });
        if let Some(summary) = self.unconfirmed.take_if(|_| walked.is_ok()) {
            self.catalog.lose_up_to(&summary);
        }
        if let (true, Err(error)) = (was_complete, self.catalog.check_complete()) {
            self.warnings
                .push(error.context(format!("part of the log in {} is unreadable", storage.location())).to_string());
        }
        walked
    }

    fn start_narrow(&mut self, storage: &dyn Storage, run: &str) {
        if let Some(catalog) = summary::NARROW.newest(storage, Some).and_then(|all: Narrow| all.open(run)) {
            (self.narrowed, self.narrow) = (catalog.next, Some(run.into()));
            self.catalog = catalog;
            self.catalog.retired_since = self.narrowed;
        }
    }

    /// Returns `false` if the whole catalog is needed after all. That is also so once new narrow ones are due.
    fn catch_up_narrow(&mut self, storage: &dyn Storage) -> Result<bool> {
        let mut suits =
            self.catalog.next < self.narrowed + least_interval(storage) && continues(storage, &self.catalog)?;
        let walked = suits.then(|| {
            log::walk(storage, self.catalog.next, |step| {
                match step {
                    Step::Entry(entry) if suits && entry.body.changes.iter().all(Change::suits_narrow) => {
                        self.catalog.apply(entry.body, entry.writer);
                    }
                    _ => suits = false,
                }
                Ok(())
            })
        });
        walked.transpose()?;
        let is_recent = self.catalog.next < self.narrowed + least_interval(storage);
        Ok(suits && is_recent && self.narrow.as_ref().is_some_and(|run| self.catalog.is_enough_for(run)))
    }

    /// For a first look, and for a store that was replaced or mended under us.
    fn start_afresh(&mut self, storage: &dyn Storage) {
        let doubts = self.catalog.doubts + 1;
        self.unconfirmed = None;
        let confirmed = |catalog: Catalog| {
            if continues(storage, &catalog).unwrap_or(false) {
                return Some(catalog);
            }
            self.unconfirmed.get_or_insert(catalog);
            None
        };
        self.catalog = summary::CATALOG.newest(storage, confirmed).unwrap_or_default();
        self.catalog.doubts = doubts;
        self.catalog.retired_since = self.catalog.next;
        self.summarised = self.catalog.next;
    }

    /// Appends the changes that `decide` returns, if any. After a lost race it is asked again.
    pub fn transact<T>(
        &mut self,
        storage: &dyn Storage,
        focus: Option<&str>,
        mut decide: impl FnMut(&Catalog) -> Result<(Vec<Change>, T)>,
    ) -> Result<T> {
        loop {
            self.catch_up(storage, focus)?;
            if !self.has_store() {
                return Err(layout::no_store(storage));
            }
            let (changes, outcome) = decide(&self.catalog)?;
            if changes.is_empty() {
                return Ok(outcome);
            }
            self.catalog.check_writable()?;
            // Its writer may have died before syncing it, and a power cut must leave no gap before ours.
            if let Some((before, _)) = self.catalog.last_entry.filter(|(_, id)| Some(*id) != self.own_entry) {
                log::sync(storage, before)?;
            }
            let entry = Entry { number: self.catalog.next, id: Id::random()?, changes };
            if log::append(storage, &entry)? {
                self.own_entry = Some(entry.id);
                self.catalog.apply(entry, FORMAT_VERSION);
                self.summarise(storage);
                return Ok(outcome);
            }
        }
    }

    fn summarise(&mut self, storage: &dyn Storage) {
        let (next, count, least) = (self.catalog.next, self.catalog.checkpoints.len(), least_interval(storage));
        if self.narrow.is_some() || self.catalog.check_complete().is_err() {
            return;
        }
        // The interval grows with the catalog, so that summaries cost each entry about the same.
        if next >= self.summarised + least.max(count as u64 / if storage.is_remote() { 512 } else { 64 }) {
            self.summarised = next;
            let _ = summary::CATALOG.replace(storage, next, &self.catalog);
        }
        if count >= LEAST_FOR_NARROW && next >= self.narrowed + least {
            self.narrowed = summary::NARROW.reach(storage).filter(|&reach| reach <= next).unwrap_or(0);
            if next >= self.narrowed + least {
                self.narrowed = next;
                let _ = Narrow::of(&self.catalog).and_then(|narrow| summary::NARROW.replace(storage, next, &narrow));
            }
        }
    }
}

fn least_interval(storage: &dyn Storage) -> u64 {
    if storage.is_remote() { REMOTE_SUMMARY_INTERVAL } else { SUMMARY_INTERVAL }
}

/// Whether the store's log is still the one that `catalog` was folded from.
fn continues(storage: &dyn Storage, catalog: &Catalog) -> Result<bool> {
    let Some((number, id)) = catalog.last_entry else { return Ok(true) };
    let entry = split_damage(log::read(storage, number))?;
    Ok(matches!(entry, Ok(Some(entry)) if entry.body.id == id))
}

/// Whether the last entry that `catalog` had to step over can be read now.
fn is_mended(storage: &dyn Storage, catalog: &Catalog) -> Result<bool> {
    let Some((number, _)) = catalog.lost else { return Ok(false) };
    Ok(matches!(split_damage(log::read(storage, number))?, Ok(Some(_))))
}
