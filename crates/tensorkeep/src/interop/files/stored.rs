//! The files of a checkpoint, read from its chunks.

use std::sync::Arc;

use super::{FileEntry, Files};
use crate::checkpoint::load::CheckpointReader;
use crate::formats::Bytes;
use crate::tree::Target;
use crate::util::error::{Error, Result};
use crate::util::watch::Unwatched;

impl Files {
    /// `None` for a checkpoint of state.
    pub(crate) fn in_checkpoint(stored: &CheckpointReader) -> Option<Self> {
        let listing = &stored.contents().listing;
        // These are read in many small steps and on any thread. Whoever reads them reports the progress.
        let stored = stored.watched(Arc::new(Unwatched));
        let entries = listing.files.iter().map(|file| {
            let mut size = 0u64;
            let segments = file.segments.iter().map(|&tensor| {
                let start = size;
                size = size.saturating_add(stored.state().tensors[tensor].size());
                Segment { tensor, start, end: size }
            });
            let bytes = Arc::new(StoredBytes { stored: stored.clone(), segments: segments.collect() });
            FileEntry { path: file.path.clone(), size, executable: file.executable, bytes, on_disk: None }
        });
        let (name, location) = (listing.files.first()?.path.clone(), stored.checkpoint().label());
        Some(Self { entries: entries.collect(), location, name, is_directory: listing.directory })
    }
}

struct Segment {
    tensor: usize,
    start: u64,
    end: u64,
}

struct StoredBytes {
    stored: CheckpointReader,
    segments: Vec<Segment>,
}

impl Bytes for StoredBytes {
    fn size(&self) -> u64 {
        self.segments.last().map_or(0, |segment| segment.end)
    }

    fn read(&self, ranges: Vec<(u64, &mut [u8])>) -> Result<()> {
        let mut targets = Vec::new();
        for (mut position, mut bytes) in ranges {
            while !bytes.is_empty() {
                let segment = self.segments.get(self.segments.partition_point(|segment| segment.end <= position));
                let segment = segment.ok_or_else(|| Error::internal("a read went past the end of a stored file"))?;
                let part;
                (part, bytes) = bytes.split_at_mut((segment.end - position).min(bytes.len() as u64) as usize);
                let offset = position - segment.start;
                position += part.len() as u64;
                targets.push(Target { tensor: segment.tensor, offset, bytes: part });
            }
        }
        self.stored.read(targets)
    }
}
