//! Reads a tensor whose elements are not stored as they are wanted: strided, big-endian, negated or conjugated.

use super::blobs::BlobReader;
use super::bytes::zeroed;
use super::contents::{Blob, Contents, View, extent, row_major_strides};
use crate::tree::{Element, Target, Tensor};
use crate::util::error::Result;
use crate::util::parallel::Task;

/// The most of a blob that is held at a time.
const WINDOW: u64 = 16 << 20;

pub(super) struct Gather<'a> {
    blobs: &'a BlobReader,
    task: &'a Task<'a>,
    blob: &'a Blob,
    view: &'a View,
    tensor: &'a Tensor,
    element_size: usize,
    /// Strides in the blob and in the target, in elements.
    from_strides: Vec<u64>,
    to_strides: Vec<u64>,
}

/// A box of elements, and the positions of its first one in the view and in the target.
#[derive(Clone)]
struct Block {
    shape: Vec<u64>,
    from: u64,
    to: u64,
}

impl<'a> Gather<'a> {
    pub fn new(contents: &'a Contents, blobs: &'a BlobReader, task: &'a Task<'a>, tensor: usize) -> Self {
        let (view, tensor) = (&contents.views[tensor], &contents.state.tensors[tensor]);
        let to_strides = row_major_strides(tensor.shape());
        let from_strides = view.strides.clone().unwrap_or_else(|| to_strides.clone());
        let (blob, element_size) = (&contents.blobs[view.blob], tensor.dtype().size());
        Self { blobs, task, blob, view, tensor, element_size, from_strides, to_strides }
    }

    pub fn fill(&self, Target { mut offset, mut bytes, .. }: Target) -> Result<()> {
        let size = self.element_size;
        while !bytes.is_empty() {
            let (first, skip) = (offset / size as u64, (offset % size as u64) as usize);
            let is_whole = skip == 0 && bytes.len() >= size;
            let part;
            (part, bytes) =
                bytes.split_at_mut(if is_whole { bytes.len() / size * size } else { bytes.len().min(size - skip) });
            if is_whole {
                self.fill_elements(first, part)?;
            } else {
                let mut element = vec![0; size];
                self.fill_elements(first, &mut element)?;
                part.copy_from_slice(&element[skip..][..part.len()]);
            }
            offset += part.len() as u64;
        }
        Ok(())
    }

    fn fill_elements(&self, first: u64, into: &mut [u8]) -> Result<()> {
        let (count, mut done) = ((into.len() / self.element_size) as u64, 0);
        while done < count {
            let block = Block { to: done, ..self.largest_block(first + done, count - done) };
            done += block.shape.iter().product::<u64>();
            self.copy(block, into)?;
        }
        self.decode(into);
        Ok(())
    }

    /// The largest box that is also a run of at most `count` elements from `first` on.
    fn largest_block(&self, first: u64, count: u64) -> Block {
        let mut block = Block { shape: self.tensor.shape().to_vec(), from: 0, to: 0 };
        let mut is_found = false;
        for ((length, &step), stride) in block.shape.iter_mut().zip(&self.to_strides).zip(&self.from_strides) {
            let index = first / step % *length;
            block.from += index * stride;
            if !is_found {
                is_found = first.is_multiple_of(step) && step <= count;
                *length = if is_found { (count / step).min(*length - index) } else { 1 };
            }
        }
        block
    }

    /// Halves a block along the dimension with the longest stride, until it fits the window.
    fn copy(&self, mut block: Block, into: &mut [u8]) -> Result<()> {
        let extent = extent(&block.shape, &self.from_strides, self.element_size);
        let splittable = (0..block.shape.len()).filter(|&dimension| block.shape[dimension] > 1);
        if extent > WINDOW
            && let Some(dimension) = splittable.max_by_key(|&dimension| self.from_strides[dimension])
        {
            let (mut rest, half) = (block.clone(), block.shape[dimension] / 2);
            block.shape[dimension] = half;
            rest.shape[dimension] -= half;
            rest.from += half * self.from_strides[dimension];
            rest.to += half * self.to_strides[dimension];
            return self.copy(block, into).and_then(|()| self.copy(rest, into));
        }
        let mut window = zeroed(extent)?;
        self.blobs.read(vec![(self.blob, self.view.offset + block.from * self.element_size as u64, &mut window)])?;
        self.scatter(&block.shape, &window, &mut into[block.to as usize * self.element_size..]);
        self.task.advance(block.shape.iter().product::<u64>() * self.element_size as u64)
    }

    /// `shape` is that of the last dimensions.
    fn scatter(&self, shape: &[u64], from: &[u8], into: &mut [u8]) {
        let size = self.element_size;
        let Some((&length, inner)) = shape.split_first() else { return into[..size].copy_from_slice(&from[..size]) };
        if length == 1 {
            return self.scatter(inner, from, into);
        }
        let (length, dimension) = (length as usize, self.to_strides.len() - shape.len());
        let (from_step, to_step) =
            (self.from_strides[dimension] as usize * size, self.to_strides[dimension] as usize * size);
        match (inner, size) {
            ([], _) if from_step == size => into[..length * size].copy_from_slice(&from[..length * size]),
            ([], 2) => copy_row::<2>(from, from_step, &mut into[..length * 2]),
            ([], 4) => copy_row::<4>(from, from_step, &mut into[..length * 4]),
            _ => (0..length).for_each(|i| self.scatter(inner, &from[i * from_step..], &mut into[i * to_step..])),
        }
    }

    fn decode(&self, elements: &mut [u8]) {
        let encoding = self.view.encoding;
        let (Element::Integer { width } | Element::Float { width, .. }) = self.tensor.dtype().element;
        let width = usize::from(width);
        if encoding.big_endian {
            elements.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        if encoding.negated {
            elements.chunks_exact_mut(width).for_each(|float| float[width - 1] ^= 0x80);
        }
        if encoding.conjugated {
            elements.chunks_exact_mut(2 * width).for_each(|complex| complex[2 * width - 1] ^= 0x80);
        }
    }
}

/// A size that is known when compiling turns each copy into one move.
fn copy_row<const SIZE: usize>(from: &[u8], step: usize, into: &mut [u8]) {
    for (i, element) in into.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
        element.copy_from_slice(&from[i * step..][..SIZE]);
    }
}
