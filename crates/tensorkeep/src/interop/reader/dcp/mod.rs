//! Reads a directory of `torch.distributed.checkpoint` (DCP) as one state, whose tensors are whole.

pub(crate) mod layout;
mod nesting;
mod open;
mod part;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use layout::Layout;
use part::Part;

use super::{Portions, StateInFiles};
use crate::formats::{Format, Segment, TensorFile};
use crate::interop::files::Files;
use crate::tree::{ByteRun, Extent, Portion, Region, State, Target, Value};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::parallel::Task;
use crate::util::watch::{Unwatched, Watcher};

/// How many runs of bytes are listed at a time. A shard of a few columns has one for each row.
const RUNS: usize = 1 << 16;

/// A smaller part gains less from being stored as a tensor than its place in a manifest costs.
const LEAST_SEGMENT: u64 = 16 << 10;

#[derive(Default)]
pub(crate) struct Dcp {
    location: String,
    state: State,
    /// One for each tensor of `state`.
    origins: Vec<Origin>,
    parts: Vec<Part>,
    unread: BTreeSet<&'static str>,
}

/// Where a tensor's elements lie.
struct Origin {
    name: String,
    /// Its index in its part, if it lies inside a value that was saved whole.
    index: Option<usize>,
    shards: Vec<Shard>,
}

struct Shard {
    region: Region,
    part: usize,
}

impl Dcp {
    /// `None` unless the state of these files is DCP's.
    pub fn open(files: &Files) -> Result<Option<Self>> {
        Layout::of(files)?.map(|layout| open::open(files, layout)).transpose()
    }

    /// Where raw tensor data lies in each file, as far as that can be told.
    pub fn segments(&self) -> HashMap<&str, Vec<Segment>> {
        let mut segments = HashMap::<_, Vec<_>>::new();
        for part in self.parts.iter().filter(|part| part.length >= LEAST_SEGMENT) {
            let found = part.open("").ok().flatten().map(|file| file.segments()).unwrap_or_default();
            let moved = found.into_iter().map(|segment| Segment { offset: part.offset + segment.offset, ..segment });
            segments.entry(part.file.path.as_str()).or_default().extend(moved);
        }
        segments
    }

    fn label(&self, part: usize, name: &str) -> String {
        format!("{name:?} in {} in {}", self.parts[part].file.path, self.location)
    }

    fn open_part(&self, part: usize, name: &str) -> Result<Arc<TensorFile>> {
        let label = self.label(part, name);
        self.parts[part].open(&label)?.ok_or_else(|| misplaced(&label))
    }

    /// The file with a shard, and the shard's index in it.
    fn open_shard(&self, tensor: usize, shard: &Shard) -> Result<(Arc<TensorFile>, usize)> {
        let Origin { name, index, .. } = &self.origins[tensor];
        let file = self.open_part(shard.part, name)?;
        let value = match &file.state().tree {
            Value::Dict(entries) if self.parts[shard.part].is_safetensors => {
                entries.iter().find(|(key, _)| matches!(key, Value::Str(key) if key == name)).map(|(_, value)| value)
            }
            Value::Tagged(tagged) if tagged.tag == "torch" => Some(&tagged.value),
            other => Some(other),
        };
        let index = match (index, value) {
            (Some(index), _) | (None, Some(Value::Tensor(index))) => Some(*index),
            (None, Some(Value::Tagged(_))) => {
                let message = format!("{} is a tensor of a subclass, or has no data", self.label(shard.part, name));
                return Err(Error::new(ErrorKind::Unsupported, message)
                    .hint("read only the other keys, or load it with torch.distributed.checkpoint"));
            }
            _ => None,
        };
        let wanted = (self.state.tensors[tensor].dtype(), &shard.region.shape[..]);
        let fits =
            |&index: &usize| file.state().tensors.get(index).is_some_and(|it| (it.dtype(), it.shape()) == wanted);
        let index = index.filter(fits).ok_or_else(|| misplaced(&self.label(shard.part, name)))?;
        Ok((file, index))
    }

