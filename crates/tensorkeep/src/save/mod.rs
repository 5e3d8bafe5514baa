//! Saving: chunks into packs, a manifest, and then the log entry that makes the checkpoint exist.

mod delivery;
mod pipeline;
mod reuse;
mod source;
mod storing;
mod uploads;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Mutex, OnceLock};

pub(crate) use delivery::deliver;
pub(crate) use pipeline::Progress;
pub(crate) use reuse::Reuse;
pub(crate) use source::Tally;
pub use source::{Piece, Source};
pub(crate) use storing::Storing;
pub(crate) use uploads::Uploads;

use crate::catalog::{Catalog, Checkpoint};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::gc::PlannedRetirement;
use crate::id::{Digest, Id};
use crate::layout::{self, manifest_key, pack_key};
use crate::log::{Change, Commit, Retirement};
use crate::manifest::{Listing, Manifest, ManifestRef};
use crate::pack::PackRef;
use crate::process::lock;
use crate::purge;
use crate::record::{self, Details, Identity, Kind, Record, Tracked};
use crate::retention::Candidate;
use crate::tree::State;

/// How often a save writes again what clean-up took from under it.
pub(crate) const ROUNDS: usize = 20;

/// The attempt that a save belongs to.
pub(crate) trait Author: Sync {
    fn id(&self) -> Id;

    /// The checkpoints to drop in the entry that commits the `new` one.
    fn replaced_by(&self, _catalog: &Catalog, _new: Candidate) -> Vec<Id> {
        Vec::new()
    }

    fn has_mirror(&self) -> bool;
}

pub(crate) struct Save<'a> {
    pub context: &'a Context,
    pub run: &'a str,
    pub attempt: Option<&'a dyn Author>,
    pub state: &'a State,
    pub details: Details,
}

/// What makes a save one of files, whose segments are the state's tensors.
pub(crate) struct SavedFiles<'a> {
    pub listing: &'a Listing,
    pub path: &'a str,
    /// Known once the source has lent all bytes.
    pub identity: &'a OnceLock<Identity>,
    pub tracked: Option<&'a Tracked>,
}

pub(crate) struct Committed {
    pub checkpoint: Checkpoint,
    /// The first tensor that holds a NaN.
    pub nan_in: Option<usize>,
    /// What the commit's entry has retired, for the caller to delete.
    pub retired: Retirement,
}

