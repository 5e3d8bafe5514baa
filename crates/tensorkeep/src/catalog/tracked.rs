//! What the catalog knows of files: which were tracked, and which have the same content.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use super::retention::{self, Reason};
use super::{Catalog, Checkpoint, CheckpointEntry};
use crate::schema::keep::Retention;
use crate::schema::record::{Identity, Record};
use crate::util::id::Id;

impl Catalog {
    /// The run's tracked files that are not dropped, each with its path, oldest first.
    pub fn tracked(&self, run: &str) -> Vec<(&Path, &CheckpointEntry)> {
        let is_tracked = |saved: &&CheckpointEntry| saved.record.tracker.is_some() && saved.record.run == run;
        let found = self.checkpoints.values().filter(is_tracked).filter(|saved| saved.held || saved.is_uncopied_save());
        let mut found: Vec<_> =
            found.filter_map(|saved| Some((Path::new(saved.record.path.as_ref()?), saved))).collect();
        found.sort_by_key(|(_, saved)| (saved.entry, saved.record.sequence));
        found
    }

    /// The run's tracked files at the `wanted` paths that `keep` drops. Only the reasons that `count` keep one.
    pub fn expired_files(
        &self,
        run: &str,
        keep: &Retention,
        wanted: impl Fn(&Path) -> bool,
        count: impl Fn(&Reason) -> bool,
    ) -> Vec<Id> {
        let mut by_path: BTreeMap<&Path, Vec<&CheckpointEntry>> = BTreeMap::new();
        for (path, saved) in self.tracked(run).into_iter().filter(|(path, saved)| saved.held && wanted(path)) {
            by_path.entry(path).or_default().push(saved);
        }
        let mut expired = Vec::new();
        for versions in by_path.into_values() {
            let candidates: Vec<_> = versions.iter().map(|saved| saved.candidate()).collect();
            let judged = versions.iter().zip(retention::reasons(&candidates, keep));
            expired.extend(judged.filter(|(_, reasons)| !reasons.iter().any(&count)).map(|(saved, _)| saved.record.id));
        }
        expired
    }

    /// Finds another tracker's record of the same save, so that ranks that write the same file make one record.
    pub fn twin_of(&self, record: &Record) -> Option<Id> {
        let (run, path) = (self.runs.get(&record.run).filter(|_| record.tracker.is_some())?, record.path.as_ref()?);
        let started = run.attempts.get(run.position(record.attempt?)?)?.started;
        let (_, CheckpointEntry { record: last, .. }) =
            self.tracked(&record.run).into_iter().rfind(|(at, _)| *at == Path::new(path))?;
        (last.digest == record.digest && last.tracker != record.tracker && last.created >= started).then_some(last.id)
    }

    /// The sequence number of a new record. A completed folder takes that of its first part, unless a later part is latest.
    pub fn sequence_for(&self, record: &Record) -> u64 {
        let latest = self.held_in_order(&record.run).next_back().and_then(|saved| saved.record.path.as_deref());
        let is_inside = |(latest, own): (&str, &str)| latest != own && Path::new(latest).starts_with(own);
        let first =
            record.replaces.first().and_then(|id| self.checkpoints.get(id)).filter(|first| !first.is_protected());
        match first {
            Some(first) if !latest.zip(record.path.as_deref()).is_some_and(is_inside) => first.record.sequence,
            _ => self.next_sequence(&record.run),
        }
    }

    /// The parts that the entry which commits or copies `record` drops.
    pub fn dropped_for(&self, record: &Record) -> Vec<Id> {
        let parts = record.replaces.iter().filter_map(|id| self.checkpoints.get(id));
        let dropped = parts.filter(|part| part.held && !part.is_protected() && self.check_complete().is_ok());
        dropped.map(|part| part.record.id).collect()
    }

    pub(super) fn unlist_parts(&mut self, record: &Record) {
        for part in &record.replaces {
            self.edit(*part, |part| part.unlisted = !part.is_protected());
        }
    }

    /// Gives a completed folder the position in listings and the annotations of its first part.
    pub(super) fn in_place_of_parts(&mut self, mut saved: CheckpointEntry) -> CheckpointEntry {
        self.unlist_parts(&saved.record);
        if let Some(first) = saved.record.replaces.first().and_then(|id| self.checkpoints.get(id)) {
            (saved.tags, saved.note, saved.edited) = (first.tags.clone(), first.note.clone(), first.edited.clone());
            saved.record.details.metrics.extend(first.record.details.metrics.clone());
            if first.record.sequence == saved.record.sequence {
                saved.entry = first.entry;
            }
        }
        saved
    }

    /// The checkpoints with the same files, or with the same weights among different companion files.
    pub fn with_content_of(&self, files: &Identity) -> impl Iterator<Item = &CheckpointEntry> {
        let is_replaced = |saved: &CheckpointEntry| saved.unlisted && saved.copied;
        self.checkpoints.values().filter(move |saved| !is_replaced(saved) && saved.has_content(files))
    }

    /// The likeliest origin of these files.
    pub fn same_as(&self, files: &Record) -> Option<Checkpoint> {
        let identity = Identity { digest: files.digest?, members: files.members.clone() };
        let is_same = |saved: &CheckpointEntry| {
            saved.record.digest == files.digest || saved.exports.iter().any(|export| export.digest == identity.digest)
        };
        let rank = |saved: &&CheckpointEntry| {
            let record = &saved.record;
            let was_only_read = !saved.copied && record.tracker.is_none();
            let is_at_other_step = files.details.step.is_some() && record.details.step != files.details.step;
            // Among those saved to this same path, the last one is what is there now.
            let at_this_path = (record.path == files.path).then_some(saved.entry);
            (
                was_only_read,
                saved.unlisted,
                !is_same(saved),
                Reverse(at_this_path),
                !saved.held,
                is_at_other_step,
                record.created,
            )
        };
        self.with_content_of(&identity).min_by_key(rank).map(|saved| self.view(saved))
    }
}

impl CheckpointEntry {
    /// Whether a tracker saw it being saved, and recorded only its path and digest.
    pub fn is_uncopied_save(&self) -> bool {
        !self.copied && self.record.tracker.is_some() && !self.unlisted
    }

    /// Whether these are its files or its weights, or those of one of its exports.
    pub fn has_content(&self, files: &Identity) -> bool {
        self.record.digest.is_some_and(|digest| files.matches(digest, &self.record.members))
            || self.exports.iter().any(|export| files.matches(export.digest, &export.members))
    }

    pub fn is_protected(&self) -> bool {
        self.pinned || !self.versions.is_empty()
    }
}
