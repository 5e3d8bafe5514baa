//! One rank's side of a checkpoint that many save.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep::{Error, ErrorKind, Extent, Portion, Region, Sharding, WriteResult};

use crate::attempt::{Pending, Snapshot};
use crate::call::{Logger, call, call_for_json, exception};
use crate::memory::Lender;
use crate::store::Store;
use crate::tree::{DetailParts, StateParts};

/// A start and a shape.
#[derive(FromPyObject)]
pub struct RegionParts(Vec<u64>, Vec<u64>);

impl From<RegionParts> for Region {
    fn from(RegionParts(start, shape): RegionParts) -> Self {
        Self { start, shape }
    }
}

#[derive(FromPyObject)]
enum ShardingArgument {
    Named(String),
    Shards(Vec<RegionParts>),
}

impl From<ShardingArgument> for Sharding {
    fn from(sharding: ShardingArgument) -> Self {
        match sharding {
            ShardingArgument::Named(name) if name == "divisible" => Self::Divisible,
            ShardingArgument::Named(name) if name == "first" => Self::FirstRanks,
            ShardingArgument::Named(_) => Self::Indivisible,
            ShardingArgument::Shards(regions) => Self::Shards(regions.into_iter().map(Into::into).collect()),
        }
    }
}

#[derive(FromPyObject)]
enum CopyArgument {
    Whole(u64),
    Shard(RegionParts),
}

impl From<CopyArgument> for Extent {
    fn from(copy: CopyArgument) -> Self {
        match copy {
            CopyArgument::Whole(size) => Self::Bytes(0..size),
            CopyArgument::Shard(region) => Self::Region(region.into()),
        }
    }
}

#[pyclass(module = "tensorkeep._engine")]
pub struct WritePlan(pub tensorkeep::WritePlan);

#[pymethods]
impl WritePlan {
    /// Without a rank and a count, it is partial.
    #[new]
    fn new(state: StateParts, shardings: Vec<ShardingArgument>, among: Option<(usize, usize)>) -> PyResult<Self> {
        let (state, shardings) = (state.into_state()?, shardings.into_iter().map(Into::into).collect::<Vec<_>>());
        let plan = match among {
            Some((rank, count)) => tensorkeep::WritePlan::split(state, &shardings, rank, count),
            None => tensorkeep::WritePlan::partial(state, &shardings),
        };
        plan.map(Self).map_err(exception)
    }

    /// Each tensor with a range of bytes, or with `None` for its next shard.
    fn portions(&self) -> Vec<(usize, Option<(u64, u64)>)> {
        let range =
            |extent: &Extent| if let Extent::Bytes(range) = extent { Some((range.start, range.end)) } else { None };
        self.0.portions().iter().map(|portion| (portion.tensor, range(&portion.extent))).collect()
    }

    fn replicated(&self) -> Vec<usize> {
        self.0.replicated().to_vec()
    }

    /// Each tensor comes with its size if it is held whole, and else with a shard.
    fn checksum(&mut self, py: Python, copies: Vec<(usize, CopyArgument)>, lend: Py<PyAny>) -> PyResult<()> {
        let portions = copies.into_iter().map(|(tensor, copy)| Portion { tensor, extent: copy.into() }).collect();
        call(py, || self.0.checksum(portions, &mut Lender(lend), &Logger))
    }
}

/// A Python object with `rank`, `gather` and `broadcast`.
#[derive(FromPyObject)]
pub struct Communicator {
    rank: usize,
    gather: Py<PyAny>,
    broadcast: Py<PyAny>,
}

fn failed(py: Python, raised: &PyErr) -> Error {
    if !raised.is_instance_of::<pyo3::exceptions::PyException>(py) {
        // Such as Ctrl-C, which the caller must get as it is.
        let _ = crate::call::call_back::<()>(|py| Err(raised.clone_ref(py)));
    }
    Error::new(ErrorKind::RankFailed, raised.value(py).to_string())
}

impl tensorkeep::Communicator for Communicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn gather(&self, message: Vec<u8>) -> tensorkeep::Result<Vec<Vec<u8>>> {
        Python::attach(|py| {
            self.gather.call1(py, (message,)).and_then(|all| all.extract(py)).map_err(|e| failed(py, &e))
        })
    }

    fn broadcast(&self, message: Vec<u8>) -> tensorkeep::Result<Vec<u8>> {
        Python::attach(|py| {
            self.broadcast.call1(py, (message,)).and_then(|one| one.extract(py)).map_err(|e| failed(py, &e))
        })
    }
}

#[pyclass(module = "tensorkeep._engine")]
pub struct DistributedSave(pub Option<tensorkeep::DistributedSave>);

fn over() -> PyErr {
    exception(Error::internal("a save was used after it ran"))
}

#[pymethods]
impl DistributedSave {
    fn pending(&self) -> PyResult<Pending> {
        Ok(Pending(self.0.as_ref().ok_or_else(over)?.pending().clone()))
    }

    fn run(&mut self, py: Python, communicator: Communicator, lend: Py<PyAny>) -> PyResult<()> {
        let save = self.0.take().ok_or_else(over)?;
        call(py, || {
            save.run(&communicator, &mut Lender(lend));
            Ok(())
        })
    }

    fn run_from(&mut self, py: Python, communicator: Communicator, snapshot: &mut Snapshot) -> PyResult<()> {
        let (save, snapshot) = self.0.take().zip(snapshot.0.take()).ok_or_else(over)?;
        py.detach(|| save.run_from(&communicator, snapshot));
        Ok(())
    }
}

#[pyclass(module = "tensorkeep._engine")]
pub struct RankWriter(tensorkeep::RankWriter);

#[pymethods]
impl RankWriter {
    #[new]
    fn new(store: &Store, plan: &WritePlan) -> PyResult<Self> {
        tensorkeep::RankWriter::new(&store.0, plan.0.clone()).map(Self).map_err(exception)
    }

    fn write(&mut self, py: Python, lend: Py<PyAny>) -> PyResult<Vec<u8>> {
        call(py, || self.0.write(&mut Lender(lend))?.to_bytes())
    }
}

/// The checkpoint, or `null` if the ranks must write again.
#[pyfunction]
pub fn commit_parts(
    py: Python,
    store: &Store,
    run: &str,
    parts: Vec<Bound<PyBytes>>,
    details: DetailParts,
) -> PyResult<String> {
    let parts: Vec<&[u8]> = parts.iter().map(PyBytesMethods::as_bytes).collect();
    call_for_json(py, || {
        let parts = parts.into_iter().map(WriteResult::from_bytes).collect::<Result<Vec<_>, _>>()?;
        store.0.commit_parts(run, &parts, details.into())
    })
}
