//! A run summary is a catalog of one run and its latest checkpoint. It lets a large store open quickly.
//!
//! It agrees with the whole catalog on that run's latest checkpoint, attempts and next sequence number.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Catalog, RunState};
use crate::schema::log::Change;
use crate::schema::summary;
use crate::util::error::Result;

/// With fewer checkpoints than this, the whole catalog is read quickly enough.
pub(crate) const MIN_FOR_RUN_SUMMARIES: usize = 1000;

/// Only this many of the most recently updated runs get a summary, which bounds the size of the file.
const MAX_RUNS: usize = 1024;

/// The run summaries, each sealed separately so that a reader decodes only the one it needs.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunSummaries {
    runs: BTreeMap<String, ByteBuf>,
}

impl RunSummaries {
    pub fn of(catalog: &Catalog) -> Result<Self> {
        let mut runs: Vec<_> = catalog.runs.iter().collect();
        runs.sort_by_key(|(_, run)| Reverse(run.updated));
        let summaries = runs.into_iter().filter_map(|(name, run)| Some((name, catalog.run_summary(name, run)?)));
        let seal = |(name, one_run): (&String, _)| Ok((name.clone(), summary::CATALOG.seal(&one_run)?.into()));
        summaries.take(MAX_RUNS).map(seal).collect::<Result<_>>().map(|runs| Self { runs })
    }

    pub fn open(&self, run: &str) -> Option<Catalog> {
        summary::CATALOG.open(self.runs.get(run)?, run).ok()
    }
}

impl Catalog {
    /// The summary of one run. It includes the records of the latest checkpoint's parents, which a resume needs.
    fn run_summary(&self, name: &str, run: &RunState) -> Option<Self> {
        let latest = self.held_in_order(name).next_back().filter(|saved| saved.record.tracker.is_none())?;
        let (id, content) = (latest.record.id, latest.content.as_ref()?);
        let parents = latest.record.details.parents.iter().filter_map(|parent| self.checkpoints.get(parent));
        let bare = parents.map(|parent| super::CheckpointEntry { content: None, ..parent.clone() });
        let run = RunState {
            held: [(latest.record.sequence, id)].into(),
            attempts: run.attempts.clone(),
            inputs: Vec::new(),
            pruned: run.pruned.clone(),
            annotation: run.annotation.clone(),
            ..*run
        };
        Some(Self {
            next: self.next,
            last_entry: self.last_entry,
            later_kinds: self.later_kinds,
            checkpoints: bare.chain([latest.clone()]).map(|saved| (saved.record.id, saved)).collect(),
            runs: [(name.into(), run)].into(),
            packs: content.packs.iter().filter_map(|name| Some((*name, *self.packs.get(name)?))).collect(),
            manifests: content.manifests.iter().map(|manifest| (manifest.name, id)).collect(),
            ..Self::default()
        })
    }

    /// Whether this run summary is complete and still has a checkpoint for `run` to resume from.
    pub fn is_enough_for(&self, run: &str) -> bool {
        self.check_complete().is_ok() && self.resumable(run).next_back().is_some()
    }
}

impl Change {
    /// Whether applying this change to a run summary gives the same result for that run as in the whole catalog.
    pub fn fits_run_summary(&self) -> bool {
        use Change::*;
        matches!(self, Start(_) | End { .. } | Commit(_) | Drop { .. } | Retire(_) | Input { .. } | Rename { .. })
            || matches!(self, Pin { .. } | Mark { .. } | Annotate { .. } | Deliver { .. })
    }
}
