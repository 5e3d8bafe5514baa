//! An object is buffered in memory and sent in one request, since an interrupted multipart upload would stay billed.

use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;

use super::Bucket;
use crate::storage::Upload;
use crate::util::error::Result;
use crate::util::process::lock;

type Pool = Mutex<Vec<Vec<u8>>>;

/// Uploads reuse buffers, since page faults cost as much as encoding. The pool is freed when no upload is under way.
#[derive(Default)]
pub(super) struct Buffers(Mutex<Weak<Pool>>);

struct Buffer {
    bytes: Vec<u8>,
    pool: Arc<Pool>,
}

impl Buffers {
    fn take(&self) -> Buffer {
        let mut known = lock(&self.0);
        let pool = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&pool);
        let bytes = lock(&pool).pop().unwrap_or_default();
        Buffer { bytes, pool }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.bytes.clear();
        lock(&self.pool).push(std::mem::take(&mut self.bytes));
    }
}

pub(super) struct NewObject {
    storage: Bucket,
    key: String,
    buffer: Buffer,
}

impl NewObject {
    pub fn new(storage: &Bucket, key: &str) -> Self {
        Self { storage: storage.clone(), key: key.into(), buffer: storage.shared.buffers.get().take() }
    }
}

impl Upload for NewObject {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        crate::util::headroom::reserve(&mut self.buffer.bytes, bytes.len())?;
        self.buffer.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.storage.put(&self.key, Bytes::from_owner(self.buffer))
    }
}
