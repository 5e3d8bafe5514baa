//! What is copied besides content: the records of checkpoints and their ancestors, and the attempts that made them.

use std::collections::{BTreeMap, HashSet};

use super::annotations::Annotations;
use super::run_edits::RunEdits;
use super::update::Update;
use crate::catalog::{Catalog, CheckpointEntry};
use crate::schema::log::{Change, Commit, CopiedAttempt, CopiedCheckpoint};
use crate::schema::manifest::ManifestRef;
use crate::schema::pack::PackRef;
use crate::util::id::Id;

/// A copy from the source's catalog, so that no lock on that is held while the destination is slow.
#[derive(Default)]
pub(crate) struct Records {
    /// In the source's order.
    checkpoints: Vec<CopiedCheckpoint>,
    annotations: Vec<Annotations>,
    attempts: Vec<CopiedAttempt>,
    /// Of the run of the first checkpoint.
    run_edits: RunEdits,
}

/// Where the content of one checkpoint is at the destination.
pub(crate) struct CopiedContent<'a> {
    pub id: Id,
    pub sequence: Option<u64>,
    pub manifests: &'a [ManifestRef],
    pub packs: &'a [PackRef],
}

impl Records {
    pub fn of(catalog: &Catalog, checkpoints: &[Id]) -> Self {
        let (mut found, mut unvisited) = (BTreeMap::new(), checkpoints.to_vec());
        while let Some(id) = unvisited.pop() {
            if let Some(saved) = catalog.checkpoints.get(&id)
                && found.insert((saved.entry, saved.record.sequence, id), saved).is_none()
            {
                unvisited.extend(&saved.record.details.parents);
            }
        }
        let (mut records, mut seen) = (Self::default(), HashSet::new());
        for saved @ CheckpointEntry { record, settings, copied, tags, note, pinned, rewound, .. } in found.into_values()
        {
            records.annotations.push(Annotations::of(saved));
            let attempt = settings.and_then(|position| catalog.runs.get(&record.run)?.attempts.get(position));
            records
                .attempts
                .extend(attempt.filter(|it| seen.insert(it.id)).map(|attempt| attempt.as_copy(&record.run)));
            records.checkpoints.push(CopiedCheckpoint {
                commit: Commit { record: record.clone(), manifests: Vec::new(), packs: Vec::new() },
                copied: *copied,
                settings: attempt.map(|attempt| attempt.id),
                tags: tags.clone(),
                note: note.clone(),
                pinned: *pinned,
                rewound: *rewound,
            });
        }
        if let Some(first) = checkpoints.first().and_then(|id| catalog.checkpoints.get(id)).filter(|first| first.held) {
            records.run_edits = RunEdits::of(catalog, &first.record.run).without_rules();
        }
        records
    }

    /// The changes that add to `catalog` what it lacks of these records.
    pub fn update_for(&self, catalog: &Catalog, delivered: Option<CopiedContent>) -> Update {
        let attempt = |copy @ CopiedAttempt { start, status, ended }: &CopiedAttempt| {
            let run = catalog.runs.get(&start.run);
            match run.and_then(|run| run.attempts.get(run.position(start.id)?)) {
                None => Some(Change::CopyAttempt(Box::new(copy.clone()))),
                Some(known) if known.ended.is_none() => {
                    ended.map(|ended| Change::End { run: start.run.clone(), attempt: start.id, status: *status, ended })
                }
                Some(_) => None,
            }
        };
        let checkpoint = |copy: &CopiedCheckpoint| {
            let known = catalog.checkpoints.get(&copy.commit.record.id);
            let Some(delivered) = delivered.as_ref().filter(|delivered| delivered.id == copy.commit.record.id) else {
                return known.is_none().then(|| Change::Copy(Box::new(copy.clone())));
            };
            let mut record = copy.commit.record.clone();
            record.sequence =
                delivered.sequence.unwrap_or(record.sequence).max(known.map_or(0, |known| known.record.sequence));
            let commit = Commit { record, manifests: delivered.manifests.to_vec(), packs: delivered.packs.to_vec() };
            let mut copy = CopiedCheckpoint { commit, ..copy.clone() };
            // A copy would replace the annotations of a dropped checkpoint, which may be the newer ones.
            if let Some(known) = known {
                copy.commit.record.details.metrics = known.record.details.metrics.clone();
                (copy.tags, copy.note) = (known.tags.clone(), known.note.clone());
            }
            Some(Change::Copy(Box::new(copy)))
        };
        let replaced = delivered.as_ref().and_then(|new| catalog.checkpoints.get(&new.id)?.content.as_ref());
        let retirement = replaced.map(|old| Change::retiring(old.manifests.iter().map(|manifest| manifest.name)));
        let copies = self.attempts.iter().filter_map(attempt).chain(self.checkpoints.iter().filter_map(checkpoint));
        let mut update = Update::default();
        update.changes.extend(copies.chain(retirement).chain(self.run_edits.changes_for(catalog)));
        let arrived = delivered.and_then(|new| self.checkpoints.iter().find(|copy| copy.commit.record.id == new.id));
        let parts = arrived.map(|copy| catalog.dropped_for(&copy.commit.record)).filter(|parts| !parts.is_empty());
        update.changes.extend(parts.map(|checkpoints| Change::Drop { checkpoints }));
        for annotations in &self.annotations {
            annotations.merge_into(catalog, &mut update);
        }
        update
    }
}
