//! Parts of a tensor: an n-dimensional box, or a range of its bytes.

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Tensor;
use crate::util::error::{Error, Result};

/// A box within a tensor. Its bytes are its own elements, in row-major order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Region {
    /// Its first index along each dimension.
    pub start: Vec<u64>,
    /// Its length along each dimension.
    pub shape: Vec<u64>,
}

/// Which of a tensor's bytes are meant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extent {
    /// A range of its row-major bytes.
    Bytes(Range<u64>),
    /// A box.
    Region(Region),
}

/// A part of one tensor.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Portion {
    /// The tensor's index in [`State::tensors`](super::State::tensors).
    pub tensor: usize,
    /// Which of its bytes.
    pub extent: Extent,
}

/// Bytes that are contiguous in both a source and a target, with their offset in each.
pub(crate) struct ByteRun {
    pub source: u64,
    pub target: u64,
    pub length: u64,
}

impl Portion {
    /// How many bytes it has. Fails unless it lies within one of `tensors`.
    pub fn size(&self, tensors: &[Tensor]) -> Result<u64> {
        let index = self.tensor;
        let tensor = tensors.get(index).ok_or_else(|| Error::invalid(format!("there is no tensor {index}")))?;
        match &self.extent {
            Extent::Bytes(Range { start, end }) if start <= end && *end <= tensor.size() => Ok(end - start),
            Extent::Bytes(range) => {
                Err(Error::invalid(format!("tensor {index} has {} bytes, and so not {range:?}", tensor.size())))
            }
            Extent::Region(region) if region.lies_in(tensor.shape()) => Ok(region.size_in(tensor)),
            Extent::Region(Region { start, shape }) => Err(Error::invalid(format!(
                "a box of {shape:?} at {start:?} does not lie in tensor {index}, of {:?}",
                tensor.shape()
            ))),
        }
    }

    /// Fails unless it lies within one of `tensors`, and fills `memory` exactly if there is any.
    pub(crate) fn check(&self, tensors: &[Tensor], memory: Option<&[u8]>) -> Result<()> {
        match (self.size(tensors)?, memory.map(|memory| memory.len() as u64)) {
            (size, Some(room)) if room != size => {
                Err(Error::invalid(format!("{size} bytes of tensor {} do not fit into {room}", self.tensor)))
            }
            _ => Ok(()),
        }
    }
}

impl Extent {
    /// Splits this into consecutive boxes of bytes. See [`Region::in_bytes`].
    pub(crate) fn boxes(&self, tensor: &Tensor) -> Vec<Region> {
        match self {
            Self::Region(region) => vec![region.in_bytes(tensor)],
            Self::Bytes(range) => {
                let mut boxes = Vec::new();
                cover(&Region::whole(tensor).in_bytes(tensor).shape, range.clone(), &[], &mut boxes);
                boxes
            }
        }
    }
}

/// Adds boxes that cover `range` of the slice at `index`: the end of one row, whole rows, and the start of another.
fn cover(shape: &[u64], Range { start, end }: Range<u64>, index: &[u64], boxes: &mut Vec<Region>) {
    if start >= end {
        return;
    }
    let inner = &shape[index.len() + 1..];
    let row: u64 = inner.iter().product();
    let (first, last) = (start.div_ceil(row), end / row);
    let within = |number: u64, range, boxes: &mut _| cover(shape, range, &[index, &[number]].concat(), boxes);
    if start % row != 0 {
        within(start / row, start % row..row.min(end - start / row * row), boxes);
    }
    if first < last {
        let start = [index, &[first], &vec![0; inner.len()]].concat();
        boxes.push(Region { start, shape: [&vec![1; index.len()][..], &[last - first], inner].concat() });
    }
    if first <= last {
        within(last, 0..end % row, boxes);
    }
}

impl Region {
    /// All of `tensor`.
    pub fn whole(tensor: &Tensor) -> Self {
        Self { start: vec![0; tensor.shape().len()], shape: tensor.shape().to_vec() }
    }

