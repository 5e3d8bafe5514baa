//! What deduplication and compression each save.

use std::collections::{BTreeSet, HashSet};

use super::Store;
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
}

impl Store {
    /// Reads the manifest of every held checkpoint and the index of every pack that they name, but no chunk.
    pub fn savings(&self) -> Result<Savings> {
        let (mut savings, mut manifests, mut packs) = (Savings::default(), Vec::new(), BTreeSet::new());
        self.context.read(|catalog| {
            for (saved, content) in catalog.held() {
                savings.size += saved.record.size;
                manifests.extend(content.manifests.iter().copied());
                packs.extend(content.packs.iter().filter_map(|name| Some((*name, catalog.packs.get(name)?.size))));
            }
            Ok(())
        })?;
        let storage = &*self.context.storage;
        let task = Task::new(&*self.context.watcher, "measuring", (manifests.len() + packs.len()) as u64);
        // Hash prefixes take a quarter of the memory, and a rare collision only leaves one chunk out of the figures.
        let mut needed = HashSet::new();
        for manifest in manifests {
            match split_damage(Manifest::read(storage, &manifest))? {
                Ok(manifest) => needed.extend(manifest.chunks().map(|(_, hash)| hash.prefix())),
                Err(_) => savings.unreadable += 1,
            }
            task.advance(1)?;
        }
        for (name, size) in packs {
            let index = split_damage(PackIndex::read(storage, name, size))?;
            savings.unreadable += u64::from(index.is_err());
            for chunk in index.unwrap_or_default().chunks.values().filter(|chunk| needed.remove(&chunk.hash.prefix())) {
                savings.distinct += u64::from(chunk.size);
                savings.compressed += u64::from(chunk.length);
            }
            task.advance(1)?;
        }
        Ok(savings)
    }
}
