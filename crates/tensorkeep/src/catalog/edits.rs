//! The time of the last edit to each annotation of a checkpoint. Copies between stores use it to pick the newer value.
//!
//! An edit is dated after the one that it replaces, whatever the clock says. So clocks decide only between edits
//! that two stores made without knowing of each other.

use std::collections::BTreeMap;

use super::CheckpointEntry;
use crate::schema::log::Change;
use crate::schema::record::{self, Annotation};

/// Microseconds since 1970, by [`Field::key`]. A tag or note that was removed keeps its time.
pub(crate) type EditTimes = BTreeMap<String, i64>;

/// A part of the annotations that is edited and dated separately.
#[derive(Clone, Copy)]
pub(crate) enum Field<'a> {
    Note,
    Tag(&'a str),
    Metric(&'a str),
}

impl Field<'_> {
    pub fn key(self) -> String {
        match self {
            Self::Note => "note".into(),
            Self::Tag(tag) => format!("tag:{tag}"),
            Self::Metric(name) => format!("metric:{name}"),
        }
    }
}

impl CheckpointEntry {
    /// The log change that applies this annotation, with the times of its edits.
    pub fn annotating(&self, annotation: Annotation) -> Change {
        let now = record::now().as_microsecond();
        let dated = |key: String| {
            let time = self.edited.get(&key).map_or(now, |before| now.max(before.saturating_add(1)));
            (key, time)
        };
        let edited = self.keys_edited_by(&annotation).into_iter().map(dated).collect();
        Change::Annotate { checkpoint: self.record.id, annotation, edited, exports: Vec::new() }
    }

    pub(super) fn apply_edit(&mut self, annotation: Annotation, edited: EditTimes) {
        // Entries from earlier releases have no times. Such an edit is still dated after the one that it replaces.
        for key in self.keys_edited_by(&annotation) {
            if let Some(time) = self.edited.get_mut(&key) {
                *time = time.saturating_add(1);
            }
        }
        self.edited.extend(edited);
        self.annotate(annotation);
    }

    fn keys_edited_by(&self, Annotation { tags, metrics, note }: &Annotation) -> Vec<String> {
        let mut fields: Vec<_> = metrics.keys().map(|name| Field::Metric(name)).collect();
        if note.is_some() {
            fields.push(Field::Note);
        }
        if let Some(tags) = tags {
            let differs = |tag: &&String| tags.contains(tag) != self.tags.contains(tag);
            fields.extend(tags.iter().chain(&self.tags).filter(differs).map(|tag| Field::Tag(tag)));
        }
        fields.into_iter().map(Field::key).collect()
    }
}
