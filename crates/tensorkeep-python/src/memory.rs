//! Tensors' memory, lent by Python for the length of a call.

use pyo3::prelude::*;
use pyo3::types::PyIterator;
use tensorkeep::{Piece, TensorSource};

use crate::call::call_back;

/// The address and size of some host memory, and the object that keeps it alive.
///
/// The buffer protocol would not do: torch has none, and NumPy has none for `bfloat16` or dates. Only the array
/// modules of the Python package make these, from contiguous arrays that they have checked.
#[derive(FromPyObject)]
pub struct Span(usize, usize, #[allow(dead_code, reason = "held to keep the memory alive")] Py<PyAny>);

impl Span {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps this many bytes alive at this address for as long as `self` holds it.
        if self.1 == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0 as *const u8, self.1) } }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and spans that are given to be filled are of writable arrays.
        if self.1 == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.0 as *mut u8, self.1) } }
    }
}

/// A Python function from tensors' indexes to an iterator over lists of (index, span).
pub struct Lender(pub Py<PyAny>);

impl TensorSource for Lender {
    fn lend(
        &mut self,
        wanted: &[usize],
        take: &mut dyn FnMut(&[Piece]) -> tensorkeep::Result<()>,
    ) -> tensorkeep::Result<()> {
        let batches: Py<PyIterator> = call_back(|py| Ok(self.0.bind(py).call1((wanted,))?.try_iter()?.unbind()))?;
        let next = |py: Python| {
            batches.bind(py).clone().next().map(|batch| batch?.extract::<Vec<(usize, Span)>>()).transpose()
        };
        while let Some(batch) = call_back(next)? {
            take(
                &batch.iter().map(|(tensor, span)| Piece { tensor: *tensor, bytes: span.bytes() }).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }
}
