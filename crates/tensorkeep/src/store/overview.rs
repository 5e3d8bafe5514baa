//! Short descriptions of runs. Making them does not copy every record.

use jiff::Timestamp;

use super::Store;
use crate::catalog::{Catalog, Checkpoint, RunState};
use crate::schema::keep::Keep;
use crate::schema::record::Status;
use crate::util::error::Result;
use crate::util::id::Id;

/// What a list of runs says of each.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RunOverview {
    /// Its name.
    pub name: String,
    /// Its status.
    pub status: Status,
    /// When an attempt last started, saved or ended.
    pub updated: Timestamp,
    /// The tags of all its attempts.
    pub tags: Vec<String>,
    /// The rules that apply to it. `None` keeps all.
    pub keep: Option<Keep>,
    /// How many checkpoints it holds.
    pub checkpoints: u64,
    /// How many of those are known to be damaged.
    pub damaged: u64,
    /// Their raw size.
    pub size: u64,
    /// What `RUN@latest` names.
    pub latest: Option<Checkpoint>,
    /// What `RUN@best` names.
    pub best: Option<Checkpoint>,
}

impl Store {
    /// All runs, by name.
    pub fn overview(&self) -> Result<Vec<RunOverview>> {
        self.list(|catalog| catalog.runs.iter().map(|(name, run)| overview(catalog, name, run)).collect())
    }

    /// The overview of one run.
    pub fn overview_of(&self, run: &str) -> Result<RunOverview> {
        self.context.read(|catalog| Ok(overview(catalog, run, catalog.run(run)?)))
    }

    /// An id that changes whenever a record does. It is `None` until the first write.
    pub fn revision(&self) -> Result<Option<Id>> {
        self.context.read_or_empty(|catalog| Ok(catalog.last_entry.map(|(_, id)| id)))
    }
}

fn overview(catalog: &Catalog, name: &str, run: &RunState) -> RunOverview {
    let held: Vec<_> = run.held.iter().filter_map(|(_, id)| catalog.checkpoints.get(id)).collect();
    RunOverview {
        name: name.into(),
        status: run.status,
        updated: run.updated.unwrap_or_default(),
        tags: run.attempts.last().map(|attempt| attempt.tags.clone()).unwrap_or_default(),
        keep: run.keep().cloned(),
        checkpoints: held.len() as u64,
        damaged: held.iter().filter(|saved| saved.damaged).count() as u64,
        size: held.iter().map(|saved| saved.record.size).sum(),
        latest: catalog.held_in_order(name).next_back().map(|saved| catalog.view(saved)),
        best: catalog.best(name).map(|saved| catalog.view(saved)),
    }
}
