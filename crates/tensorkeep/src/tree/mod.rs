//! What a checkpoint holds: a tree of plain values whose leaves may be tensors.

mod dtype;
mod footprint;
mod region;
mod select;
mod value;

pub use dtype::Dtype;
pub(crate) use dtype::{Element, Nan};
pub(crate) use region::{ByteRun, check_tiling};
pub use region::{Extent, Portion, Region};
pub use value::{MAX_DEPTH, Tagged, Value};

use crate::util::error::{Error, Result};

/// The dtype and shape of a tensor. Its bytes are little-endian, in row-major order.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Tensor {
    dtype: Dtype,
    shape: Vec<u64>,
    size: u64,
}

impl Tensor {
    /// Fails if the size in bytes does not fit 63 bits.
    pub fn new(dtype: Dtype, shape: Vec<u64>) -> Result<Self> {
        let size = match shape.contains(&0) {
            true => Some(0),
            false => shape.iter().try_fold(dtype.size() as u64, |size, &length| size.checked_mul(length)),
        };
        match size.filter(|&size| i64::try_from(size).is_ok()) {
            Some(size) => Ok(Self { dtype, shape, size }),
            None => Err(Error::invalid(format!("a tensor of shape {shape:?} is too large"))),
        }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its length along each dimension; empty for a scalar.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }
}

/// Memory to fill with some of a tensor's bytes.
#[derive(Debug)]
pub struct Target<'a> {
    /// The tensor's index in [`State::tensors`].
    pub tensor: usize,
    /// The first byte wanted.
    pub offset: u64,
    /// The memory to fill.
    pub bytes: &'a mut [u8],
}

/// A state checkpoint without its tensors' bytes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    /// What the user saved.
    pub tree: Value,
    /// The rest of a training loop's state, such as random generators. It is not part of `tree`, and has no paths.
    pub resume: Value,
    /// The tensors that [`Value::Tensor`] indexes.
    pub tensors: Vec<Tensor>,
}

impl State {
    /// Adds a tensor, and returns the value that stands for it. Putting that value in two places ties them.
    pub fn add_tensor(&mut self, dtype: Dtype, shape: &[u64]) -> Result<Value> {
        self.tensors.push(Tensor::new(dtype, shape.to_vec())?);
        Ok(Value::Tensor(self.tensors.len() - 1))
    }

    /// The bytes of all tensors, a tied one counted once.
    pub fn size(&self) -> u64 {
        self.tensors.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.size()))
    }

    /// The first path that leads to each tensor, for messages.
    pub fn tensor_paths(&self) -> Vec<String> {
        let mut paths = vec![None; self.tensors.len()];
        self.tree.for_each_tensor(None, &mut |path, index| {
            if let Some(slot @ None) = paths.get_mut(index) {
                *slot = Some(path.to_owned());
            }
        });
        let name = |(index, path): (usize, Option<String>)| {
            path.filter(|path| !path.is_empty()).unwrap_or_else(|| format!("tensor {index}"))
        };
        paths.into_iter().enumerate().map(name).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.tree.check(self.tensors.len(), 0)?;
        self.resume.check(self.tensors.len(), 0)
    }
}
