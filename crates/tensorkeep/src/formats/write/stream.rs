//! Hands a writer its tensors' bytes in order, reading them a batch at a time.

use super::Input;
use crate::formats::bytes::zeroed;
use crate::tree::Target;
use crate::util::error::Result;
use crate::util::parallel::Task;

const BATCH: u64 = 64 << 20;

pub(super) struct TensorStream<'a> {
    input: Input<'a>,
    task: Task<'a>,
    order: Vec<usize>,
    /// How many tensors of `order` have been handed over.
    handed: usize,
    /// The place in `order`, and the offset in that tensor, where the next batch starts.
    unread: (usize, u64),
    buffer: Vec<u8>,
    /// What is left of the batch in `buffer`.
    ready: std::ops::Range<usize>,
}

impl<'a> TensorStream<'a> {
    pub fn new(input: Input<'a>, order: Vec<usize>) -> Result<Self> {
        let total = order.iter().fold(0, |sum: u64, &tensor| sum.saturating_add(input.state.tensors[tensor].size()));
        let task = Task::new(input.watcher, "exporting", total);
        Ok(Self { input, task, order, handed: 0, unread: (0, 0), buffer: zeroed(total.min(BATCH))?, ready: 0..0 })
    }

    /// Gives `sink` all of the next tensor, in pieces.
    pub fn next_tensor(&mut self, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut left = self.input.state.tensors[self.order[self.handed]].size();
        self.handed += 1;
        while left > 0 {
            if self.ready.is_empty() {
                self.read_batch()?;
            }
            let length = left.min(self.ready.len() as u64);
            sink(&self.buffer[self.ready.start..][..length as usize])?;
            self.ready.start += length as usize;
            left -= length;
        }
        Ok(())
    }

    fn read_batch(&mut self) -> Result<()> {
        let (mut targets, mut free, mut filled) = (Vec::new(), &mut self.buffer[..], 0);
        while let Some(&tensor) = self.order.get(self.unread.0).filter(|_| !free.is_empty()) {
            let ((position, offset), size) = (self.unread, self.input.state.tensors[tensor].size());
            let length = (size - offset).min(free.len() as u64);
            let bytes;
            (bytes, free) = free.split_at_mut(length as usize);
            targets.push(Target { tensor, offset, bytes });
            filled += length;
            self.unread = if offset + length == size { (position + 1, 0) } else { (position, offset + length) };
        }
        (self.input.read)(targets)?;
        self.ready = 0..filled as usize;
        self.task.advance(filled)
    }
}
