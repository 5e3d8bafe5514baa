//! What the catalog knows of files: which were tracked, and which have the same content.

use std::cmp::Reverse;
use std::path::Path;

use super::{Catalog, Checkpoint, CheckpointEntry};
use crate::schema::record::Record;
use crate::util::id::{Digest, Id};

impl Catalog {
    /// The run's tracked files that are not dropped, each with its path, oldest first.
    pub fn tracked(&self, run: &str) -> Vec<(&Path, &CheckpointEntry)> {
        let is_tracked = |saved: &&CheckpointEntry| saved.record.tracker.is_some() && saved.record.run == run;
        let found = self.checkpoints.values().filter(is_tracked).filter(|saved| saved.held || !saved.copied);
        let mut found: Vec<_> =
            found.filter_map(|saved| Some((Path::new(saved.record.path.as_ref()?), saved))).collect();
        found.sort_by_key(|(_, saved)| (saved.entry, saved.record.sequence));
        found
    }

    /// Finds another tracker's record of the same save, so that ranks that write the same file make one record.
    pub fn twin_of(&self, record: &Record) -> Option<Id> {
        let (run, path) = (self.runs.get(&record.run).filter(|_| record.tracker.is_some())?, record.path.as_ref()?);
        let started = run.attempts.get(run.position(record.attempt?)?)?.started;
        let (_, CheckpointEntry { record: last, .. }) =
            self.tracked(&record.run).into_iter().rfind(|(at, _)| *at == Path::new(path))?;
        (last.digest == record.digest && last.tracker != record.tracker && last.created >= started).then_some(last.id)
    }

    /// The checkpoints with the same files, or with the same weights among different companion files.
    pub fn with_content_of(&self, digest: Digest, members: &[Digest]) -> impl Iterator<Item = &CheckpointEntry> {
        let weights = members.first().copied().unwrap_or(digest);
        self.checkpoints.values().filter(move |CheckpointEntry { record, .. }| {
            record.digest.is_some_and(|known| known == digest || known == weights) || record.members.contains(&weights)
        })
    }

    /// The likeliest origin of these files.
    pub fn same_as(&self, files: &Record) -> Option<Checkpoint> {
        let is_same = |record: &Record| record.digest == files.digest;
        let rank = |saved: &&CheckpointEntry| {
            let record = &saved.record;
            let was_only_read = !saved.copied && record.tracker.is_none();
            let is_at_other_step = files.details.step.is_some() && record.details.step != files.details.step;
            // Among those saved to this same path, the last one is what is there now.
            let at_this_path = (record.path == files.path).then_some(saved.entry);
            (was_only_read, !is_same(record), Reverse(at_this_path), !saved.held, is_at_other_step, record.created)
        };
        self.with_content_of(files.digest?, &files.members).min_by_key(rank).map(|saved| self.view(saved))
    }
}

impl CheckpointEntry {
    /// Whether a tracker saw it being saved, and recorded only its path and digest.
    pub fn is_uncopied_save(&self) -> bool {
        !self.copied && self.record.tracker.is_some()
    }
}
