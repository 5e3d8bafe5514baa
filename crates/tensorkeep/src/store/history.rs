//! Reading the points that runs have logged.

use std::collections::BTreeMap;

use super::Store;
use crate::curves::query::{self, MetricHistory, MetricSummary, Plot, PlotOptions};
use crate::util::error::Result;

impl Store {
    /// The points on the line that leads to each run's present state, by run and then by name.
    ///
    /// `None` stands for all names. With `abandoned`, those that a resume, rewind or restart left behind come too.
    pub fn history(
        &self,
        runs: &[impl AsRef<str>],
        names: Option<&[String]>,
        abandoned: bool,
    ) -> Result<Vec<MetricHistory>> {
        let mut runs = self.known_runs(runs)?;
        runs.sort_unstable();
        runs.dedup();
        query::history(&self.context, &runs, names, abandoned)
    }

    /// The last and the extreme values of each metric of a run.
    pub fn metrics(&self, run: &str) -> Result<BTreeMap<String, MetricSummary>> {
        self.known_runs(&[run])?;
        self.metrics_or_warn(run)
    }

    /// One plot for each run, at a cost that hardly grows with its length. No spike is lost.
    pub fn plots(&self, runs: &[impl AsRef<str>], name: &str, options: &PlotOptions) -> Result<Vec<Plot>> {
        query::plots(&self.context, &self.known_runs(runs)?, name, options)
    }

    /// A number that changes when points of these runs are written, as [`revision`](Self::revision) does not.
    pub fn history_revision(&self, runs: &[impl AsRef<str>]) -> Result<u64> {
        query::revision(&self.context, &Vec::from_iter(runs.iter().map(AsRef::as_ref)))
    }

    fn known_runs<'a>(&self, runs: &'a [impl AsRef<str>]) -> Result<Vec<&'a str>> {
        let runs = Vec::from_iter(runs.iter().map(AsRef::as_ref));
        self.context.read(|catalog| runs.iter().try_for_each(|run| catalog.run(run).map(drop))).map(|()| runs)
    }
}
