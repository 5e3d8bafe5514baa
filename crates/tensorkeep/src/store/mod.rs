//! The public API of a store, and the views that the command line and the web page show.
//!
//! Most methods only hand the store's context to an operation in a lower layer.

mod annotate;
pub mod display;
mod exports;
mod files;
mod history;
pub(crate) mod lineage;
mod maintenance;
pub(crate) mod overview;
mod ranks;
mod registry;
pub(crate) mod run_filter;
mod runs;
pub(crate) mod savings;
mod transfers;
pub(crate) mod usage;
pub(crate) mod version_filter;
pub(crate) mod watch;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::catalog::{Catalog, Checkpoint, CheckpointEntry, Filter, RetentionStatus};
use crate::checkpoint::save::{Save, TensorSource};
use crate::chunks::Context;
use crate::interop::reader::Reader;
use crate::maintenance::full_disk;
use crate::schema::layout::{self, Presence};
use crate::schema::log::Change;
use crate::schema::record::Details;
use crate::storage::Storage;
use crate::store::usage::Usage;
use crate::tree::State;
use crate::util::error::{Error, Result};
use crate::util::id::Id;
use crate::util::watch::Watcher;

/// A save up to this size may use the run summary. A larger one reads the whole catalog, to reuse any chunk.
const MAX_FOR_ONE_RUN: u64 = 16 << 20;

/// A place that holds checkpoints. It is made by the first write.
///
/// Any number of threads and processes may use one at once, and a forked child may go on using its parent's.
/// Clones are cheap, and share what they have read. Each call sees all that was committed before it.
///
/// A *ref* is `RUN` or `RUN@latest`, `RUN@best`, `RUN@STEP`, `RUN/NAME`, `MODEL:NUMBER`, `MODEL:ALIAS`, or 8 or more
/// digits of an id.
#[derive(Clone)]
pub struct Store {
    pub(crate) context: Context,
}

impl Store {
    /// `$TENSORKEEP_STORE`, or else `.tensorkeep`.
    pub fn default_location() -> PathBuf {
        std::env::var_os("TENSORKEEP_STORE")
            .filter(|location| !location.is_empty())
            .unwrap_or(".tensorkeep".into())
            .into()
    }

