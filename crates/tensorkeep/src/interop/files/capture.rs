//! Saves files as a checkpoint: cut at their tensors' boundaries, and read once, a window at a time.

use std::sync::OnceLock;
use std::thread;

use crossbeam_channel::{Receiver, Sender};

use super::{Files, hash_cache};
use crate::catalog::Checkpoint;
use crate::checkpoint::save::{Piece, Save, SavedFiles, TensorSource};
use crate::chunks::Context;
use crate::formats::Segment;
use crate::interop::reader::dcp::Dcp;
use crate::schema::manifest::{CHUNK_SIZE, Listing, StoredFile};
use crate::schema::record::{Details, Identity, Tracked};
use crate::tree::{Dtype, State};
use crate::util::error::{Error, Result, catch_panic};
use crate::util::id::Digest;
use crate::util::parallel::{new_thread, no_thread};

/// One window is filled while another is stored.
const WINDOWS: usize = 2;
const WINDOW_SIZE: usize = 32 << 20;

pub(crate) fn save_files(
    context: &Context,
    run: &str,
    files: &Files,
    details: Details,
    tracked: Option<&Tracked>,
) -> Result<Checkpoint> {
    let mut segmented = Segments::default();
    segmented.listing.directory = files.is_directory;
    // What cannot be parsed is stored all the same. If it cannot be read either, the save says so.
    let dcp = Dcp::open(files).ok().flatten();
    let mut of_dcp = dcp.as_ref().map(Dcp::segments).unwrap_or_default();
    for (file, entry) in files.entries.iter().enumerate() {
        context.check_interrupt()?;
        let known = of_dcp.remove(entry.path.as_str()).or_else(|| Some(files.parse(entry).ok()??.segments()));
        segmented.add(files, file, known.unwrap_or_default())?;
    }
    let identity = OnceLock::new();
    let save = Save { context, run, attempt: None, state: &segmented.state, details };
    let saved = SavedFiles { listing: &segmented.listing, path: &files.location, identity: &identity, tracked };
    Ok(save.run_with(&mut FileSource { files, segmented: &segmented, identity: &identity }, Some(saved))?.checkpoint)
}

/// Files cut into segments. Each segment is a tensor, and they are in file order.
#[derive(Default)]
struct Segments {
    state: State,
    listing: Listing,
    /// The file and the offset of each tensor.
    offsets: Vec<(usize, u64)>,
}

impl Segments {
    fn add(&mut self, files: &Files, file: usize, mut known: Vec<Segment>) -> Result<()> {
        let entry = &files.entries[file];
        known.sort_by_key(|segment| segment.offset);
        let (first, mut position) = (self.offsets.len(), 0);
        for segment in known {
            let end = segment.offset.saturating_add(segment.length);
            if segment.offset >= position && end <= entry.size && segment.length % segment.dtype.size() as u64 == 0 {
                self.add_segment(file, position, segment.offset, Dtype::UINT8)?;
                self.add_segment(file, segment.offset, end, segment.dtype)?;
                position = end;
            }
        }
        self.add_segment(file, position, entry.size, Dtype::UINT8)?;
        let segments = (first..self.offsets.len()).collect();
        self.listing.files.push(StoredFile { path: entry.path.clone(), executable: entry.executable, segments });
        Ok(())
    }

    fn add_segment(&mut self, file: usize, start: u64, end: u64, dtype: Dtype) -> Result<()> {
        if start < end {
            self.state.add_tensor(dtype, &[(end - start) / dtype.size() as u64])?;
            self.offsets.push((file, start));
        }
        Ok(())
    }
}

struct FileSource<'a> {
    files: &'a Files,
    segmented: &'a Segments,
    identity: &'a OnceLock<Identity>,
}

struct Window {
    bytes: Vec<u8>,
    /// The tensor, start and end of each piece in `bytes`.
    pieces: Vec<(usize, usize, usize)>,
}

impl TensorSource for FileSource<'_> {
    fn lend(&mut self, wanted: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        let source = &*self;
        thread::scope(|scope| {
            let ((to_fill, empty), (to_store, filled)) =
                (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
            let size = self.files.size().min(WINDOW_SIZE as u64) as usize;
            for _ in 0..WINDOWS {
                let _ = to_fill.send(Window { bytes: vec![0; size], pieces: Vec::new() });
            }
            let fill = move || catch_panic(|| source.fill(wanted, &empty, &to_store));
            let thread = new_thread("tensorkeep-read")?;
            let filler = thread.spawn_scoped(scope, fill).map_err(no_thread)?;
            for mut window in filled {
                let piece = |(tensor, start, end)| Piece { tensor, bytes: &window.bytes[start..end] };
                take(&window.pieces.drain(..).map(piece).collect::<Vec<_>>())?;
                let _ = to_fill.send(window);
            }
            filler.join().map_err(|_| Error::internal("a thread was lost"))?
        })
    }
}

impl FileSource<'_> {
    /// Reads the `wanted` segments into windows. It stops early if the receiver is gone.
    fn fill(&self, wanted: &[usize], empty: &Receiver<Window>, filled: &Sender<Window>) -> Result<()> {
        let Segments { state, offsets, .. } = self.segmented;
        let is_whole = wanted.iter().copied().eq(0..offsets.len());
        let mut digests = vec![Digest::of(&[]); self.files.entries.len()];
        let mut hasher = blake3::Hasher::new();
        let (mut window, mut used) = (empty.recv().map_err(|_| Error::interrupted())?, 0);
        for &tensor in wanted {
            let ((file, start), size) = (offsets[tensor], state.tensors[tensor].size());
            let entry = &self.files.entries[file];
            for offset in (0..size).step_by(CHUNK_SIZE) {
                let length = (size - offset).min(CHUNK_SIZE as u64) as usize;
                if used + length > window.bytes.len() {
                    let _ = filled.send(window);
                    (window, used) = (empty.recv().map_err(|_| Error::interrupted())?, 0);
                }
                let bytes = &mut window.bytes[used..used + length];
                entry.bytes.read(vec![(start + offset, &mut *bytes)])?;
                hasher.update(bytes);
                window.pieces.push((tensor, used, used + length));
                used += length;
            }
            if start + size == entry.size {
                digests[file] = Digest(std::mem::take(&mut hasher).finalize().into());
            }
        }
        let _ = filled.send(window);
        if is_whole {
            self.files.entries.iter().zip(&digests).for_each(|(entry, digest)| hash_cache::remember(entry, *digest));
            let _ = self.identity.set(self.files.identity_from(&digests));
        }
        Ok(())
    }
}
