//! One start of a run, and what its saves are made of.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use tensorkeep::{Best, Due, Environment, Error, Every, Id, Metrics, Mirror, Options, Resumed, StagingBuffer};

use crate::call::{Logger, call, call_back, call_for_json, exception, from_json};
use crate::memory::Lender;
use crate::ranks::{Communicator, DistributedSave, WritePlan};
use crate::reader::Reader;
use crate::source::SourceArgument;
use crate::store::Store;
use crate::tree::{DetailParts, StateParts};

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Keep(pub tensorkeep::Keep);

#[pymethods]
impl Keep {
    #[new]
    fn new(
        last: Option<u64>,
        every: Option<&str>,
        every_steps: Option<u64>,
        best: Option<u64>,
        by: Option<String>,
        mode: Option<&str>,
    ) -> PyResult<Self> {
        let make = || {
            let (every, best) = (every.map(str::parse).transpose()?, Best::from_parts(best, by, mode)?);
            let keep = tensorkeep::Keep { last, every, every_steps, best };
            keep.check().map(|()| Self(keep))
        };
        make().map_err(exception)
    }
}

#[derive(FromPyObject)]
enum EveryArgument {
    Steps(NonZeroU64),
    Period(String),
}

/// The part of [`Options`] that is not a [`StartParts`], in the same dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct OptionParts {
    every: Option<EveryArgument>,
    keep: Option<Py<Keep>>,
    keep_is_default: bool,
    restart: bool,
    read_only: bool,
    mirror: Option<PathBuf>,
}

/// What an attempt records of itself. Config and labels are JSON.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct StartParts {
    pub config: String,
    pub labels: String,
    pub tags: Vec<String>,
    command: Vec<String>,
    directory: PathBuf,
    versions: BTreeMap<String, String>,
}

impl StartParts {
    pub fn environment(&self) -> Environment {
        Environment::describe(&self.command, &self.directory, self.versions.clone())
    }
}

/// The checkpoint and the skipped ones as JSON, and what the loading function returned.
type Outcome = (String, Py<PyAny>);

fn outcome(resumed: Resumed<Py<PyAny>>) -> tensorkeep::Result<Outcome> {
    Ok((serde_json::to_string(&(resumed.checkpoint, resumed.skipped)).map_err(Error::internal)?, resumed.loaded))
}

fn load_with(load: &Py<PyAny>) -> impl FnMut(tensorkeep::Reader) -> tensorkeep::Result<Py<PyAny>> {
    |reader| call_back(|py| load.call1(py, (Reader(reader),)))
}

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Attempt(tensorkeep::Attempt);

#[pymethods]
impl Attempt {
    #[new]
    #[pyo3(signature = (store, run, parts, rank = 0, leader = None))]
    fn new(
        py: Python,
        store: &Store,
        run: &str,
        parts: &Bound<PyAny>,
        rank: usize,
        leader: Option<&str>,
    ) -> PyResult<Self> {
        let (OptionParts { every, keep, keep_is_default, restart, read_only, mirror }, start) =
            (parts.extract()?, parts.extract::<StartParts>()?);
        let (config, labels) = (from_json("config", &start.config)?, from_json("labels", &start.labels)?);
        let keep = keep.map(|keep| keep.get().0.clone());
        call(py, || {
            let every = match every {
                Some(EveryArgument::Steps(steps)) => Some(Every::Steps(steps)),
                Some(EveryArgument::Period(period)) => Some(Every::Period(period.parse()?)),
                None => None,
            };
            let (environment, tags) = (start.environment(), start.tags);
            let mirror = mirror.map(Mirror::at).transpose()?;
            let options = Options { every, keep, restart, read_only, mirror, config, labels, tags, environment };
            match rank {
                0 if keep_is_default => tensorkeep::Attempt::start_with_default_keep(&store.0, run, options).map(Self),
                0 => tensorkeep::Attempt::start(&store.0, run, options).map(Self),
                _ => tensorkeep::Attempt::follow(&store.0, run, options, rank, leader.and_then(Id::parse)).map(Self),
            }
        })
    }

    fn step(&self) -> PyResult<u64> {
        self.0.step().map_err(exception)
    }

    /// `None` also for a step that is no plain number, which the full tick then explains.
    fn quick_tick(&self, step: &Bound<PyAny>) -> Option<bool> {
        self.0.quick_tick(step.extract().ok()?)
    }

    fn tick(&self, py: Python, step: u64, metrics: Metrics) -> PyResult<bool> {
        call(py, || self.0.tick(step, metrics))
    }

    fn has_unsaved(&self) -> bool {
        self.0.has_unsaved()
    }

    fn is_between_steps(&self) -> bool {
        self.0.is_between_steps()
    }

    fn ranked_by(&self) -> Option<String> {
        self.0.ranked_by()
    }

    fn reserve(&self, py: Python, bytes: usize) -> PyResult<()> {
        call(py, || self.0.reserve(bytes))
    }