impl Save<'_> {
    pub fn run(&self, source: &mut dyn Source) -> Result<Committed> {
        self.run_for(source, None)
    }

    pub fn run_for(&self, source: &mut dyn Source, files: Option<SavedFiles>) -> Result<Committed> {
        record::check_run_name(self.run)?;
        self.details.check()?;
        self.state.check()?;
        let storage = &*self.context.storage;
        let (id, created) = (Id::random()?, record::now());
        let progress = Mutex::new(Progress::new(&self.state.tensors));
        let mut uploads = Uploads::new(storage);
        let mut doubts = None;
        for _ in 0..ROUNDS {
            self.context.read_or_empty(|catalog| self.check_allowed(catalog))?;
            let (context, tensors) = (self.context, &self.state.tensors[..]);
            Storing { context, uploads: &uploads, tensors, progress: &progress, most_unindexed: usize::MAX }
                .run(source, &mut doubts)?;
            let mut progress = lock(&progress);
            let no_files = Listing::default();
            let listing = files.as_ref().map_or(&no_files, |files| files.listing);
            let manifest = write_manifest(&uploads, &Manifest::seal(self.state, &progress.chunks, listing)?)?;
            let swept = uploads.publish()?;
            if !swept.is_empty() {
                progress.homes.retain(|_, home| home.is_some_and(|pack| !swept.contains(&pack_key(pack.name))));
                continue;
            }
            let mut commit = self.commit_of(id, created, &progress, manifest)?;
            if let Some(SavedFiles { path, identity, tracked, .. }) = files {
                let record = Record { kind: Kind::Files, path: Some(path.into()), ..commit.record };
                commit.record = record.known_as(identity.get()).tracked(tracked);
            }
            self.remember(progress.written.iter().map(|(pack, hashes)| (pack.name, &hashes[..])));
            let nan_in = progress.has_nan.iter().position(|&has_nan| has_nan);
            if let Some(committed) = self.commit(&commit, doubts.unwrap_or_default(), nan_in)? {
                return Ok(committed);
            }
        }
        Err(overtaken_by_clean_up())
    }

    fn check_allowed(&self, catalog: &Catalog) -> Result<()> {
        catalog.check_writable()?;
        let owner = catalog.runs.get(self.run).zip(self.attempt);
        owner.map_or(Ok(()), |(run, attempt)| run.check_owner(self.run, attempt.id()))
    }

    fn commit_of(
        &self,
        id: Id,
        created: jiff::Timestamp,
        progress: &Progress,
        manifest: ManifestRef,
    ) -> Result<Commit> {
        let home = |hash| progress.homes.get(hash).copied().flatten().map(|pack| (pack.name, pack));
        let packs: Option<BTreeMap<Id, PackRef>> = progress.chunks.iter().flatten().map(home).collect();
        let packs = packs.ok_or_else(|| Error::internal("a chunk was not stored"))?;
        let new_packs = progress.written.iter().filter(|(pack, _)| packs.contains_key(&pack.name));
        let added = manifest.size + new_packs.map(|(pack, _)| pack.size).sum::<u64>();
        let record = self.record(id, created, added, progress.has_nan.contains(&true));
        Ok(Commit { record, manifests: vec![manifest], packs: packs.into_values().collect() })
    }

    pub fn record(&self, id: Id, created: jiff::Timestamp, added: u64, has_nan: bool) -> Record {
        Record {
            id,
            run: self.run.into(),
            place: 0,
            attempt: self.attempt.map(Author::id),
            kind: Kind::State,
            created,
            details: self.details.clone(),
            path: None,
            digest: None,
            members: Vec::new(),
            tracker: None,
            tags: Vec::new(),
            size: self.state.size(),
            added,
            has_nan,
        }
    }

    /// Returns `None` if something that the commit names has been retired, or may have been.
    pub fn commit(&self, commit: &Commit, doubts: u64, nan_in: Option<usize>) -> Result<Option<Committed>> {
        let names =
            commit.packs.iter().map(|pack| pack.name).chain(commit.manifests.iter().map(|manifest| manifest.name));
        let names: HashSet<Id> = names.collect();
        let replaced = self.context.peek(|catalog| self.replaced_by(catalog, &commit.record));
        let planned = PlannedRetirement::make(self.context, commit, replaced)?;
        let committed = self.context.transact(|catalog| {
            self.check_allowed(catalog)?;
            if catalog.doubts != doubts || !names.is_disjoint(&catalog.retired) {
                return Ok((Vec::new(), None));
            }
            if let Some(twin) = catalog.twin_of(&commit.record) {
                return Ok((Vec::new(), Some((twin, None))));
            }
            let mut commit = Box::new(commit.clone());
            commit.record.place = catalog.next_place(self.run);
            let (id, checkpoints) = (commit.record.id, self.replaced_by(catalog, &commit.record));
            let (retiring, retired) =
                planned.as_ref().map(|planned| planned.decide(catalog, &checkpoints)).unwrap_or_default();
            let mut changes = vec![Change::Commit(commit)];
            if !checkpoints.is_empty() {
                changes.push(Change::Drop { checkpoints });
            }
            changes.extend(retiring);
            Ok((changes, Some((id, retired))))
        })?;
        let Some((id, retired)) = committed else { return Ok(None) };
        let view = self.context.peek(|catalog| catalog.checkpoints.get(&id).map(|saved| catalog.view(saved)));
        let checkpoint = view.ok_or_else(|| layout::no_store(&*self.context.storage))?;
        self.context.summarise_index();
        if !self.attempt.is_some_and(Author::has_mirror) {
            purge::warn_of_old_checkpoints(self.context, self.run);
        }
        Ok(Some(Committed { checkpoint, nan_in, retired: retired.unwrap_or_default() }))
    }

    fn replaced_by(&self, catalog: &Catalog, new: &Record) -> Vec<Id> {
        match self.attempt {
            Some(attempt) if catalog.check_complete().is_ok() => {
                attempt.replaced_by(catalog, Candidate::new(&new.details, new.created, new.has_nan))
            }
            _ => Vec::new(),
        }
    }

    /// Comes before the commit, whose clean-up would otherwise read these packs' indexes.
    pub fn remember<'b>(&self, written: impl Iterator<Item = (Id, &'b [Digest])>) {
        let mut index = self.context.index();
        written.for_each(|(pack, hashes)| index.add(pack, hashes.iter()));
    }
}

pub(crate) fn overtaken_by_clean_up() -> Error {
    Error::conflict(format!("clean-up removed this save's files {ROUNDS} times before it could commit them"))
        .hint("run `tensorkeep gc` less often")
}

pub(crate) fn write_manifest(uploads: &Uploads, bytes: &[u8]) -> Result<ManifestRef> {
    let name = Id::random()?;
    let mut upload = uploads.begin(manifest_key(name))?;
    upload.append(bytes)?;
    upload.finish()?;
    Ok(ManifestRef { name, size: bytes.len() as u64, hash: Digest::of(bytes) })
}
