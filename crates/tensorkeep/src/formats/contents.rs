//! What a parser finds in a file: its tree, and where each tensor's elements lie.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::limits;
use crate::tree::{Dtype, State, Tensor, Value};
use crate::util::error::{Error, Result};

/// A range of a file that holds raw elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    /// Its first byte.
    pub offset: u64,
    /// Its size in bytes.
    pub length: u64,
    /// The type of its elements.
    pub dtype: Dtype,
}

/// Bytes that tensors are views of: a torch storage, a zip entry, an array.
#[derive(Debug, Clone)]
pub(super) struct Blob {
    pub name: String,
    pub location: Location,
    /// Once inflated.
    pub size: u64,
    /// How many of its first bytes are not elements.
    pub header: u64,
    pub crc: Option<u32>,
}

#[derive(Debug, Clone)]
pub(super) enum Location {
    Stored {
        offset: u64,
    },
    Deflated {
        offset: u64,
        length: u64,
    },
    /// Decoded from a pickle.
    Memory(Vec<u8>),
}

impl Blob {
    pub fn stored(name: &str, offset: u64, size: u64) -> Self {
        Self { name: name.to_owned(), location: Location::Stored { offset }, size, header: 0, crc: None }
    }
}

/// How a tensor lies in a blob.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct View {
    pub blob: usize,
    /// In bytes.
    pub offset: u64,
    /// In elements. `None` is row-major order without gaps.
    pub strides: Option<Vec<u64>>,
    pub encoding: Encoding,
}

/// How stored elements differ from their values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Encoding {
    pub big_endian: bool,
    pub negated: bool,
    pub conjugated: bool,
}

impl View {
    pub fn of(blob: usize) -> Self {
        Self { blob, ..Self::default() }
    }

    /// Whether the blob holds the tensor's bytes just as they are wanted.
    pub fn is_verbatim(&self) -> bool {
        self.strides.is_none() && self.encoding == Encoding::default()
    }
}

#[derive(Default)]
pub(super) struct Contents {
    pub state: State,
    /// One for each tensor of `state`.
    pub views: Vec<View>,
    pub blobs: Vec<Blob>,
    /// What the file holds and the tree does not, in words.
    pub unread: BTreeSet<&'static str>,
    known: HashMap<(&'static str, Vec<u64>, View), usize>,
}

impl Contents {
    pub fn add_blob(&mut self, blob: Blob) -> usize {
        self.blobs.push(blob);
        self.blobs.len() - 1
    }

    /// Checks that the view stays inside its blob. Identical views become one tensor.
    pub fn add_tensor(&mut self, dtype: Dtype, shape: &[u64], mut view: View) -> Result<Value> {
        limits::DIMENSIONS.check(shape.len() as u64)?;
        limits::TENSORS.check(self.views.len() as u64 + 1)?;
        let Blob { name, size, .. } = &self.blobs[view.blob];
        let tensor = tensor_of(dtype, shape).map_err(|error| error.context(format!("{name:?}")))?;
        if view.strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
            return Err(Error::damaged(format!("a tensor in {name:?} does not have one stride for each dimension")));
        }
        if tensor.size() == 0 {
            view = View::of(view.blob);
        }
        view.strides.take_if(|strides| is_row_major(shape, strides));
        let extent = view.strides.as_ref().map_or(tensor.size(), |strides| extent(shape, strides, dtype.size()));
        let end = view.offset.saturating_add(extent);
        if end > *size {
            return Err(Error::damaged(format!(
                "a {} tensor of shape {shape:?} reaches byte {end} of {name:?}, which has {size} bytes",
                dtype.name()
            )));
        }
        let index = *self.known.entry((dtype.name(), shape.to_vec(), view.clone())).or_insert(self.views.len());
        if index == self.views.len() {
            self.state.tensors.push(tensor);
            self.views.push(view);
        }
        Ok(Value::Tensor(index))
    }

    pub fn check_limits(&self, file_size: u64) -> Result<()> {
        let data_size = self.blobs.iter().fold(0, |sum: u64, blob| sum.saturating_add(blob.size));
        limits::expansion(file_size, data_size).check(self.state.size())?;
        self.state.check()
    }

    pub fn segments(&self) -> Vec<Segment> {
        let mut tensors: Vec<_> = self.views.iter().zip(&self.state.tensors).collect();
        tensors.sort_by_key(|(view, tensor)| (view.blob, view.offset, Reverse(tensor.size())));
        let mut segments = Vec::new();
        for views in tensors.chunk_by(|(a, _), (b, _)| a.blob == b.blob) {
            let (blob, usual) = (&self.blobs[views[0].0.blob], views[0].1.dtype());
            let Location::Stored { offset: base } = blob.location else { continue };
            let mut cut = |from: u64, to: u64, dtype| {
                segments.extend((from < to).then(|| Segment { offset: base + from, length: to - from, dtype }));
            };
            let mut done = blob.header;
            for (view, tensor) in views {
                if view.strides.is_none() && view.offset >= done {
                    cut(done, view.offset, usual);
                    done = view.offset + tensor.size();
                    cut(view.offset, done, tensor.dtype());
                }
            }
            cut(done, blob.size, usual);
        }
        segments.sort_by_key(|segment| segment.offset);
        segments
    }
}

pub(super) fn tensor_of(dtype: Dtype, shape: &[u64]) -> Result<Tensor> {
    let tensor = Tensor::new(dtype, shape.to_vec()).ok().filter(|_| shape.iter().all(|&n| i64::try_from(n).is_ok()));
    tensor.ok_or_else(|| Error::damaged(format!("the shape {shape:?} has more elements than any file can hold")))
}

/// The bytes from the start of a view's first element to the end of its last. No length may be zero.
pub(super) fn extent(shape: &[u64], strides: &[u64], element_size: usize) -> u64 {
    let reaches = shape.iter().zip(strides).map(|(length, &stride)| (length - 1).saturating_mul(stride));
    reaches.fold(1, u64::saturating_add).saturating_mul(element_size as u64)
}

pub(super) fn row_major_strides(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1u64; shape.len()];
    for dimension in (1..shape.len()).rev() {
        strides[dimension - 1] = strides[dimension].saturating_mul(shape[dimension].max(1));
    }
    strides
}

/// The stride of a dimension of length one makes no difference.
pub(super) fn is_row_major(shape: &[u64], strides: &[u64]) -> bool {
    row_major_strides(shape)
        .iter()
        .zip(strides)
        .zip(shape)
        .all(|((wanted, found), &length)| length == 1 || wanted == found)
}
