//! Knows files by their content, and records those that are not copied.

use super::{FileEntry, Files};
use crate::catalog::{Catalog, Checkpoint, Saved};
use crate::context::Context;
use crate::error::Result;
use crate::id::{Digest, Id};
use crate::layout;
use crate::log::{Change, Commit};
use crate::parallel::Task;
use crate::record::{self, Details, Kind, Record};
use crate::store::Store;
use crate::watch::Watcher;

const WINDOW_SIZE: u64 = 8 << 20;

impl FileEntry {
    /// Passes all its bytes to `take`, in order.
    pub(crate) fn stream(&self, task: &Task, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut window = vec![0; self.size.min(WINDOW_SIZE) as usize];
        for offset in (0..self.size).step_by(WINDOW_SIZE as usize) {
            let bytes = &mut window[..(self.size - offset).min(WINDOW_SIZE) as usize];
            self.bytes.read(vec![(offset, &mut *bytes)])?;
            take(bytes)?;
            task.advance(bytes.len() as u64)?;
        }
        Ok(())
    }
}

impl Files {
    /// Reads them all. For one file this is its BLAKE3, whatever its name; for several, that of their paths and hashes.
    pub fn digest(&self, watcher: &dyn Watcher) -> Result<Digest> {
        let task = Task::new(watcher, "hashing", self.size());
        let hash = |entry: &FileEntry| {
            let mut hasher = blake3::Hasher::new();
            entry.stream(&task, |bytes| Ok(_ = hasher.update(bytes)))?;
            Ok(Digest(hasher.finalize().into()))
        };
        Ok(self.digest_from(&self.entries.iter().map(hash).collect::<Result<Vec<_>>>()?))
    }

    pub(super) fn digest_from(&self, each: &[Digest]) -> Digest {
        if let [only] = each {
            return *only;
        }
        let mut hasher = blake3::Hasher::new();
        for (entry, digest) in self.entries.iter().zip(each) {
            hasher.update(entry.path.as_bytes()).update(&[0]).update(&digest.0);
        }
        Digest(hasher.finalize().into())
    }

    /// The checkpoint with their content, or else a new record of them in `run`, and whether the store has that.
    pub(crate) fn identify(
        &self,
        context: &Context,
        run: &str,
        details: Details,
        may_write: bool,
    ) -> Result<(Checkpoint, bool)> {
        let digest = self.digest(&*context.watcher)?;
        if let Some(known) = context.read_or_empty(|catalog| Ok(catalog.with_digest(digest, details.step)))? {
            return Ok((known, true));
        }
        let record = Record { size: self.size(), ..Record::of_files(run, &self.place, Some(digest), details)? };
        match may_write.then(|| commit(context, &record, true)) {
            Some(Ok(checkpoint)) => return Ok((checkpoint, true)),
            // Restoring does not depend on a store that can be written to.
            Some(Err(error)) if error.is_storage() => {
                context.watcher.warning(&error.context(format!("{} is not recorded", self.place)).to_string());
            }
            Some(Err(error)) => return Err(error),
            None => {}
        }
        Ok((record.uncommitted(), false))
    }
}

impl Store {
    /// A checkpoint of files with this content: one that is held if there is one, and of those the oldest.
    pub fn with_digest(&self, digest: Digest) -> Result<Option<Checkpoint>> {
        self.context.read_or_empty(|catalog| Ok(catalog.with_digest(digest, None)))
    }

    /// Records the place and `digest` of files without copying them. That counts for nothing in the run's order.
    pub fn record_files(&self, run: &str, files: &Files, digest: Digest, details: Details) -> Result<Checkpoint> {
        let record = Record { size: files.size(), ..Record::of_files(run, &files.place, Some(digest), details)? };
        commit(&self.context, &record, false)
    }
}

/// With `only_if_new`, of several processes that record the same files at once only one does.
fn commit(context: &Context, record: &Record, only_if_new: bool) -> Result<Checkpoint> {
    context.read_or_empty(|catalog| catalog.check_writable())?;
    layout::ensure(&*context.storage)?;
    let id = context.transact(|catalog| {
        if let Some(known) = record.digest.filter(|_| only_if_new).and_then(|digest| catalog.with_digest(digest, None))
        {
            return Ok((Vec::new(), known.id));
        }
        let place = catalog.runs.get(&record.run).map_or(0, |run| run.next_place);
        let commit = Commit { record: Record { place, ..record.clone() }, manifests: Vec::new(), packs: Vec::new() };
        Ok((vec![Change::Commit(Box::new(commit))], record.id))
    })?;
    context.read(|catalog| Ok(catalog.view(catalog.resolve(&id.to_string())?)))
}

impl Record {
    /// A record without content.
    pub fn of_files(run: &str, place: &str, digest: Option<Digest>, details: Details) -> Result<Self> {
        record::check_run_name(run)?;
        details.check()?;
        Ok(Self {
            id: Id::random()?,
            run: run.into(),
            place: 0,
            attempt: None,
            kind: Kind::Files,
            created: record::now(),
            details,
            path: Some(place.into()),
            digest,
            size: 0,
            added: 0,
            has_nan: false,
        })
    }

    /// As callers see it, though no store knows its id.
    pub fn uncommitted(self) -> Checkpoint {
        Catalog::default().view(&Saved::new(self, None))
    }
}

impl Catalog {
    fn with_digest(&self, digest: Digest, step: Option<u64>) -> Option<Checkpoint> {
        let same = self.checkpoints.values().filter(|saved| saved.record.digest == Some(digest));
        let is_at_other_step = |saved: &Saved| step.is_some() && saved.record.details.step != step;
        same.min_by_key(|saved| (!saved.held, is_at_other_step(saved), saved.record.created))
            .map(|saved| self.view(saved))
    }
}
