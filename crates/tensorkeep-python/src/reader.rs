//! An opened checkpoint.

use pyo3::prelude::*;
use tensorkeep::formats::{Format, with_state_dicts};
use tensorkeep::{Decoded, Extent, Portion, Target};

use crate::call::{call, call_back};
use crate::memory::Span;
use crate::ranks::{ExtentArgument, RegionParts};
use crate::tree::{PER_TENSOR, count, to_python};

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Reader(pub tensorkeep::Reader);

#[pymethods]
impl Reader {
    fn label(&self) -> &str {
        self.0.label()
    }

    fn checkpoint_id(&self) -> Option<String> {
        self.0.checkpoint().map(|checkpoint| checkpoint.id.to_string())
    }

    /// The library whose file format it is read from.
    fn library(&self) -> Option<&'static str> {
        self.0.format().map(|format| match format {
            Format::Torch | Format::TorchLegacy => "torch",
            Format::Safetensors => "safetensors",
            Format::Npy | Format::Npz => "numpy",
        })
    }

    #[pyo3(signature = (keys = None))]
    fn tree<'py>(&self, py: Python<'py>, keys: Option<Vec<String>>) -> PyResult<Bound<'py, PyAny>> {
        let tree = &self.0.state().tree;
        let pruned = keys.map(|keys| call(py, || tree.select(&keys))).transpose()?;
        to_python(py, pruned.as_ref().unwrap_or(tree), None)
    }

    fn resume<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.state().resume, None)
    }

    /// The tree and the tree for resuming, as one of the ranks that saved them had them. Pickled modules are state dicts.
    fn of_rank<'py>(&self, py: Python<'py>, rank: usize) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let state = self.0.state();
        let converted = self.0.format().and_then(|_| with_state_dicts(&state.tree));
        Ok((
            to_python(py, converted.as_ref().unwrap_or(&state.tree), Some(rank))?,
            to_python(py, &state.resume, Some(rank))?,
        ))
    }

    /// How many ranks saved it.
    fn ranks(&self) -> usize {
        self.0.state().ranks()
    }

    fn tensors(&self) -> PyResult<Vec<(&'static str, &[u64])>> {
        let tensors = &self.0.state().tensors;
        count(tensors.len() * PER_TENSOR)?;
        Ok(tensors.iter().map(|tensor| (tensor.dtype().name(), tensor.shape())).collect())
    }

    fn read(&self, py: Python, mut targets: Vec<(usize, u64, Span)>) -> PyResult<()> {
        let targets = targets.iter_mut().map(|(tensor, offset, span)| Target {
            tensor: *tensor,
            offset: *offset,
            bytes: span.bytes_mut(),
        });
        call(py, || self.0.read(targets.collect()))
    }

    /// A region without a span is only checked.
    fn read_regions(&self, py: Python, targets: Vec<(usize, RegionParts, Option<Span>)>) -> PyResult<()> {
        let split = |(tensor, region, span): (_, RegionParts, _)| {
            (Portion { tensor, extent: Extent::Region(region.into()) }, span)
        };
        let (portions, mut spans): (Vec<_>, Vec<Option<Span>>) = targets.into_iter().map(split).unzip();
        let memory = spans.iter_mut().map(|span| span.as_mut().map(Span::bytes_mut));
        call(py, || self.0.read_portions(portions.into_iter().zip(memory).collect()))
    }

    /// `upload` gets lists of (position among the targets, offset in that target, offset in `memory`, length).
    fn read_through(
        &self,
        py: Python,
        targets: Vec<(usize, ExtentArgument)>,
        mut memory: Span,
        upload: Py<PyAny>,
    ) -> PyResult<Vec<usize>> {
        let portions = targets.into_iter().map(|(tensor, extent)| Portion { tensor, extent: extent.into() }).collect();
        let mut upload = |pieces: &[Decoded]| {
            let pieces = Vec::from_iter(pieces.iter().map(|one| (one.portion, one.target, one.source, one.length)));
            call_back(|py| upload.call1(py, (pieces,)).map(drop))
        };
        call(py, || self.0.read_through(portions, memory.bytes_mut(), &mut upload))
    }

    fn check(&self, py: Python, tensors: Vec<usize>) -> PyResult<()> {
        call(py, || self.0.check(&tensors))
    }
}
