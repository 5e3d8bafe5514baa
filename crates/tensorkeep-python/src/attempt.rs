//! One start of a run, and what its saves are made of.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use tensorkeep::{
    Best, Contents, Environment, Error, Every, Metrics, Mirror, Options, Resumed, Retention, StagingBuffer,
    StartOptions, State,
};

use crate::call::{Logger, call, call_back_for_ranks, call_for_json, call_without_memory_check, exception, from_json};
use crate::group::Group;
use crate::memory::{Lender, Span};
use crate::ranks::WritePlan;
use crate::reader::Reader;
use crate::recorder::{Recorder, plain_step, with_plain};
use crate::source::SourceArgument;
use crate::store::Store;
use crate::tree::{DetailParts, StateParts};

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Keep(pub Retention);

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
        unscored: Option<u64>,
    ) -> PyResult<Self> {
        let make = || {
            let (every, best) = (every.map(str::parse).transpose()?, Best::from_parts(best, by, mode)?);
            let keep = Retention::new(tensorkeep::Keep { last, every, every_steps, best }, unscored);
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
    on_signal: bool,
    snapshot: String,
    restart: bool,
    read_only: bool,
    mirror: Option<PathBuf>,
    reported_config: String,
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

    pub fn git_dirty(&self, environment: &Environment) -> Option<bool> {
        environment.git_commit.as_ref().and_then(|_| Environment::is_git_dirty(&self.directory))
    }
}

/// The checkpoint and the skipped ones as JSON, and what the loading function returned.
type Outcome = (String, Py<PyAny>);

fn outcome(resumed: Resumed<Py<PyAny>>) -> tensorkeep::Result<Outcome> {
    Ok((serde_json::to_string(&(resumed.checkpoint, resumed.skipped)).map_err(Error::internal)?, resumed.loaded))
}

fn load_with(load: &Py<PyAny>) -> impl FnMut(tensorkeep::Reader) -> tensorkeep::Result<Py<PyAny>> {
    |reader| call_back_for_ranks(|py| load.call1(py, (Reader(reader),)))
}

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Attempt(tensorkeep::Attempt);

#[pymethods]
impl Attempt {
    #[new]
    #[pyo3(signature = (store, run, parts, group = None))]
    fn new(py: Python, store: &Store, run: &str, parts: &Bound<PyAny>, group: Option<Bound<PyAny>>) -> PyResult<Self> {
        let (
            OptionParts {
                every,
                keep,
                keep_is_default,
                on_signal,
                snapshot,
                restart,
                read_only,
                mirror,
                reported_config,
            },
            start,
        ) = (parts.extract()?, parts.extract::<StartParts>()?);
        let (config, labels) = (from_json("config", &start.config)?, from_json("labels", &start.labels)?);
        let mut more = StartOptions::default();
        more.snapshot = snapshot;
        more.unscored = keep.as_ref().and_then(|keep| keep.get().0.unscored);
        more.reported_config = from_json("config", &reported_config)?;
        let keep = keep.map(|keep| keep.get().0.keep.clone());
        (more.group, more.on_signal, more.keep_is_default) =
            (group.map(Group::wrap).transpose()?, on_signal, keep_is_default);
        call(py, || {
            let every = match every {
                Some(EveryArgument::Steps(steps)) => Some(Every::Steps(steps)),
                Some(EveryArgument::Period(period)) => Some(Every::Period(period.parse()?)),
                None => None,
            };
            let environment = start.environment();
            let is_recorded = !read_only && more.group.as_ref().is_none_or(|group| group.saves().rank() == 0);
            more.git_dirty = is_recorded.then(|| start.git_dirty(&environment)).flatten();
            let tags = start.tags;
            let mirror = mirror.map(Mirror::at).transpose()?;
            let options = Options { every, keep, restart, read_only, mirror, config, labels, tags, environment };
            tensorkeep::Attempt::start_with(&store.0, run, options, more).map(Self)
        })
    }

    fn step(&self) -> PyResult<u64> {
        self.0.step().map_err(exception)
    }

    /// Most ticks keep the GIL, since getting it back can take milliseconds. `None` calls for a full [`tick`](Self::tick).
    fn quick_tick(&self, step: &Bound<PyAny>, metrics: &Bound<PyAny>) -> Option<bool> {
        if self.0.stop_signal().is_some() {
            return None;
        }
        if metrics.is_none() {
            return self.0.quick_tick(step.extract().ok()?);
        }
        with_plain(metrics, |metrics| self.0.quick_tick_with(plain_step(step)?, metrics))
    }

    fn recorder(&self) -> Recorder {
        Recorder(self.0.recorder().clone())
    }

    fn ranking_metric(&self) -> Option<String> {
        self.0.ranking_metric()
    }

    fn has_unsaved(&self) -> bool {
        self.0.has_unsaved()
    }

    /// Whether to save, and whether to stop.
    fn tick(&self, py: Python, step: u64, metrics: Metrics) -> PyResult<(bool, bool)> {
        call(py, || {
            let is_due = self.0.tick(step, metrics)?;
            Ok((is_due, self.0.must_stop(is_due)?))
        })
    }

    fn needs_last_save(&self, py: Python) -> PyResult<bool> {
        call(py, || self.0.needs_last_save())
    }

    fn request_stop(&self, signal: i32) {
        self.0.request_stop(signal);
    }

    fn take_stop_signal(&self) -> Option<i32> {
        self.0.take_stop_signal()
    }

    fn was_asked_to_stop(&self) -> bool {
        self.0.was_asked_to_stop()
    }

    fn reserve(&self, py: Python, bytes: usize) -> PyResult<()> {
        call(py, || self.0.reserve(bytes))
    }

    fn reserved(&self) -> PyResult<Option<Staging>> {
        Ok(self.0.reserved().map_err(exception)?.map(Staging))
    }

    fn torn_saves(&self) -> PyResult<u64> {
        self.0.torn_saves().map_err(exception)
    }

    fn first_step(&self) -> PyResult<u64> {
        self.0.first_step().map_err(exception)
    }

    fn plan_save(&self, py: Python, details: DetailParts) -> PyResult<Option<DetailParts>> {
        call(py, || Ok(self.0.plan_save(details.into())?.map(Into::into)))
    }

    fn save_on_all_ranks(&self, py: Python, save: Py<PyAny>) -> PyResult<Py<PyAny>> {
        call_without_memory_check(py, || self.0.save_on_all_ranks(|| call_back_for_ranks(|py| save.call0(py))))
    }

    /// With a `plan`, `state` holds the plan's blocks.
    fn save(
        &self,
        py: Python,
        state: StateParts,
        lend: Py<PyAny>,
        details: DetailParts,
        plan: Option<&WritePlan>,
    ) -> PyResult<Pending> {
        let contents = contents(state.into_state()?, plan);
        call(py, || self.0.save_from(contents, &mut Lender(lend), details.into()).map(Pending))
    }

    fn snapshot(&self, py: Python, state: StateParts) -> PyResult<Snapshot> {
        let state = state.into_state()?;
        call(py, || Ok(Snapshot(Some(self.0.snapshot(state)?))))
    }

    fn save_in_background(
        &self,
        py: Python,
        snapshot: &mut Snapshot,
        details: DetailParts,
        plan: Option<&WritePlan>,
    ) -> PyResult<Pending> {
        let snapshot = snapshot.0.take().ok_or_else(used_up)?;
        call(py, || {
            let (state, source) = snapshot.into_source()?;
            self.0.save_in_background_from(contents(state, plan), source, details.into()).map(Pending)
        })
    }

    fn check_other_ranks(&self, py: Python) -> PyResult<()> {
        call(py, || self.0.check_other_ranks())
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

fn contents(state: State, plan: Option<&WritePlan>) -> Contents {
    plan.map_or(Contents::Whole(state), |plan| Contents::Share(plan.0.clone()))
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

    fn expect(&mut self, tensors: Vec<usize>, hashes: Span) -> PyResult<(Vec<Changed>, Transfer)> {
        let snapshot = self.0.as_mut().ok_or_else(used_up)?;
        let (changed, transfer) = snapshot.expect(&tensors, hashes.bytes()).map_err(exception)?;
        let changed = changed.into_iter().map(|(tensor, range)| (tensor, range.start, range.len()));
        Ok((changed.collect(), Transfer(Some(transfer))))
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

    fn size(&self) -> usize {
        self.0.size()
    }
}

/// A tensor, and the start and length of a range of its bytes.
type Changed = (usize, usize, usize);

#[pyclass(module = "tensorkeep._engine")]
pub struct Transfer(Option<tensorkeep::Transfer>);

#[pymethods]
impl Transfer {
    fn arrived(&self, tensors: Vec<usize>) {
        if let Some(transfer) = &self.0 {
            transfer.arrived(tensors);
        }
    }

    #[pyo3(signature = (failure = None))]
    fn close(&mut self, failure: Option<&str>) {
        if let (Some(transfer), Some(cause)) = (self.0.take(), failure) {
            transfer.fail(cause);
        }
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
