//! Merges a checkpoint's metrics, tags and note into another store. For each, the later edit wins.

use std::cmp::Ordering;

use super::update::Update;
use crate::catalog::{Catalog, CheckpointEntry, EditTimes, Field};
use crate::schema::log::Change;
use crate::schema::record::{Annotation, Identity, Metrics};
use crate::util::error::ErrorKind;
use crate::util::id::Id;

/// A checkpoint's annotations at the source.
pub(crate) struct Annotations {
    checkpoint: Id,
    metrics: Metrics,
    tags: Vec<String>,
    note: Option<String>,
    edited: EditTimes,
    exports: Vec<Identity>,
}

impl Annotations {
    pub fn of(saved: &CheckpointEntry) -> Self {
        Self {
            checkpoint: saved.record.id,
            metrics: saved.record.details.metrics.clone(),
            tags: saved.tags.clone(),
            note: saved.note.clone(),
            edited: saved.edited.clone(),
            exports: saved.exports.clone(),
        }
    }

    /// If `catalog` lacks the checkpoint, its copy, which carries the values, must come earlier in the same entry.
    pub fn merge_into(&self, catalog: &Catalog, update: &mut Update) {
        let checkpoint = self.checkpoint;
        let known = catalog.checkpoints.get(&checkpoint).map_or(&[][..], |there| &there.exports);
        let exports: Vec<_> = self.exports.iter().filter(|export| !known.contains(export)).cloned().collect();
        if !exports.is_empty() {
            update.changes.push(Change::exporting(checkpoint, exports));
        }
        let Some(there) = catalog.checkpoints.get(&checkpoint) else {
            if !self.edited.is_empty() {
                let (annotation, edited) = (Annotation::default(), self.edited.clone());
                update.changes.push(Change::Annotate { checkpoint, annotation, edited, exports: Vec::new() });
            }
            return;
        };
        let (annotation, undecided) = self.newer_than(there);
        let is_change = annotation != Annotation::default();
        if let Err(refusal) = catalog.check_editable(there) {
            if is_change {
                let hint = match refusal.kind() {
                    ErrorKind::Conflict => "a published checkpoint does not change until its version is archived",
                    _ => "run `tensorkeep repair` there, and copy it again",
                };
                update.warn(format!("{}, so its newer metrics, tags and note are not copied", refusal.message()), hint);
            }
            return;
        }
        if !undecided.is_empty() {
            update.warn(
                format!(
                    "{} keeps its own {}, since neither store recorded which value is newer",
                    there.record.label(),
                    undecided.join(" and ")
                ),
                "annotate it again with the value that should hold in both",
            );
        }
        let mut edited = self.edited.clone();
        edited.retain(|key, time| Some(&*time) > there.edited.get(key));
        if is_change || !edited.is_empty() {
            update.changes.push(Change::Annotate { checkpoint, annotation, edited, exports: Vec::new() });
        }
    }

    /// Returns the values that are newer here or missing there, and the names of those that differ but are equally old.
    fn newer_than(&self, there: &CheckpointEntry) -> (Annotation, Vec<String>) {
        let age = |field: Field| self.edited.get(&field.key()).cmp(&there.edited.get(&field.key()));
        let (mut newer, mut undecided) = (Annotation::default(), Vec::new());
        for (name, &value) in &self.metrics {
            let known = there.record.details.metrics.get(name);
            if known.is_some_and(|known| known.to_bits() == value.to_bits()) {
                continue;
            }
            match (known, age(Field::Metric(name))) {
                (None, _) | (_, Ordering::Greater) => _ = newer.metrics.insert(name.clone(), value),
                (_, Ordering::Equal) => undecided.push(format!("metric {name:?}")),
                (_, Ordering::Less) => {}
            }
        }
        if self.note != there.note {
            match (age(Field::Note), &self.note, &there.note) {
                (Ordering::Greater, ..) | (Ordering::Equal, _, None) => {
                    newer.note = Some(self.note.clone().unwrap_or_default());
                }
                (Ordering::Equal, Some(_), Some(_)) => undecided.push("note".into()),
                _ => {}
            }
        }
        let stays = |tag: &&String| self.tags.contains(tag) || age(Field::Tag(tag)).is_le();
        let comes = |tag: &&String| !there.tags.contains(tag) && age(Field::Tag(tag)).is_ge();
        let tags: Vec<_> = there.tags.iter().filter(stays).chain(self.tags.iter().filter(comes)).cloned().collect();
        if tags != there.tags {
            newer.tags = Some(tags);
        }
        (newer, undecided)
    }
}
