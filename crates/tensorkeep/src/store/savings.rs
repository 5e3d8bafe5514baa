//! What deduplication and compression each save.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::usage::Usage;
use super::{Store, display};
use crate::schema::manifest::Manifest;
use crate::schema::pack::PackIndex;
use crate::util::error::{Result, split_damage};
use crate::util::parallel::Task;

/// The bytes of all held checkpoints after each stage of a save.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Savings {
    /// Their raw size.
    pub size: u64,
    /// The raw size of their chunks, each counted once.
    pub distinct: u64,
    /// The stored size of those chunks.
    pub compressed: u64,
    /// How many manifests and pack indexes could not be read. What they hold is missing from the last two.
    pub unreadable: u64,
    /// By run, the stored size of the manifests and chunks that no other run needs. Removing the run frees that much.
    pub exclusive: BTreeMap<String, u64>,
}

impl Store {
    /// The [`usage`](Self::usage), with the figures that take the reads of [`savings`](Self::savings).
    pub fn usage_by_chunk(&self) -> Result<Usage> {
        let (mut usage, savings) = (self.usage()?, self.savings()?);
        usage.deduplicated = Some(savings.size.saturating_sub(savings.distinct));
        usage.compressed = Some(savings.distinct.saturating_sub(savings.compressed));
        usage.runs.iter_mut().for_each(|run| run.frees = savings.exclusive.get(&run.run).copied());
        if savings.unreadable > 0 {
            self.context.watcher.warning(&format!(
                "{} could not be read, so deduplication is overstated\nhint: run `tensorkeep verify`",
                display::count(savings.unreadable, "file")
            ));
        }
        Ok(usage)
    }

    /// Reads the manifest of every held checkpoint and the index of every pack that they name, but no chunk.
    pub fn savings(&self) -> Result<Savings> {
        let (mut savings, mut manifests, mut packs) = (Savings::default(), Vec::new(), BTreeSet::new());
        self.context.read(|catalog| {
            for (saved, content) in catalog.held() {
                savings.size += saved.record.size;
                manifests.extend(content.manifests.iter().map(|manifest| (*manifest, saved.record.run.clone())));
                packs.extend(content.packs.iter().filter_map(|name| Some((*name, catalog.packs.get(name)?.size))));
            }
            Ok(())
        })?;
        let storage = &*self.context.storage;
        let task = Task::new(&*self.context.watcher, "measuring", (manifests.len() + packs.len()) as u64);
        // Hash prefixes take a quarter of the memory, and a rare collision only leaves one chunk out of the figures.
        // Each chunk has the run that needs it, or `None` if several do.
        let mut needed = HashMap::new();
        for (manifest, run) in &manifests {
            *savings.exclusive.entry(run.clone()).or_default() += manifest.size;
            match split_damage(Manifest::read(storage, manifest))? {
                Ok(manifest) => {
                    for (_, hash) in manifest.chunks() {
                        needed.entry(hash.prefix()).or_insert(Some(run)).take_if(|other| *other != run);
                    }
                }
                Err(_) => savings.unreadable += 1,
            }
            task.advance(1)?;
        }
        for (name, size) in packs {
            let index = split_damage(PackIndex::read(storage, name, size))?;
            savings.unreadable += u64::from(index.is_err());
            for chunk in index.unwrap_or_default().chunks.values() {
                let Some(only_run) = needed.remove(&chunk.hash.prefix()) else { continue };
                if let Some(exclusive) = only_run.and_then(|run| savings.exclusive.get_mut(run)) {
                    *exclusive += u64::from(chunk.length);
                }
                savings.distinct += u64::from(chunk.size);
                savings.compressed += u64::from(chunk.length);
            }
            task.advance(1)?;
        }
        Ok(savings)
    }
}
