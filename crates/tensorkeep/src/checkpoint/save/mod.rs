//! Saving: chunks into packs, a manifest, and then the log entry that makes the checkpoint exist.

mod device_hashes;
mod pipeline;
mod purge_warning;
mod source;
mod writer;

use std::collections::{BTreeMap, HashSet};
use std::sync::OnceLock;

pub(crate) use device_hashes::{DeviceHash, DeviceHashes, name_torn};
pub(crate) use source::ByteCounter;
pub use source::{Piece, TensorSource};
pub(crate) use writer::TensorWriter;

use crate::catalog::retention::Candidate;
use crate::catalog::{Branch, Catalog, Checkpoint};
use crate::chunks::{Context, WrittenPack, until_committed};
use crate::maintenance::gc::PlannedRetirement;
use crate::schema::layout;
use crate::schema::log::{Change, Commit, Retirement};
use crate::schema::manifest::{Listing, Manifest, ManifestRef};
use crate::schema::pack::PackRef;
use crate::schema::record::{self, Details, Identity, Kind, Record, Tracked};
use crate::tree::State;
use crate::util::error::Result;
use crate::util::fail_point;
use crate::util::id::{Digest, Id};

/// The attempt that a save belongs to.
pub(crate) trait SavingAttempt: Sync {
    fn id(&self) -> Id;

    /// See [`Record::branch`].
    fn branch(&self) -> u32;

    /// The checkpoints to drop in the entry that commits the `new` one.
    fn replaced_by(&self, _catalog: &Catalog, _new: Candidate) -> Vec<Id> {
        Vec::new()
    }

    fn has_mirror(&self) -> bool;
}

pub(crate) struct Save<'a> {
    pub context: &'a Context,
    pub run: &'a str,
    pub attempt: Option<&'a dyn SavingAttempt>,
    pub state: &'a State,
    pub details: Details,
}

/// The extra inputs of a save of files. The state's tensors are then the segments of those files.
pub(crate) struct SavedFiles<'a> {
    pub listing: &'a Listing,
    pub path: &'a str,
    /// It is set once the source has lent all bytes.
    pub identity: &'a OnceLock<Identity>,
    pub tracked: Option<&'a Tracked>,
}

/// A state whose chunks and manifest are durable, and which only lacks its log entry.
pub(crate) struct StoredState<'a> {
    pub manifest: ManifestRef,
    /// All the packs that hold its chunks.
    pub packs: BTreeMap<Id, PackRef>,
    pub written: &'a [WrittenPack],
    pub nan_in: Option<usize>,
}

pub(crate) struct Committed {
    pub checkpoint: Checkpoint,
    /// The first tensor that holds a NaN.
    pub nan_in: Option<usize>,
    /// What the commit's entry has retired, for the caller to delete.
    pub retired: Retirement,
}