    fn lies_in(&self, shape: &[u64]) -> bool {
        let fits = |axis: usize| self.start[axis].checked_add(self.shape[axis]).is_some_and(|end| end <= shape[axis]);
        self.start.len() == shape.len() && self.shape.len() == shape.len() && (0..shape.len()).all(fits)
    }

    pub(crate) fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |count, &length| count.saturating_mul(length))
    }

    /// Its size in bytes, given that it is a box in `tensor`.
    pub(crate) fn size_in(&self, tensor: &Tensor) -> u64 {
        self.elements().saturating_mul(tensor.dtype().size() as u64)
    }

    /// The same box with one more dimension, along the bytes of an element.
    pub(crate) fn in_bytes(&self, tensor: &Tensor) -> Self {
        let width = tensor.dtype().size() as u64;
        Self { start: [&self.start[..], &[0]].concat(), shape: [&self.shape[..], &[width]].concat() }
    }

    fn common(&self, other: &Self, axis: usize) -> Range<u64> {
        let end = |region: &Self| region.start[axis] + region.shape[axis];
        self.start[axis].max(other.start[axis])..end(self).min(end(other))
    }

    /// Dimensions that only `other` has are ignored.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        (0..self.shape.len()).all(|axis| !self.common(other, axis).is_empty())
    }

    /// Calls `visit` with each longest contiguous run of the elements that this shares with `source`, in order.
    pub(crate) fn runs_from(&self, source: &Self, mut visit: impl FnMut(ByteRun)) {
        if !self.overlaps(source) {
            return;
        }
        let common: Vec<_> = (0..self.shape.len()).map(|axis| self.common(source, axis)).collect();
        let count = |axis: usize| common[axis].end - common[axis].start;
        let is_cut = |&axis: &usize| count(axis) != self.shape[axis] || count(axis) != source.shape[axis];
        let outer = (0..common.len()).rfind(is_cut).unwrap_or(0);
        let length = (outer..common.len()).map(count).product();
        let mut index: Vec<u64> = common.iter().map(|range| range.start).collect();
        loop {
            visit(ByteRun { source: source.offset_of(&index), target: self.offset_of(&index), length });
            let Some(axis) = (0..outer).rfind(|&axis| index[axis] + 1 < common[axis].end) else { return };
            index[axis] += 1;
            (axis + 1..outer).for_each(|inner| index[inner] = common[inner].start);
        }
    }

    fn offset_of(&self, index: &[u64]) -> u64 {
        (0..index.len()).fold(0, |offset, axis| offset * self.shape[axis] + index[axis] - self.start[axis])
    }
}

/// Fails with a description of the fault unless each element of `tensor` is in exactly one of the `regions`.
pub(crate) fn check_tiling(tensor: &Tensor, regions: &[Region]) -> Result<(), String> {
    if let Some(Region { start, shape }) = regions.iter().find(|region| !region.lies_in(tensor.shape())) {
        return Err(format!("the shard of {shape:?} at {start:?} lies outside it"));
    }
    // Sorted along the dimension that is cut most often, a region need only be compared with its neighbours.
    let cuts = |&axis: &usize| regions.iter().map(|region| region.start[axis]).collect::<HashSet<_>>().len();
    if let Some(axis) = (0..tensor.shape().len()).max_by_key(cuts) {
        let mut sorted: Vec<_> = regions.iter().collect();
        sorted.sort_by_key(|region| region.start[axis]);
        for (position, one) in sorted.iter().enumerate() {
            let mut near =
                sorted[position + 1..].iter().take_while(|other| other.start[axis] < one.start[axis] + one.shape[axis]);
            if let Some(other) = near.find(|other| one.overlaps(other)) {
                return Err(format!("its shards at {:?} and {:?} overlap", one.start, other.start));
            }
        }
    }
    let covered = regions.iter().fold(0u64, |sum, region| sum.saturating_add(region.elements()));
    match Region::whole(tensor).elements() {
        all if all == covered => Ok(()),
        all => Err(format!("its shards hold {covered} of its {all} elements")),
    }
}