    /// Fills `memory` with a box of a tensor's bytes.
    fn read_box(&self, tensor: usize, wanted: &Region, memory: &mut [u8], task: &Task) -> Result<()> {
        for shard in self.origins[tensor].shards.iter().filter(|shard| shard.region.overlaps(wanted)) {
            let (file, index) = self.open_shard(tensor, shard)?;
            let read = |targets: Vec<Target>| {
                let size = targets.iter().map(|target| target.bytes.len() as u64).sum();
                file.read(targets, &Unwatched).and_then(|()| task.advance(size))
            };
            let (mut rest, mut passed, mut targets, mut outcome) = (&mut *memory, 0, Vec::new(), Ok(()));
            wanted.runs_from(
                &shard.region.in_bytes(&self.state.tensors[tensor]),
                |ByteRun { source, target, length }| {
                    let _ = rest.split_off_mut(..(target - passed) as usize);
                    passed = target + length;
                    if let Some(bytes) = rest.split_off_mut(..length as usize).filter(|_| outcome.is_ok()) {
                        targets.push(Target { tensor: index, offset: source, bytes });
                    }
                    if targets.len() == RUNS {
                        outcome = read(std::mem::take(&mut targets));
                    }
                },
            );
            outcome.and_then(|()| read(targets))?;
        }
        Ok(())
    }

    /// Checks the shards that the portions overlap.
    fn check_portions(&self, portions: &[Portion], are_stored: bool, watcher: &dyn Watcher) -> Result<()> {
        let mut shards = Vec::new();
        for Portion { tensor, extent } in portions {
            let boxes = extent.boxes(&self.state.tensors[*tensor]);
            let is_wanted = |shard: &&Shard| boxes.iter().any(|wanted| shard.region.overlaps(wanted));
            shards.extend(self.origins[*tensor].shards.iter().filter(is_wanted).map(|shard| (*tensor, shard)));
        }
        let mut unchecked: HashSet<_> = shards.iter().map(|(_, shard)| shard.part).collect();
        let task = Task::new(watcher, "checking", unchecked.iter().map(|&part| self.parts[part].length).sum());
        for (tensor, shard) in shards {
            let ((file, _), part) = (self.open_shard(tensor, shard)?, &self.parts[shard.part]);
            if unchecked.remove(&shard.part) {
                file.check(&Unwatched)?;
                match are_stored {
                    true => part.as_entry().stream(&task, |_| Ok(()))?,
                    false => task.advance(part.length)?,
                }
            }
        }
        Ok(())
    }
}

impl StateInFiles for Dcp {
    fn format(&self) -> Option<Format> {
        Some(Format::Torch)
    }

    fn state(&self) -> &State {
        &self.state
    }

    fn unread(&self) -> BTreeSet<&'static str> {
        self.unread.clone()
    }

    fn read(&self, targets: Vec<Target>, watcher: &dyn Watcher) -> Result<()> {
        let portion = |Target { tensor, offset, bytes }| {
            let extent = Extent::Bytes(offset..offset.saturating_add(bytes.len() as u64));
            (Portion { tensor, extent }, Some(bytes))
        };
        self.read_portions(targets.into_iter().map(portion).collect(), false, watcher)
    }

    fn check(&self, tensors: &[usize], are_stored: bool, watcher: &dyn Watcher) -> Result<()> {
        let whole = |&tensor: &usize| {
            let size = self.state.tensors.get(tensor).map_or(0, |tensor| tensor.size());
            (Portion { tensor, extent: Extent::Bytes(0..size) }, None)
        };
        self.read_portions(tensors.iter().map(whole).collect(), are_stored, watcher)
    }

    fn read_portions(&self, portions: Portions, are_stored: bool, watcher: &dyn Watcher) -> Result<()> {
        let (mut checked, mut filled) = (Vec::new(), Vec::new());
        for (portion, memory) in portions {
            portion.check(&self.state.tensors, memory.as_deref())?;
            match memory {
                Some(memory) => filled.push((portion, memory)),
                None => checked.push(portion),
            }
        }
        self.check_portions(&checked, are_stored, watcher)?;
        let task = Task::new(watcher, "loading", filled.iter().map(|(_, memory)| memory.len() as u64).sum());
        for (Portion { tensor, extent }, mut rest) in filled {
            for wanted in extent.boxes(&self.state.tensors[tensor]) {
                let memory = rest.split_off_mut(..wanted.elements() as usize);
                self.read_box(
                    tensor,
                    &wanted,
                    memory.ok_or_else(|| Error::internal("a box outgrew its portion"))?,
                    &task,
                )?;
            }
        }
        Ok(())
    }
}

fn misplaced(label: &str) -> Error {
    Error::damaged(format!("cannot read {label}: its data is not the shard that the metadata describes"))
        .hint("the files may be from different saves; copy it again, or use an earlier checkpoint")
}
