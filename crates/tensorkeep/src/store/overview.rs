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
    /// Whether a process is working on it.
    pub alive: bool,
    /// When an attempt last started, saved or ended.
    pub updated: Timestamp,
    /// The tags of all its attempts.
    pub tags: Vec<String>,
    /// Free text from an annotation.
    pub note: Option<String>,
    /// The rules that apply to it. `None` keeps all.
    pub keep: Option<Keep>,
    /// See [`Retention::unscored`](crate::Retention::unscored).
    pub unscored: Option<u64>,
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

impl RunOverview {
    /// Its status as listings show it: `lost` for a `running` run that is not alive.
    pub fn shown_status(&self) -> String {
        if self.status == Status::Running && !self.alive { "lost".into() } else { self.status.to_string() }
    }
}

impl Store {
    /// All runs, by name.
    pub fn overview(&self) -> Result<Vec<RunOverview>> {
        let runs: Vec<_> = self.list(|catalog| {
            let (names, runs): (Vec<_>, Vec<_>) = catalog.listed_runs().unzip();
            let described = names.into_iter().zip(&runs).zip(totals(catalog, &runs));
            described.map(|((name, run), totals)| overview(catalog, name, run, totals)).collect()
        })?;
        let alive = self.alive(|_| true)?;
        Ok(runs.into_iter().map(|run| RunOverview { alive: alive.contains(&run.name), ..run }).collect())
    }

    /// The overview of one run.
    pub fn overview_of(&self, run: &str) -> Result<RunOverview> {
        let found = self.context.read(|catalog| {
            let state = catalog.run(run)?;
            Ok(overview(catalog, run, state, totals(catalog, &[state])[0]))
        })?;
        Ok(RunOverview { alive: !self.alive(|name| name == run)?.is_empty(), ..found })
    }

    /// How many runs a process is working on. It may change while the [`revision`](Self::revision) does not.
    pub fn count_alive(&self) -> Result<usize> {
        self.context.read_or_empty(|_| Ok(()))?;
        Ok(self.alive(|_| true)?.len())
    }

    /// An id that changes whenever a record does. It is `None` until the first write.
    pub fn revision(&self) -> Result<Option<Id>> {
        self.context.read_or_empty(|catalog| Ok(catalog.last_entry.map(|(_, id)| id)))
    }
}

/// Sums over the checkpoints that a run holds.
#[derive(Clone, Copy, Default)]
struct Totals {
    checkpoints: u64,
    damaged: u64,
    size: u64,
}

fn totals(catalog: &Catalog, runs: &[&RunState]) -> Vec<Totals> {
    let held = runs.iter().enumerate().flat_map(|(position, run)| run.held.iter().map(move |&(_, id)| (id, position)));
    let (mut held, mut totals) = (Vec::from_iter(held), vec![Totals::default(); runs.len()]);
    // Ids are random, so in any other order each lookup would miss the processor's cache several times.
    held.sort_unstable_by_key(|&(id, _)| id);
    for (id, position) in held {
        let (Some(saved), of_run) = (catalog.checkpoints.get(&id), &mut totals[position]) else { continue };
        of_run.checkpoints += 1;
        of_run.damaged += u64::from(saved.damaged);
        of_run.size += saved.record.size;
    }
    totals
}

fn overview(catalog: &Catalog, name: &str, run: &RunState, totals: Totals) -> RunOverview {
    RunOverview {
        name: name.into(),
        status: run.status,
        alive: false,
        updated: run.updated.unwrap_or_default(),
        tags: run.tags().into(),
        note: run.note().cloned(),
        keep: run.keep().map(|rules| rules.keep.clone()),
        unscored: run.keep().and_then(|rules| rules.unscored),
        checkpoints: totals.checkpoints,
        damaged: totals.damaged,
        size: totals.size,
        latest: catalog.held_in_order(name).next_back().map(|saved| catalog.view(saved)),
        best: catalog.best(name).map(|saved| catalog.view(saved)),
    }
}
