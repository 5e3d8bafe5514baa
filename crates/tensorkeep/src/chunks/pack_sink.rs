//! The one way to write chunks: into a pack until it is full, and then into the next.

use std::collections::HashSet;

use super::Uploads;
use crate::schema::pack::{PackRef, PackWriter, StoredChunk};
use crate::storage::Upload;
use crate::util::error::Result;
use crate::util::id::Digest;

/// Makes a closed pack durable, now or on another thread.
pub(crate) type Finish<'a> = &'a (dyn Fn(Box<dyn Upload>) -> Result<()> + Sync);

pub(crate) struct WrittenPack {
    pub pack: PackRef,
    pub hashes: Vec<Digest>,
}

pub(crate) struct PackSink<'a> {
    uploads: &'a Uploads,
    finish: Finish<'a>,
    open: Option<(PackWriter, HashSet<Digest>)>,
    written: Vec<WrittenPack>,
}

impl<'a> PackSink<'a> {
    /// Each pack is durable before the next is begun.
    pub fn new(uploads: &'a Uploads) -> Self {
        Self::finishing_with(uploads, &|upload| upload.finish())
    }

    pub fn finishing_with(uploads: &'a Uploads, finish: Finish<'a>) -> Self {
        Self { uploads, finish, open: None, written: Vec::new() }
    }

    pub fn add(&mut self, chunk: StoredChunk, stored: &[u8]) -> Result<()> {
        // An index has one row for a hash, so another form of the same chunk needs another pack.
        if self.open.as_ref().is_some_and(|(_, hashes)| hashes.contains(&chunk.hash)) {
            self.close_pack()?;
        }
        let (writer, hashes) = match &mut self.open {
            Some(open) => open,
            None => self.open.insert((self.uploads.begin_pack()?, HashSet::new())),
        };
        writer.add(chunk, stored)?;
        hashes.insert(chunk.hash);
        if writer.is_full() { self.close_pack() } else { Ok(()) }
    }

    fn close_pack(&mut self) -> Result<()> {
        if let Some((writer, hashes)) = self.open.take() {
            let (pack, upload) = writer.close()?;
            (self.finish)(upload)?;
            self.written.push(WrittenPack { pack, hashes: hashes.into_iter().collect() });
        }
        Ok(())
    }

    /// The packs become visible once the uploads are published.
    pub fn close(mut self) -> Result<Vec<WrittenPack>> {
        self.close_pack()?;
        Ok(self.written)
    }
}
