//! What the catalog knows of tracked files.

use std::path::Path;

use super::{Catalog, Saved};
use crate::id::Id;
use crate::record::Record;

impl Catalog {
    /// The run's tracked files that are not dropped, each with its path, oldest first.
    pub fn tracked(&self, run: &str) -> Vec<(&Path, &Saved)> {
        let is_tracked = |saved: &&Saved| saved.record.tracker.is_some() && saved.record.run == run;
        let found = self.checkpoints.values().filter(is_tracked).filter(|saved| saved.held || !saved.copied);
        let mut found: Vec<_> =
            found.filter_map(|saved| Some((Path::new(saved.record.path.as_ref()?), saved))).collect();
        found.sort_by_key(|(_, saved)| (saved.entry, saved.record.place));
        found
    }

    /// Ranks that all save the same bytes to the same path make one record. This finds the one that came first.
    pub fn twin_of(&self, record: &Record) -> Option<Id> {
        let (run, path) = (self.runs.get(&record.run).filter(|_| record.tracker.is_some())?, record.path.as_ref()?);
        let started = run.attempts.get(run.position(record.attempt?)?)?.started;
        let (_, Saved { record: last, .. }) =
            self.tracked(&record.run).into_iter().rfind(|(at, _)| *at == Path::new(path))?;
        (last.digest == record.digest && last.tracker != record.tracker && last.created >= started).then_some(last.id)
    }
}

impl Saved {
    /// Whether a tracker saw it being saved, and recorded only its path and digest.
    pub fn is_uncopied_save(&self) -> bool {
        !self.copied && self.record.tracker.is_some()
    }
}
