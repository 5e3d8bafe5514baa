//! What a checkpoint or file was made from, and what was made from it.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::Store;
use crate::catalog::{Catalog, Checkpoint, CheckpointEntry};
use crate::interop::source::SourceName;
use crate::util::error::{Error, Result};
use crate::util::id::Id;

/// The relatives of a checkpoint, across runs and dropped ones included. Their `parents` are the edges.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Lineage {
    /// The subject: one checkpoint for a ref, and for files every record of their content, oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// Each once, nearest first.
    pub ancestors: Vec<Checkpoint>,
    /// Each once, nearest first.
    pub descendants: Vec<Checkpoint>,
    /// The runs that have one of `checkpoints` among their inputs, by name.
    pub loaded_by: Vec<String>,
}

impl Store {
    /// The lineage of a checkpoint, or of a file, directory or URL, which is known by its content.
    pub fn lineage(&self, source: impl Into<SourceName>) -> Result<Lineage> {
        self.check_exists()?;
        let opened = self.open_source(source)?;
        if let Some(checkpoint) = opened.checkpoint() {
            return self.context.read(|catalog| Ok(catalog.lineage(&[catalog.resolve(&checkpoint.id.to_string())?])));
        }
        let files = opened.files().ok_or_else(|| Error::internal("a source is neither a checkpoint nor files"))?;
        let identity = files.identity(&*self.context.watcher)?;
        self.context.read(|catalog| {
            // Every record counts: the held one may be a later copy, which does not know the origin.
            let mut same: Vec<_> = catalog.with_content_of(&identity).collect();
            if same.is_empty() {
                return Err(Error::not_found(format!(
                    "the store has no record with the content of {}",
                    files.location()
                ))
                .hint(
                    "the store recognizes only unchanged files that were imported, exported, tracked or restored from",
                ));
            }
            same.sort_by_key(|saved| age(saved));
            Ok(catalog.lineage(&same))
        })
    }
}

/// Sorts by time first, since a rewind changes the entry's number but not the time.
fn age(saved: &CheckpointEntry) -> impl Ord + use<> {
    (saved.record.created, saved.entry, saved.record.id)
}

impl Catalog {
    fn lineage(&self, subjects: &[&CheckpointEntry]) -> Lineage {
        // A record that a more complete one has replaced matters only as the parent of another.
        let parents: HashSet<&Id> = self.checkpoints.values().flat_map(|saved| &saved.record.details.parents).collect();
        let replaced: HashSet<&Id> = self.checkpoints.values().flat_map(|saved| &saved.record.replaces).collect();
        let is_shown = |saved: &&CheckpointEntry| {
            saved.held || !replaced.contains(&saved.record.id) || parents.contains(&saved.record.id)
        };
        let mut by_age: Vec<_> = self.checkpoints.values().filter(is_shown).collect();
        by_age.sort_by_key(|saved| age(saved));
        let mut children: HashMap<Id, Vec<Id>> = HashMap::new();
        for CheckpointEntry { record, .. } in by_age {
            for parent in &record.details.parents {
                children.entry(*parent).or_default().push(record.id);
            }
        }
        let ids: HashSet<Id> = subjects.iter().map(|saved| saved.record.id).collect();
        let has_subject = |inputs: &[&CheckpointEntry]| inputs.iter().any(|input| ids.contains(&input.record.id));
        let loaders = self.inputs(|_| true).into_iter().filter(|(_, inputs)| has_subject(inputs));
        let mut loaded_by: Vec<String> = loaders.map(|(run, _)| run.into()).collect();
        loaded_by.sort();
        Lineage {
            checkpoints: subjects.iter().map(|saved| self.view(saved)).collect(),
            ancestors: self.reach(subjects, |saved| &saved.record.details.parents),
            descendants: self.reach(subjects, |saved| children.get(&saved.record.id).map_or(&[], Vec::as_slice)),
            loaded_by,
        }
    }

    /// Searches breadth first and without recursion, since a chain may be as long as the store.
    fn reach<'a>(
        &'a self,
        from: &[&'a CheckpointEntry],
        next: impl Fn(&'a CheckpointEntry) -> &'a [Id],
    ) -> Vec<Checkpoint> {
        let mut seen: HashSet<Id> = from.iter().map(|saved| saved.record.id).collect();
        let mut found = from.to_vec();
        let mut visited = 0;
        while let Some(&saved) = found.get(visited) {
            found.extend(next(saved).iter().filter(|id| seen.insert(**id)).filter_map(|id| self.checkpoints.get(id)));
            visited += 1;
        }
        found[from.len()..].iter().map(|saved| self.view(saved)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::record::{Details, Record};

    #[test]
    fn a_chain_of_100_000_is_walked_both_ways() {
        let mut catalog = Catalog::default();
        let mut chain: Vec<Id> = Vec::new();
        for _ in 0..100_000 {
            let details = Details { parents: Vec::from_iter(chain.last().copied()), ..Details::default() };
            let record = Record::of_files("run", "model.pt", None, details).unwrap();
            chain.push(record.id);
            catalog.checkpoints.insert(record.id, CheckpointEntry::new(record, None));
        }
        let lineage = catalog.lineage(&[&catalog.checkpoints[&chain[50_000]]]);
        assert!(lineage.ancestors.iter().map(|one| &one.id).eq(chain[..50_000].iter().rev()));
        assert!(lineage.descendants.iter().map(|one| &one.id).eq(&chain[50_001..]));
    }
}
