//! One rank's side of a checkpoint that many save.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep::{Extent, Portion, Region, Sharding, WriteResult};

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
pub enum ExtentArgument {
    Whole(u64),
    Shard(RegionParts),
}

impl From<ExtentArgument> for Extent {
    fn from(extent: ExtentArgument) -> Self {
        match extent {
            ExtentArgument::Whole(size) => Self::Bytes(0..size),
            ExtentArgument::Shard(region) => Self::Region(region.into()),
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
    fn checksum(&mut self, py: Python, copies: Vec<(usize, ExtentArgument)>, lend: Py<PyAny>) -> PyResult<()> {
        let portions = copies.into_iter().map(|(tensor, copy)| Portion { tensor, extent: copy.into() }).collect();
        call(py, || self.0.checksum(portions, &mut Lender(lend), &Logger))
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
