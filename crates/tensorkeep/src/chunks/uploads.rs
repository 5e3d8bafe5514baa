//! New packs and manifests on their way into a store. They stay invisible until they are published, so a failure
//! before that leaves nothing behind.

use std::sync::{Arc, Mutex};

use super::Context;
use super::delivery::Delivery;
use crate::schema::layout::{manifest_key, pack_key};
use crate::schema::log;
use crate::schema::manifest::ManifestRef;
use crate::schema::pack::PackWriter;
use crate::storage::{Storage, Upload};
use crate::util::error::{Error, Result};
use crate::util::id::Id;
use crate::util::process::lock;

/// How many tries a writer gets if clean-up keeps retiring its files before they are committed.
const MAX_TRIES: usize = 20;

/// Dropping this ends its uploads. Until then, clean-up in other processes tries to spare them.
pub(crate) struct Uploads {
    storage: Arc<dyn Storage>,
    unpublished: Mutex<Vec<String>>,
    published: Vec<String>,
    /// If set, it is told of each pack that is finished.
    pub delivery: Option<Arc<Delivery>>,
}

impl Uploads {
    pub fn new(context: &Context) -> Self {
        Self { storage: context.storage.clone(), unpublished: Mutex::default(), published: Vec::new(), delivery: None }
    }

    fn begin(&self, key: String) -> Result<Box<dyn Upload>> {
        lock(&self.unpublished).push(key.clone());
        self.storage.upload(&key)
    }

    pub(super) fn begin_pack(&self) -> Result<PackWriter> {
        let name = Id::random()?;
        let mut upload = self.begin(pack_key(name))?;
        if let Some(delivery) = &self.delivery {
            upload = delivery.wrap(name, upload);
        }
        PackWriter::new(name, upload)
    }

    pub fn write_manifest(&self, bytes: &[u8]) -> Result<ManifestRef> {
        let manifest = ManifestRef::of(bytes)?;
        let mut upload = self.begin(manifest_key(manifest.name))?;
        upload.append(bytes)?;
        upload.finish()?;
        Ok(manifest)
    }

    /// Makes the uploads visible, which must all be finished. Returns the keys of those that clean-up deleted first.
    pub fn publish(&mut self) -> Result<Vec<String>> {
        let first = self.published.len();
        self.published.append(&mut lock(&self.unpublished));
        self.storage.publish(&self.published[first..])
    }

    /// Abandons the uploads that have not been published.
    pub fn discard(&mut self) {
        for key in lock(&self.unpublished).drain(..) {
            self.storage.release(&key);
        }
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        self.discard();
        for key in &self.published {
            self.storage.release(key);
        }
    }
}

/// Makes the store if there is none, and its reserve for a full disk. The catalog must just have been read.
pub(crate) fn prepare_store(context: &Context) -> Result<()> {
    context.ensure_store()?;
    // If there is no room for the reserve, the write that follows fails anyway.
    let _ = log::ensure_reserve(&*context.storage);
    Ok(())
}

/// Repeats `write_and_commit` while it returns `None`, which means that clean-up retired something that it needed.
pub(crate) fn until_committed<T>(mut write_and_commit: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    for _ in 0..MAX_TRIES {
        if let Some(committed) = write_and_commit()? {
            return Ok(committed);
        }
    }
    Err(Error::conflict(format!("clean-up removed this save's files {MAX_TRIES} times before it could commit them"))
        .hint("run `tensorkeep gc` less often"))
}
