//! A range of a `.distcp` file that is a tensor file by itself.

use std::sync::{Arc, OnceLock};

use crate::formats::{Bytes, Slice, TensorFile};
use crate::interop::files::FileEntry;
use crate::util::error::Result;

/// A part of this size stays open, so that reading it in pieces checks its CRC once. Smaller ones are too many to keep.
const LARGE: u64 = 1 << 20;

pub(super) struct Part {
    pub file: Arc<FileEntry>,
    pub offset: u64,
    pub length: u64,
    /// Whether it holds the shards of many tensors, by name.
    pub is_safetensors: bool,
    opened: OnceLock<Arc<TensorFile>>,
}

impl Part {
    /// The range must lie in the file.
    pub fn new(file: Arc<FileEntry>, offset: u64, length: u64, is_safetensors: bool) -> Self {
        Self { file, offset, length, is_safetensors, opened: OnceLock::new() }
    }

    pub fn bytes(&self) -> Arc<dyn Bytes> {
        Arc::new(Slice { bytes: self.file.bytes.clone(), offset: self.offset, length: self.length })
    }

    /// Its bytes as a file of their own.
    pub fn as_entry(&self) -> FileEntry {
        FileEntry {
            path: self.file.path.clone(),
            size: self.length,
            executable: false,
            bytes: self.bytes(),
            on_disk: None,
        }
    }

    /// `None` if it is in no tensor format.
    pub fn open(&self, label: &str) -> Result<Option<Arc<TensorFile>>> {
        if let Some(opened) = self.opened.get() {
            return Ok(Some(opened.clone()));
        }
        let opened = TensorFile::open(self.bytes(), label)?.map(Arc::new);
        if let Some(opened) = opened.as_ref().filter(|_| self.is_safetensors || self.length >= LARGE) {
            let _ = self.opened.set(opened.clone());
        }
        Ok(opened)
    }
}
