//! Changes the annotations of a checkpoint.

use super::Store;
use crate::catalog::Checkpoint;
use crate::schema::record::{self, Annotation};
use crate::util::error::{Error, Result};

impl Store {
    /// Changes a checkpoint's tags, metrics or note.
    pub fn annotate(&self, reference: &str, annotation: &Annotation) -> Result<Checkpoint> {
        self.annotate_and_retag(reference, annotation, &[], &[])
    }

    /// Like [`annotate`](Self::annotate), and adds and removes single tags atomically, so no concurrent tag is lost.
    pub fn annotate_and_retag(
        &self,
        reference: &str,
        annotation: &Annotation,
        add: &[String],
        remove: &[String],
    ) -> Result<Checkpoint> {
        check_retagging(annotation, add, remove)?;
        record::check_metrics(&annotation.metrics)?;
        let (id, before) = self.context.transact(|catalog| {
            let saved = catalog.resolve(reference)?;
            catalog.check_editable(saved)?;
            let before = annotation.tags.as_ref().unwrap_or(&saved.tags);
            let tags = Some(retagged(before, add, remove)).filter(|tags| *tags != saved.tags);
            let annotation = Annotation { tags, ..annotation.clone() };
            let is_change = annotation != Annotation::default();
            let change = is_change.then(|| saved.annotating(annotation));
            Ok((Vec::from_iter(change), (saved.record.id, before.clone())))
        })?;
        let checkpoint = self.get(&id.to_string())?;
        for absent in remove.iter().filter(|tag| !before.contains(tag)) {
            self.context.watcher.warning(&format!("{} had no tag {absent:?}", checkpoint.label()));
        }
        Ok(checkpoint)
    }
}

pub(super) fn check_retagging(annotation: &Annotation, add: &[String], remove: &[String]) -> Result<()> {
    record::check_tags(annotation.tags.as_deref().unwrap_or_default())?;
    record::check_tags(add)?;
    let conflict =
        |tag| Error::invalid(format!("cannot both add and remove the tag {tag:?}")).hint("leave one of them out");
    add.iter().find(|tag| remove.contains(tag)).map(conflict).map_or(Ok(()), Err)
}

pub(super) fn retagged(before: &[String], add: &[String], remove: &[String]) -> Vec<String> {
    let mut tags = Vec::new();
    for tag in before.iter().chain(add) {
        if !tags.contains(tag) && !remove.contains(tag) {
            tags.push(tag.clone());
        }
    }
    tags
}
