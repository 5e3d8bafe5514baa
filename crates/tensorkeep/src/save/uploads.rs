//! New objects on their way into a store. They stay invisible until all are written, so a failure leaves no litter.

use std::sync::{Arc, Mutex};

use super::delivery::Delivery;
use crate::error::Result;
use crate::id::Id;
use crate::layout::pack_key;
use crate::pack::PackWriter;
use crate::process::lock;
use crate::storage::{Storage, Upload};

/// Dropping this ends its uploads. Until then, clean-up in other processes tries to spare them.
pub(crate) struct Uploads<'a> {
    storage: &'a dyn Storage,
    unpublished: Mutex<Vec<String>>,
    published: Vec<String>,
    delivery: Mutex<Option<Arc<Delivery>>>,
}

impl<'a> Uploads<'a> {
    pub fn new(storage: &'a dyn Storage) -> Self {
        Self { storage, unpublished: Mutex::default(), published: Vec::new(), delivery: Mutex::default() }
    }

    /// The packs that are begun from now on report to `delivery`.
    pub(super) fn report_to(&self, delivery: Arc<Delivery>) {
        *lock(&self.delivery) = Some(delivery);
    }

    pub fn begin(&self, key: String) -> Result<Box<dyn Upload>> {
        lock(&self.unpublished).push(key.clone());
        self.storage.upload(&key)
    }

    pub fn begin_pack(&self) -> Result<PackWriter> {
        let name = Id::random()?;
        let mut upload = self.begin(pack_key(name))?;
        if let Some(delivery) = &*lock(&self.delivery) {
            upload = delivery.follow(name, upload);
        }
        PackWriter::new(name, upload)
    }

    /// The keys of what is published, which the caller is now to release.
    pub fn keep(mut self) -> Vec<String> {
        std::mem::take(&mut self.published)
    }

    /// Makes the uploads visible, which must all be finished. Returns the keys of those that were swept away first.
    pub fn publish(&mut self) -> Result<Vec<String>> {
        let first = self.published.len();
        self.published.append(&mut lock(&self.unpublished));
        self.storage.publish(&self.published[first..])
    }
}

impl Drop for Uploads<'_> {
    fn drop(&mut self) {
        lock(&self.unpublished).iter().chain(&self.published).for_each(|key| self.storage.release(key));
    }
}
