//! Where a store's space goes.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;

use crate::chunks::Context;
use crate::curves::or_warn;
use crate::schema::layout::{GITIGNORE, LOG, MANIFESTS, PACKS, SUMMARIES};
use crate::schema::{history, log};
use crate::util::error::Result;
use crate::util::id::Id;

/// The space that a store takes, in bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The size of all its files.
    pub stored: u64,
    /// The raw size of all held checkpoints.
    pub size: u64,
    /// Files that no held checkpoint names. Clean-up frees these, and may free parts of others.
    pub unused: u64,
    /// The log and its summaries.
    pub log: u64,
    /// The points that runs have logged.
    pub history: u64,
    /// What storing equal chunks once has saved, if the chunks were looked at.
    pub deduplicated: Option<u64>,
    /// What compression has saved, if the chunks were looked at.
    pub compressed: Option<u64>,
    /// The usage of each run, sorted by name.
    pub runs: Vec<RunUsage>,
}

/// The space that a run's held checkpoints take, in bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunUsage {
    /// The run's name.
    pub run: String,
    /// How many checkpoints it holds.
    pub checkpoints: u64,
    /// Their raw size.
    pub size: u64,
    /// The size of the files that they name.
    pub stored: u64,
    /// The part of `stored` that other runs name too.
    pub shared: u64,
    /// What removing the run would free, if the chunks were looked at.
    pub frees: Option<u64>,
}

pub(crate) fn usage(context: &Context) -> Result<Usage> {
    let mut runs: BTreeMap<String, (RunUsage, HashSet<Id>)> = BTreeMap::new();
    context.read(|catalog| {
        for (saved, content) in catalog.held() {
            let (usage, objects) = runs.entry(saved.record.run.clone()).or_default();
            usage.checkpoints += 1;
            usage.size += saved.record.size;
            objects.extend(content.manifests.iter().map(|manifest| manifest.name).chain(content.packs.iter().copied()));
        }
        Ok(())
    })?;
    let mut users: HashMap<Id, usize> = HashMap::new();
    for object in runs.values().flat_map(|(_, objects)| objects) {
        *users.entry(*object).or_default() += 1;
    }

    let storage = &*context.storage;
    let (mut total, mut sizes) = (Usage::default(), HashMap::new());
    for directory in log::directories(storage)?.iter().map(String::as_str).chain([SUMMARIES, MANIFESTS, PACKS]) {
        context.check_interrupt()?;
        for (name, size) in storage.sizes(directory)? {
            total.stored += size;
            match Id::parse(&name).filter(|object| users.contains_key(object)) {
                _ if directory == SUMMARIES || directory.starts_with(LOG) => total.log += size,
                Some(object) => _ = sizes.insert(object, size),
                None if name == GITIGNORE => {}
                None => total.unused += size,
            }
        }
    }
    let uncounted = "some history is not counted";
    let directories = or_warn(context, history::directories(storage), uncounted)?;
    for sizes in context.each(&directories, |directory| Ok(storage.sizes(directory)))? {
        total.history += or_warn(context, sizes, uncounted)?.iter().map(|(_, size)| size).sum::<u64>();
    }
    total.stored += total.history;
    for (run, (usage, objects)) in runs {
        let size_of = |object: &Id| sizes.get(object).copied().unwrap_or(0);
        let stored = objects.iter().map(size_of).sum();
        let shared = objects.iter().filter(|object| users[*object] > 1).map(size_of).sum();
        total.size += usage.size;
        total.runs.push(RunUsage { run, stored, shared, ..usage });
    }
    Ok(total)
}
