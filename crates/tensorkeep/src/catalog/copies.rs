//! What comes from other stores: checkpoints, their attempts and restarts, and the packs of unfinished transfers.

use std::sync::Arc;

use jiff::Timestamp;

use super::runs::AttemptState;
use super::{Catalog, CheckpointEntry, Content, RunState};
use crate::schema::log::{Commit, CopiedAttempt, CopiedCheckpoint};
use crate::schema::pack::PackRef;
use crate::schema::record::{Record, Start, Status};
use crate::util::id::Id;

impl Catalog {
    pub(super) fn copy(&mut self, copy: CopiedCheckpoint) {
        let CopiedCheckpoint { commit, copied, settings, tags, note, pinned, rewound } = copy;
        let Commit { record, manifests, packs } = commit;
        if manifests.is_empty() && self.checkpoints.contains_key(&record.id) {
            return;
        }
        let before = self.checkpoints.remove(&record.id);
        // The old manifests become orphans, so that retiring them does not drop the checkpoint again.
        for old in before.iter().filter_map(|before| before.content.as_ref()).flat_map(|content| &content.manifests) {
            self.manifests.remove(&old.name);
        }
        self.manifests.extend(manifests.iter().map(|manifest| (manifest.name, record.id)));
        packs.iter().for_each(|pack| self.name_pack(pack));
        let content = Content { manifests, packs: packs.iter().map(|pack| pack.name).collect() };

        let run = self.runs.entry(record.run.clone()).or_default();
        let saved = match before {
            Some(before) if before.held => {
                CheckpointEntry { content: Some(Arc::new(content)), damaged: false, ..before }
            }
            before => {
                // It takes the entry number of its successor in the run, so that listings keep the run's order.
                let following = run.held.range((record.sequence.saturating_add(1), Id::MIN)..).next();
                let entry = following.and_then(|(_, id)| self.checkpoints.get(id)).map_or(self.next, |next| next.entry);
                let settings = settings.and_then(|attempt| run.position(attempt));
                run.is_revived |= run.is_removed && before.is_some() && !content.manifests.is_empty();
                let (versions, edited, exports) =
                    before.map(|before| (before.versions, before.edited, before.exports)).unwrap_or_default();
                let new = CheckpointEntry::new(record, Some(content));
                run.copy(&new.record, copied, new.held);
                let pinned = pinned && new.held;
                CheckpointEntry {
                    entry,
                    settings,
                    tags,
                    note,
                    edited,
                    copied,
                    pinned,
                    versions,
                    rewound,
                    exports,
                    ..new
                }
            }
        };
        if saved.held || saved.is_uncopied_save() {
            self.unlist_parts(&saved.record);
        }
        self.checkpoints.insert(saved.record.id, saved);
    }

    /// Inserts the attempt by its start time. The order of the others and the run's owner stay the same.
    ///
    /// An attempt that is known only gains library versions, which its processes learn as they import libraries.
    pub(super) fn copy_attempt(&mut self, CopiedAttempt { start, status, ended }: CopiedAttempt) {
        let Start { id, run: name, started, environment, keep, config, labels, tags, process, git_dirty, .. } = start;
        let run = self.runs.entry(name.clone()).or_default();
        if let Some(known) = run.position(id) {
            run.attempts[known].environment.versions.extend(environment.versions);
            return;
        }
        let position = run.attempts.iter().rposition(|known| known.started <= started).map_or(0, |before| before + 1);
        let position = position.max(run.first_attempt);
        if position < run.attempts.len() {
            let of_run = self.checkpoints.values_mut().filter(|saved| saved.record.run == name);
            let positions = of_run.filter_map(|saved| saved.settings.as_mut()).chain(run.owner.as_mut());
            positions.filter(|known| **known >= position).for_each(|known| *known += 1);
            run.pruned.iter_mut().filter(|pruned| pruned.attempts > position).for_each(|pruned| pruned.attempts += 1);
        }
        let (config, labels) = (Arc::new(config.unwrap_or_default()), Arc::new(labels.unwrap_or_default()));
        let attempt = AttemptState {
            id,
            started,
            ended,
            status,
            environment,
            keep,
            config,
            labels,
            tags,
            foreign: true,
            process,
            git_dirty,
        };
        run.attempts.insert(position, attempt);
        run.extend_times(started);
        run.extend_times(ended.unwrap_or(started));
        if run.sets_run_status(position) {
            run.status = status;
        }
    }

    pub(super) fn deliver(&mut self, packs: &[PackRef], time: Timestamp) {
        for pack in packs {
            self.name_pack(pack);
            self.packs.entry(pack.name).and_modify(|live| live.delivered = Some(time));
        }
    }
}

impl RunState {
    fn copy(&mut self, record: &Record, copied: bool, held: bool) {
        self.extend_times(record.created);
        if copied {
            self.next_sequence = self.next_sequence.max(record.sequence.saturating_add(1));
        }
        if held {
            self.hold(record.id, record.sequence);
            // If its attempt was started in this store, as in a mirror, the copy counts as a save by that attempt.
            let position = record.attempt.filter(|_| record.tracker.is_none()).and_then(|id| self.position(id));
            self.owner = self.owner.max(position.filter(|&position| !self.attempts[position].foreign));
        }
    }

    pub(super) fn copy_restart(&mut self, sequence: u64, time: Option<Timestamp>) {
        self.first_sequence = self.first_sequence.max(sequence);
        (self.next_sequence, self.restarted) = (self.next_sequence.max(sequence), time);
    }

    /// Whether this attempt's status is the run's.
    pub(super) fn sets_run_status(&self, position: usize) -> bool {
        let is_in_use = self.owner.is_some_and(|owner| self.attempts[owner].status == Status::Running);
        match self.attempts[position].foreign {
            true => position + 1 == self.attempts.len() && !is_in_use,
            false => Some(position) >= self.owner,
        }
    }

    /// Widens the run's `created` and `updated` times to include `time`, since copies arrive in any order.
    fn extend_times(&mut self, time: Timestamp) {
        self.created = Some(self.created.map_or(time, |created| created.min(time)));
        self.updated = self.updated.max(Some(time));
    }
}

impl AttemptState {
    pub fn as_copy(&self, run: &str) -> CopiedAttempt {
        CopiedAttempt { start: self.as_start(run), status: self.status, ended: self.ended }
    }

    /// Whether the environment of `start` has a library version that this one lacks.
    pub fn lacks_versions_of(&self, start: &Start) -> bool {
        start.environment.versions.keys().any(|name| !self.environment.versions.contains_key(name))
    }

    /// Its start, with the settings that it inherited spelled out.
    pub fn as_start(&self, run: &str) -> Start {
        Start {
            id: self.id,
            run: run.into(),
            started: self.started,
            environment: self.environment.clone(),
            restart: false,
            keep: self.keep.clone(),
            config: Some((*self.config).clone()),
            labels: Some((*self.labels).clone()),
            tags: self.tags.clone(),
            process: self.process,
            git_dirty: self.git_dirty,
        }
    }
}