    /// The store in a directory or at an `s3://`, `gs://` or `az://` URL, which need not exist. Writes nothing.
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { context: Context::open(location.as_ref())? })
    }

    /// The store in any storage. Fails at once if a newer version made it, unless it is remote.
    pub fn with_storage(storage: Arc<dyn Storage>) -> Result<Self> {
        Ok(Self { context: Context::new(storage)? })
    }

    /// The same store, reporting to `watcher`.
    #[must_use]
    pub fn watched(&self, watcher: Arc<dyn Watcher>) -> Self {
        Self { context: self.context.watched(watcher) }
    }

    /// The store's path or URL.
    pub fn location(&self) -> OsString {
        self.context.storage.exact_location()
    }

    /// Fails unless the store exists.
    pub fn check_exists(&self) -> Result<()> {
        self.context.read(|_| Ok(()))
    }

    /// Saves `state`, whose tensors' bytes come from `source`, and returns once that is durable. Drops nothing.
    pub fn save(
        &self,
        run: &str,
        state: &State,
        source: &mut dyn TensorSource,
        details: Details,
    ) -> Result<Checkpoint> {
        let context = &if state.size() <= MAX_FOR_ONE_RUN { self.context.for_run(run) } else { self.context.clone() };
        Ok(Save { context, run, attempt: None, state, details }.run(source)?.checkpoint)
    }

    /// Opens a checkpoint for reading as state. [`open_source`](Self::open_source) also takes files and URLs.
    pub fn reader(&self, reference: &str) -> Result<Reader> {
        Reader::open(&self.context.for_ref(reference), reference)
    }

    /// The record of a checkpoint, which may have been dropped.
    pub fn get(&self, reference: &str) -> Result<Checkpoint> {
        self.context.read(|catalog| Ok(catalog.view(catalog.resolve(reference)?)))
    }

    /// Like [`get`](Self::get), but fails unless its content is present.
    pub fn get_held(&self, reference: &str) -> Result<Checkpoint> {
        self.context.read(|catalog| {
            catalog.resolve(reference).and_then(|saved| saved.held_content().map(|_| catalog.view(saved)))
        })
    }

    /// The checkpoints that pass `filter`, newest first.
    pub fn checkpoints(&self, filter: &Filter) -> Result<Vec<Checkpoint>> {
        self.list(|catalog| catalog.list(filter))
    }

    /// The checkpoints that `run` could resume from, newest first: the held ones since it last began anew.
    pub fn resumable(&self, run: &str) -> Result<Vec<Checkpoint>> {
        self.context
            .read_or_empty(|catalog| Ok(catalog.resumable(run).rev().map(|saved| catalog.view(saved)).collect()))
    }

    /// The most recent rules of `run` that have a `best`, for the trainers' integrations.
    #[doc(hidden)]
    pub fn best_rule(&self, run: &str) -> Result<Option<crate::schema::keep::Retention>> {
        self.context.read_or_empty(|catalog| Ok(catalog.best_rules(run).cloned()))
    }

    /// A store that does not exist yet lists as empty. A directory that holds other files is an error.
    pub(crate) fn list<T: Send>(&self, look: impl FnOnce(&Catalog) -> T + Send) -> Result<T> {
        let storage = &*self.context.storage;
        let is_occupied = || Ok::<_, Error>(storage.list("")?.iter().any(|name| !name.starts_with(layout::MARKER)));
        // Looks again, since another process may be making the store just now.
        if layout::look(storage)? == Presence::NoStore && is_occupied()? && layout::look(storage)? == Presence::NoStore
        {
            return Err(layout::no_store(storage));
        }
        self.context.read_or_empty(|catalog| Ok(look(catalog)))
    }

    /// Which of a run's held checkpoints are latest and best, and why each is kept.
    pub fn standings(&self, run: &str) -> Result<HashMap<Id, RetentionStatus>> {
        self.context.read(|catalog| catalog.standings(run))
    }

    /// Exempts a checkpoint from retention and removal, or ends that.
    pub fn pin(&self, reference: &str, pinned: bool) -> Result<Checkpoint> {
        self.change(reference, |_, saved| {
            saved.held_content()?;
            Ok((saved.pinned != pinned).then_some(Change::Pin { checkpoint: saved.record.id, pinned }))
        })
    }

    /// Makes a checkpoint its run's latest, so that the run resumes from it.
    pub fn rewind(&self, reference: &str) -> Result<Checkpoint> {
        self.change(reference, |catalog, saved| catalog.rewinding(saved).map(Some))
    }

    fn change(
        &self,
        reference: &str,
        decide: impl Fn(&Catalog, &CheckpointEntry) -> Result<Option<Change>> + Sync,
    ) -> Result<Checkpoint> {
        let id = self.context.transact(|catalog| {
            let saved = catalog.resolve(reference)?;
            Ok((Vec::from_iter(decide(catalog, saved)?), saved.record.id))
        })?;
        self.get(&id.to_string())
    }

    /// Drops all of these checkpoints, or none. Their records stay, and the next clean-up frees their space.
    pub fn remove(&self, references: &[impl AsRef<str>]) -> Result<Vec<Checkpoint>> {
        let references: Vec<&str> = references.iter().map(AsRef::as_ref).collect();
        let choose = |catalog: &Catalog| {
            let removed = removal(catalog, &references)?;
            Ok((Vec::from_iter(removed.iter().map(|checkpoint| checkpoint.id)), removed))
        };
        let removed = self.context.transact(|catalog| {
            let (checkpoints, removed) = choose(catalog)?;
            Ok((runs::dropping(checkpoints), removed))
        });
        match removed {
            Err(error) if error.is_out_of_space() && !self.context.storage.is_remote() => {
                full_disk::remove(&self.context, choose)
            }
            other => other,
        }
    }

    /// What [`remove`](Self::remove) would return, or how it would fail. Writes nothing.
    pub fn remove_dry_run(&self, references: &[impl AsRef<str>]) -> Result<Vec<Checkpoint>> {
        let references: Vec<&str> = references.iter().map(AsRef::as_ref).collect();
        self.context.read(|catalog| removal(catalog, &references))
    }

    /// Where the space goes.
    pub fn usage(&self) -> Result<Usage> {
        usage::usage(&self.context)
    }
}

fn removal(catalog: &Catalog, references: &[&str]) -> Result<Vec<Checkpoint>> {
    // An entry that cannot be understood may be the one that protects them.
    catalog.check_complete().map_err(|error| error.context("cannot remove checkpoints"))?;
    let (mut removed, mut seen) = (Vec::new(), HashSet::new());
    for reference in references {
        let saved = catalog.resolve(reference)?;
        saved.held_content()?;
        catalog.check_removable(saved)?;
        if seen.insert(saved.record.id) {
            removed.push(Checkpoint { held: false, ..catalog.view(saved) });
        }
    }
    Ok(removed)
}