impl Save<'_> {
    pub fn run(&self, source: &mut dyn TensorSource) -> Result<Committed> {
        self.run_with(source, None)
    }

    pub fn run_with(&self, source: &mut dyn TensorSource, files: Option<SavedFiles>) -> Result<Committed> {
        record::check_run_name(self.run)?;
        self.details.check()?;
        self.state.check()?;
        let tensors = &self.state.tensors;
        let mut writer = TensorWriter::new(self.context, tensors, usize::MAX);
        let mut record = self.record()?;
        let no_files = Listing::default();
        let listing = files.as_ref().map_or(&no_files, |files| files.listing);
        let mut published = None;
        until_committed(|| {
            self.context.read_or_empty(|catalog| self.check_allowed(catalog))?;
            let path_of = |tensor| self.state.tensor_paths().swap_remove(tensor);
            writer.write(tensors, source).map_err(|error| name_torn(error, path_of))?;
            let sealed = Manifest::seal(self.state, &writer.table.hashes, listing)?;
            // A retry keeps its manifest if it can. Abandoned ones would look like checkpoints that the log has lost.
            let still_fits = |(manifest, generation): &(ManifestRef, _)| {
                *generation == writer.generation
                    && manifest.hash == Digest::of(&sealed)
                    && !self.context.peek(|catalog| catalog.retired.contains(&manifest.name))
            };
            let manifest = match published.take().filter(still_fits) {
                Some((manifest, _)) => manifest,
                None => writer.uploads.write_manifest(&sealed)?,
            };
            if !writer.publish()? {
                return Ok(None);
            }
            published = Some((manifest, writer.generation));
            if let Some(SavedFiles { path, identity, tracked, .. }) = files {
                let of_files = Record { kind: Kind::Files, path: Some(path.into()), ..record.clone() };
                record = of_files.known_as(identity.get()).tracked(tracked);
            }
            let TensorWriter { table, written, generation, .. } = &writer;
            let packs = table.hashes.iter().flatten().map(|hash| table.location(hash).map(|pack| (pack.name, pack)));
            let nan_in = table.has_nan.iter().position(|&has_nan| has_nan);
            let stored = StoredState { manifest, packs: packs.collect::<Result<_>>()?, written, nan_in };
            self.commit(record.clone(), stored, generation.unwrap_or_default())
        })
    }

    fn check_allowed(&self, catalog: &Catalog) -> Result<()> {
        catalog.check_writable()?;
        let owner = catalog.runs.get(self.run).zip(self.attempt);
        owner.map_or(Ok(()), |(run, attempt)| run.check_owner(self.run, attempt.id()))
    }

    /// The checkpoint's record, without the fields that only the commit knows.
    pub fn record(&self) -> Result<Record> {
        Ok(Record {
            id: Id::random()?,
            run: self.run.into(),
            sequence: 0,
            attempt: self.attempt.map(SavingAttempt::id),
            branch: self.attempt.map_or(0, SavingAttempt::branch),
            kind: Kind::State,
            created: record::now(),
            details: self.details.clone(),
            path: None,
            digest: None,
            members: Vec::new(),
            tracker: None,
            tags: Vec::new(),
            replaces: Vec::new(),
            size: self.state.size(),
            added: 0,
            has_nan: false,
        })
    }

    /// Returns `None` if something that the commit names has been retired, or may have been.
    pub fn commit(&self, record: Record, stored: StoredState, generation: u64) -> Result<Option<Committed>> {
        let StoredState { manifest, packs, written, nan_in } = stored;
        // Pending gradients and the like are in `resume`. A NaN there does not make the model a bad one.
        let State { tree, resume, .. } = self.state;
        let nan_in = nan_in.filter(|tensor| !resume.tensors().contains(tensor) || tree.tensors().contains(tensor));
        let new_packs = written.iter().filter(|written| packs.contains_key(&written.pack.name));
        let added = manifest.size + new_packs.map(|written| written.pack.size).sum::<u64>();
        let record = Record { added, has_nan: nan_in.is_some(), ..record };
        let commit = &Commit { record, manifests: vec![manifest], packs: packs.into_values().collect() };
        let names =
            commit.packs.iter().map(|pack| pack.name).chain(commit.manifests.iter().map(|manifest| manifest.name));
        let mut names: HashSet<Id> = names.collect();
        if fail_point::is_off("no-grace-period") {
            names.retain(|name| !written.iter().any(|written| written.pack.name == *name) && *name != manifest.name);
        }
        let replaced = self.context.peek(|catalog| self.replaced_by(catalog, &commit.record));
        let planned = PlannedRetirement::make(self.context, commit, replaced)?;
        let committed = self.context.transact(|catalog| {
            self.check_allowed(catalog)?;
            if catalog.generation != generation
                || !(names.is_disjoint(&catalog.retired) || fail_point::is_off("save-checks-retirements"))
            {
                return Ok((Vec::new(), None));
            }
            if let Some(twin) = catalog.twin_of(&commit.record) {
                return Ok((Vec::new(), Some((twin, None))));
            }
            let mut commit = Box::new(commit.clone());
            commit.record.sequence = catalog.sequence_for(&commit.record);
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
        if !self.attempt.is_some_and(SavingAttempt::has_mirror) {
            purge_warning::warn_of_old_checkpoints(self.context, self.run);
        }
        Ok(Some(Committed { checkpoint, nan_in, retired: retired.unwrap_or_default() }))
    }

    fn replaced_by(&self, catalog: &Catalog, new: &Record) -> Vec<Id> {
        match self.attempt {
            Some(attempt) if catalog.check_complete().is_ok() => {
                let candidate = Candidate::new(&new.details, new.created, new.has_nan);
                attempt.replaced_by(catalog, Candidate { branch: Branch::of(new), ..candidate })
            }
            Some(_) => Vec::new(),
            None => catalog.dropped_for(new),
        }
    }
}