    fn plan_save(&self, py: Python, details: DetailParts) -> PyResult<Option<DetailParts>> {
        call(py, || Ok(self.0.plan_save(details.into())?.map(Into::into)))
    }

    fn save(&self, py: Python, state: StateParts, lend: Py<PyAny>, details: DetailParts) -> PyResult<Pending> {
        let state = state.into_state()?;
        call(py, || self.0.save(&state, &mut Lender(lend), details.into()).map(Pending))
    }

    fn snapshot(&self, py: Python, state: StateParts) -> PyResult<Snapshot> {
        let state = state.into_state()?;
        call(py, || Ok(Snapshot(Some(self.0.snapshot(state)?))))
    }

    fn save_in_background(&self, py: Python, snapshot: &mut Snapshot, details: DetailParts) -> PyResult<Pending> {
        let snapshot = snapshot.0.take().ok_or_else(used_up)?;
        call(py, || self.0.save_in_background(snapshot, details.into()).map(Pending))
    }

    fn id(&self) -> Option<String> {
        self.0.id().map(|id| id.to_string())
    }

    fn position(&self) -> PyResult<Option<u64>> {
        self.0.position().map_err(exception)
    }

    fn follow_reader(&self, py: Python, source: SourceArgument) -> PyResult<Reader> {
        call(py, || self.0.follow_reader(source).map(Reader))
    }

    fn follow_restore(&self, position: Option<u64>) -> PyResult<()> {
        self.0.follow_restore(position).map_err(exception)
    }

    fn distributed_tick(&self, py: Python, step: u64, metrics: Metrics) -> PyResult<(bool, bool, bool)> {
        let Due { by_step, by_clock, by_metric } = call(py, || self.0.distributed_tick(step, metrics))?;
        Ok((by_step, by_clock, by_metric))
    }

    fn annotate_earlier(&self, py: Python, step: u64, metrics: Metrics) -> PyResult<bool> {
        call(py, || self.0.annotate_earlier(step, &metrics))
    }

    fn has_result(&self) -> bool {
        self.0.has_result()
    }

    fn begin_distributed_save(&self, py: Python, plan: &WritePlan, details: DetailParts) -> PyResult<DistributedSave> {
        call(py, || Ok(DistributedSave(Some(self.0.begin_distributed_save(plan.0.clone(), details.into())?))))
    }

    #[staticmethod]
    fn decline(py: Python, communicator: Communicator, cause: &str) {
        py.detach(|| tensorkeep::Attempt::decline(&communicator, cause));
    }

    fn resume(&self, py: Python, load: Py<PyAny>) -> PyResult<Option<Outcome>> {
        call(py, || self.0.resume(load_with(&load))?.map(outcome).transpose())
    }

    fn restore(&self, py: Python, source: SourceArgument, load: Py<PyAny>) -> PyResult<Outcome> {
        call(py, || outcome(self.0.restore(source, load_with(&load))?))
    }

    fn start_from(&self, py: Python, source: SourceArgument, load: Py<PyAny>) -> PyResult<Outcome> {
        call(py, || outcome(self.0.start_from(source, load_with(&load))?))
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        call(py, || self.0.wait())
    }

    fn wait_for_mirror(&self, py: Python) -> PyResult<()> {
        call(py, || self.0.wait_for_mirror())
    }

    fn close(&self, py: Python, status: &str) -> PyResult<()> {
        let status = from_json("status", &format!("{status:?}"))?;
        call(py, || self.0.close(status))
    }
}

fn used_up() -> PyErr {
    exception(Error::internal("a snapshot was used after its save began"))
}

#[pyclass(module = "tensorkeep._engine")]
pub struct Snapshot(pub Option<tensorkeep::Snapshot>);

#[pymethods]
impl Snapshot {
    fn fill(&mut self, py: Python, lend: Py<PyAny>, wanted: Vec<usize>) -> PyResult<()> {
        let snapshot = self.0.as_mut().ok_or_else(used_up)?;
        call(py, || snapshot.fill(&mut Lender(lend), &wanted, &Logger))
    }

    fn staging(&self) -> PyResult<Staging> {
        Ok(Staging(self.0.as_ref().ok_or_else(used_up)?.memory().clone()))
    }

    fn offsets(&self) -> PyResult<&[usize]> {
        Ok(self.0.as_ref().ok_or_else(used_up)?.offsets())
    }
}

/// Keeps the staging memory mapped while a device has it pinned.
#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Staging(Arc<StagingBuffer>);

#[pymethods]
impl Staging {
    fn address(&self) -> usize {
        self.0.address() as usize
    }
}

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Pending(pub tensorkeep::Pending);

#[pymethods]
impl Pending {
    fn done(&self) -> bool {
        self.0.done()
    }

    /// The checkpoint, or `null` once `timeout` has passed.
    fn result(&self, py: Python, timeout: Option<f64>) -> PyResult<String> {
        let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        call_for_json(py, || self.0.result(timeout, &Logger))
    }
}
