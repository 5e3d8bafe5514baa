//! Identifies files by their content, and records those that are not copied.

use std::cmp::Reverse;

use super::{FileEntry, Files, hash_cache};
use crate::catalog::{Catalog, Checkpoint, CheckpointEntry};
use crate::chunks::Context;
use crate::interop::reader::weights::USUAL_NAMES;
use crate::schema::layout;
use crate::schema::log::{Change, Commit};
use crate::schema::record::{self, Details, Identity, Kind, Record, Tracked};
use crate::util::error::Result;
use crate::util::file_names;
use crate::util::id::{Digest, Id};
use crate::util::parallel::Task;
use crate::util::watch::Watcher;

const WINDOW_SIZE: u64 = 8 << 20;
const MAX_MEMBERS: usize = 8;

impl FileEntry {
    /// Fills `bytes` from `offset` on.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.bytes.read(vec![(offset, bytes)])
    }

    /// Passes all its bytes to `take`, in order.
    pub(crate) fn stream(&self, task: &Task, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut window = vec![0; self.size.min(WINDOW_SIZE) as usize];
        for offset in (0..self.size).step_by(WINDOW_SIZE as usize) {
            let bytes = &mut window[..(self.size - offset).min(WINDOW_SIZE) as usize];
            self.read_at(offset, bytes)?;
            take(bytes)?;
            task.advance(bytes.len() as u64)?;
        }
        Ok(())
    }
}

impl Files {
    /// Reads them all. For one file this is its BLAKE3, whatever its name; for several, that of their paths and hashes.
    pub fn digest(&self, watcher: &dyn Watcher) -> Result<Digest> {
        Ok(self.identity(watcher)?.digest)
    }

    pub(crate) fn identity(&self, watcher: &dyn Watcher) -> Result<Identity> {
        let task = Task::new(watcher, "hashing", self.size());
        let hash = |entry: &FileEntry| {
            if let Some(known) = hash_cache::recall(entry) {
                return Ok(known);
            }
            let mut hasher = blake3::Hasher::new();
            entry.stream(&task, |bytes| Ok(_ = hasher.update(bytes)))?;
            let digest = Digest(hasher.finalize().into());
            hash_cache::remember(entry, digest);
            Ok(digest)
        };
        Ok(self.identity_from(&self.entries.iter().map(hash).collect::<Result<Vec<_>>>()?))
    }

    pub(super) fn identity_from(&self, each: &[Digest]) -> Identity {
        if let [only] = each {
            return Identity { digest: *only, members: Vec::new() };
        }
        let mut hasher = blake3::Hasher::new();
        for (entry, digest) in self.entries.iter().zip(each) {
            hasher.update(entry.path.as_bytes()).update(&[0]).update(&digest.0);
        }
        // A tokenizer or a config is the same in many models, and may be larger than an adapter's weights.
        let rank = |entry: &FileEntry| {
            let is_weights = file_names::is_weights(&entry.path);
            let name = entry.path.rsplit_once('/').map_or(entry.path.as_str(), |(_, name)| name);
            (is_weights, is_weights && USUAL_NAMES.contains(&name))
        };
        let mut large: Vec<_> = self.entries.iter().zip(each).collect();
        large.sort_by_key(|(entry, _)| Reverse((rank(entry), entry.size)));
        let (has_weights, least) = large.first().map_or((false, 0), |(first, _)| (rank(first).0, first.size / 4));
        large.retain(|(entry, _)| entry.size >= least && rank(entry).0 == has_weights);
        let members = large.into_iter().take(MAX_MEMBERS).map(|(_, digest)| *digest).collect();
        Identity { digest: Digest(hasher.finalize().into()), members }
    }

    /// Finds the checkpoint with their content, or makes a record in `run`. Also returns whether the store has it.
    pub(crate) fn identify(
        &self,
        context: &Context,
        run: &str,
        details: Details,
        may_write: bool,
    ) -> Result<(Checkpoint, bool)> {
        let identity = self.identity(&*context.watcher)?;
        let record = Record { size: self.size(), ..Record::of_files(run, &self.location, None, details)? }
            .known_as(Some(&identity));
        if let Some(known) = context.read_or_empty(|catalog| Ok(catalog.same_as(&record)))? {
            return Ok((known, true));
        }
        match may_write.then(|| commit(context, &record, true)) {
            Some(Ok(checkpoint)) => return Ok((checkpoint, true)),
            // Restoring does not depend on a store that can be written to.
            Some(Err(error)) if error.is_storage() => {
                context.watcher.warning(&error.context(format!("{} is not recorded", self.location)).to_string());
            }
            Some(Err(error)) => return Err(error),
            None => {}
        }
        Ok((record.uncommitted(), false))
    }
}

/// Records the path and digest of tracked files without copying them. The record does not affect the run's order.
pub(crate) fn record_files(
    context: &Context,
    run: &str,
    files: &Files,
    details: Details,
    tracked: &Tracked,
) -> Result<Checkpoint> {
    let identity = files.identity(&*context.watcher)?;
    let record = Record { size: files.size(), ..Record::of_files(run, &files.location, None, details)? };
    commit(context, &record.known_as(Some(&identity)).tracked(Some(tracked)), false)
}

/// With `only_if_new`, processes that record the same files at the same time make only one record.
fn commit(context: &Context, record: &Record, only_if_new: bool) -> Result<Checkpoint> {
    context.read_or_empty(|catalog| catalog.check_writable())?;
    layout::ensure(&*context.storage)?;
    let id = context.transact(|catalog| {
        let known = if only_if_new { catalog.same_as(record).map(|known| known.id) } else { catalog.twin_of(record) };
        if let Some(known) = known {
            return Ok((Vec::new(), known));
        }
        let sequence = catalog.sequence_for(record);
        let commit = Commit { record: Record { sequence, ..record.clone() }, manifests: Vec::new(), packs: Vec::new() };
        Ok((vec![Change::Commit(Box::new(commit))], record.id))
    })?;
    context.read(|catalog| Ok(catalog.view(catalog.resolve(&id.to_string())?)))
}

impl Record {
    /// A record without content.
    pub fn of_files(run: &str, location: &str, digest: Option<Digest>, details: Details) -> Result<Self> {
        record::check_run_name(run)?;
        details.check()?;
        Ok(Self {
            id: Id::random()?,
            run: run.into(),
            sequence: 0,
            attempt: None,
            branch: 0,
            kind: Kind::Files,
            created: record::now(),
            details,
            path: Some(location.into()),
            digest,
            members: Vec::new(),
            tracker: None,
            tags: Vec::new(),
            replaces: Vec::new(),
            size: 0,
            added: 0,
            has_nan: false,
        })
    }

    /// The record as a `Checkpoint`, although no store has it.
    pub fn uncommitted(self) -> Checkpoint {
        Catalog::default().view(&CheckpointEntry::new(self, None))
    }
}
