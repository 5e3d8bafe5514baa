//! The memory that holds a copy of the state while a background save writes it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, Weak};

use memmap2::{MmapMut, MmapRaw};

use crate::checkpoint::save::{ByteCounter, Piece, TensorSource};
use crate::tree::State;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::headroom;
use crate::util::parallel::{Task, new_thread, threads_for};
use crate::util::process::lock;
use crate::util::watch::Watcher;

const HUGE_PAGE: usize = 2 << 20;
const SMALL_PAGE: usize = 4 << 10;
const ALIGNMENT: usize = 64;

/// Tensors are copied in parts of this size: large enough for `memcpy` to bypass the cache, small enough to share out.
const COPY_SIZE: usize = 32 << 20;

/// Anonymous memory that is kept from save to save, since touching fresh pages costs more than the copy does.
pub struct StagingBuffer {
    /// Only the attempt's one `Snapshot` accesses these bytes. Before the first snapshot, the holder of the `warmed`
    /// lock does.
    mapping: MmapRaw,
    /// How many bytes have been touched ahead of use, or `None` once it is in use. It is locked during the touching.
    warmed: Mutex<Option<usize>>,
    /// Whether a caller has been given it, and so may write into it directly.
    is_exposed: AtomicBool,
}

impl StagingBuffer {
    /// Leaves room for the state to grow, which costs nothing until it is touched.
    pub(super) fn with_room_for(bytes: usize) -> Result<Arc<Self>> {
        let map = |size: usize| {
            let size = size.max(1).checked_next_multiple_of(HUGE_PAGE)?;
            headroom::check(size).ok()?;
            Some(Self {
                mapping: MmapMut::map_anon(size).ok()?.into(),
                warmed: Mutex::new(Some(0)),
                is_exposed: AtomicBool::new(false),
            })
        };
        let memory = map(bytes.saturating_add(bytes / 2)).or_else(|| map(bytes)).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory for a copy of the state, which takes {bytes} bytes"))
                .hint("background=False saves without a copy")
        })?;
        #[cfg(target_os = "linux")]
        // If forked loader workers shared the memory, the next save would have to copy every page on write.
        for advice in [rustix::mm::Advice::LinuxHugepage, rustix::mm::Advice::LinuxWipeOnFork] {
            // SAFETY: the range is our own mapping, and neither advice changes what this process sees in it.
            let _ = unsafe { rustix::mm::madvise(memory.address().cast(), memory.size(), advice) };
        }
        Ok(Arc::new(memory))
    }

    /// Where it begins, for a device that copies into it directly.
    pub fn address(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.mapping.len()
    }

    /// Touches the first `bytes` on another thread. If none can be started, the first save is merely slower.
    pub(super) fn warm(self: &Arc<Self>, bytes: usize) {
        let memory = Arc::downgrade(self);
        let work = move || while Weak::upgrade(&memory).is_some_and(|memory| memory.warm_next(bytes)) {};
        let _ = new_thread("tensorkeep-warm").map(|thread| thread.spawn(work));
    }

    fn warm_next(&self, bytes: usize) -> bool {
        let mut warmed = lock(&self.warmed);
        let Some(from) = warmed.filter(|&from| from < bytes.min(self.size())) else { return false };
        for offset in (from..from + HUGE_PAGE).step_by(SMALL_PAGE) {
            // SAFETY: the size is a multiple of `HUGE_PAGE`, so this is within the mapping, which is not yet in use.
            unsafe { self.address().add(offset).write_volatile(0) };
        }
        *warmed = Some(from + HUGE_PAGE);
        drop(warmed);
        // Lets a save that waits for the lock have it.
        std::thread::yield_now();
        true
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Filling {
    NotBegun,
    Failed,
    Done,
}

/// A state with room for a copy of its tensors. Fill it, then give it to a background save.
///
/// The memory still holds the previous save, so a save refuses a snapshot with a tensor that was not filled.
pub struct Snapshot {
    state: State,
    /// Where each tensor begins, and where the last ends.
    offsets: Vec<usize>,
    memory: Arc<StagingBuffer>,
    idle_buffer: IdleBuffer,
    filling: Vec<Filling>,
    /// Random bytes that mark both ends of each unfilled tensor. If they are gone, a device has written the tensor.
    sentinel: [u8; 8],
    has_sentinels: Once,
}

impl Snapshot {
    /// Takes the memory out of `idle_buffer`, and uses it if it is large enough.
    pub(super) fn new(state: State, idle_buffer: IdleBuffer) -> Result<Self> {
        let mut offsets = vec![0usize];
        let mut end = 0usize;
        for tensor in &state.tensors {
            end = end.saturating_add((tensor.size() as usize).next_multiple_of(ALIGNMENT));
            offsets.push(end);
        }
        let idle = lock(&idle_buffer).take();
        let memory =
            idle.filter(|memory| memory.size() >= end).map_or_else(|| StagingBuffer::with_room_for(end), Ok)?;
        *lock(&memory.warmed) = None;
        let (filling, sentinel) = (vec![Filling::NotBegun; state.tensors.len()], random_sentinel()?);
        let snapshot = Self { state, offsets, memory, idle_buffer, filling, sentinel, has_sentinels: Once::new() };
        if snapshot.memory.is_exposed.load(Relaxed) {
            snapshot.place_sentinels();
        }
        Ok(snapshot)
    }

    /// The addresses of a tensor's sentinels. A tensor that is smaller than a sentinel has none.
    fn ends(&self, tensor: usize) -> impl Iterator<Item = *mut [u8; 8]> {
        let last = (self.state.tensors[tensor].size() as usize).checked_sub(self.sentinel.len());
        // Two sentinels that overlapped would spoil each other.
        let ends = [last.filter(|&last| last >= self.sentinel.len()).map(|_| 0), last];
        ends.into_iter().flatten().map(move |at| self.memory.address().wrapping_add(self.offsets[tensor] + at).cast())
    }

    fn place_sentinels(&self) {
        self.has_sentinels.call_once(|| {
            let unfilled = (0..self.filling.len()).filter(|&tensor| self.filling[tensor] == Filling::NotBegun);
            for end in unfilled.flat_map(|tensor| self.ends(tensor)) {
                // SAFETY: it lies within the place of an unfilled tensor, which is neither lent nor known to a caller
                // before this has run.
                unsafe { end.write(self.sentinel) };
            }
        });
    }

    fn is_filled(&self, tensor: usize) -> bool {
        // SAFETY: it lies within the tensor's place, and direct writes must be over before the snapshot is used.
        let is_overwritten = |end: *mut [u8; 8]| unsafe { end.read() } != self.sentinel;
        match self.filling[tensor] {
            Filling::Done => true,
            _ if self.state.tensors[tensor].size() == 0 => true,
            Filling::Failed => false,
            Filling::NotBegun => self.has_sentinels.is_completed() && self.ends(tensor).all(is_overwritten),
        }
    }

    fn check_filled(&self) -> Result<()> {
        let Some(tensor) = (0..self.filling.len()).find(|&tensor| !self.is_filled(tensor)) else { return Ok(()) };
        // The blocks of a rank's share have no paths.
        let path = self.state.tensor_paths().into_iter().nth(tensor).filter(|path| !path.is_empty());
        let name = path.map_or(String::new(), |path| format!(" ({path})"));
        Err(Error::invalid(format!("tensor {tensor}{name} of the snapshot has not been filled"))
            .hint("fill every tensor before the save"))
    }

    /// Returns its state, and a source of its tensors for a save. Fails unless all are filled.
    pub fn into_source(mut self) -> Result<(State, impl TensorSource + Send + 'static)> {
        self.check_filled()?;
        let (tensors, state) = (self.state.tensors.clone(), std::mem::take(&mut self.state));
        self.state.tensors = tensors;
        Ok((state, FilledSnapshot(self)))
    }

    /// The memory that it lies in. A device may fill a tensor by writing all its bytes there.
    pub fn memory(&self) -> &Arc<StagingBuffer> {
        self.memory.is_exposed.store(true, Relaxed);
        self.place_sentinels();
        &self.memory
    }

    /// Where in [`memory`](Self::memory) each tensor begins, and last where they all end.
    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// Copies the `wanted` tensors from `source`, on several threads.
    pub fn fill(&mut self, source: &mut dyn TensorSource, wanted: &[usize], watcher: &dyn Watcher) -> Result<()> {
        if let Some(tensor) = wanted.iter().find(|&&tensor| tensor >= self.filling.len()) {
            return Err(Error::invalid(format!("there is no tensor {tensor}")));
        }
        wanted.iter().for_each(|&tensor| self.filling[tensor] = Filling::Failed);
        let mut counter = ByteCounter::new(&self.state.tensors, wanted);
        let task = Task::new(watcher, "copying", self.state.size());
        source.lend(wanted, &mut |pieces| {
            let mut parts = Vec::new();
            for piece in pieces {
                let start = counter.count(piece)? as usize + self.offsets[piece.tensor];
                parts.extend((start..).step_by(COPY_SIZE).zip(piece.bytes.chunks(COPY_SIZE)));
            }
            // With the largest first, the threads finish together.
            parts.sort_by_key(|(_, bytes)| std::cmp::Reverse(bytes.len()));
            let memory = &*self.memory;
            let copy = |(): &mut (), (offset, bytes): (usize, &[u8])| {
                // SAFETY: the counter keeps each part within its tensor's place and apart from all others, and `&mut
                // self` keeps everyone else out of the memory.
                let place = unsafe { std::slice::from_raw_parts_mut(memory.address().add(offset), bytes.len()) };
                crate::codec::copy_for_later(bytes, place);
                Ok(bytes.len() as u64)
            };
            match threads_for(parts.iter().map(|(_, bytes)| bytes.len() as u64).sum(), 4 << 20) {
                1 => parts.into_iter().try_for_each(|part| task.advance(copy(&mut (), part)?)),
                threads => task.run(&mut vec![(); threads], parts.into_iter(), copy),
            }
        })?;
        counter.finish()?;
        wanted.iter().for_each(|&tensor| self.filling[tensor] = Filling::Done);
        Ok(())
    }
}

/// Where an attempt keeps its staging memory while no snapshot has it.
pub(super) type IdleBuffer = Arc<Mutex<Option<Arc<StagingBuffer>>>>;

/// Gives its memory back for the next snapshot when it is dropped.
struct FilledSnapshot(Snapshot);

impl TensorSource for FilledSnapshot {
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        (&self.0).lend(wanted, take)
    }

    fn is_steady(&self) -> bool {
        true
    }
}

impl Drop for FilledSnapshot {
    fn drop(&mut self) {
        *lock(&self.0.idle_buffer) = Some(self.0.memory.clone());
    }
}

fn random_sentinel() -> Result<[u8; 8]> {
    getrandom::u64().map(u64::to_ne_bytes).map_err(Error::internal)
}

impl TensorSource for &Snapshot {
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        self.check_filled()?;
        let piece = |&tensor: &usize| {
            let size = self.state.tensors[tensor].size() as usize;
            // SAFETY: the tensor's place lies within the mapping, and nothing writes to it while the snapshot is borrowed.
            let bytes = unsafe { std::slice::from_raw_parts(self.memory.address().add(self.offsets[tensor]), size) };
            Piece { tensor, bytes }
        };
        take(&wanted.iter().map(piece).collect::<Vec<_>>())
    }

    fn is_steady(&self) -> bool {
        true
    }
}
