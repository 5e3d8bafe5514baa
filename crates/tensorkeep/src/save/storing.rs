//! One round of getting tensors into packs: whatever is in no pack, or in one that has been retired.

use std::sync::Mutex;

use super::delivery::Delivery;
use super::pipeline::{Pipeline, Progress};
use super::reuse::Reuse;
use super::{Source, Uploads};
use crate::context::Context;
use crate::error::Result;
use crate::log;
use crate::process::lock;
use crate::tree::Tensor;

pub(crate) struct Storing<'a> {
    pub context: &'a Context,
    pub uploads: &'a Uploads<'a>,
    pub tensors: &'a [Tensor],
    pub progress: &'a Mutex<Progress>,
    /// If more live packs than this would have to be opened to learn their chunks, none of those is shared.
    pub most_unindexed: usize,
}

impl Storing<'_> {
    /// The caller must just have read the catalog. Returns how many entries that has.
    ///
    /// `doubts` are the catalog's as of the round before, and are brought up to date.
    pub fn run(&self, source: &mut dyn Source, doubts: &mut Option<u64>) -> Result<u64> {
        let Self { context, uploads, tensors, progress, most_unindexed } = *self;
        let storage = &*context.storage;
        context.ensure_store()?;
        // If there is no room for it, the save fails in a moment anyway.
        let _ = log::ensure_reserve(storage);
        let is_retry = doubts.is_some();
        let entries = context.peek(|catalog| {
            let trusted = doubts.replace(catalog.doubts) == Some(catalog.doubts);
            lock(progress)
                .homes
                .retain(|_, home| home.is_some_and(|pack| trusted && !catalog.retired.contains(&pack.name)));
            catalog.next
        });
        if storage.is_remote() {
            uploads.report_to(Delivery::new(context, doubts.unwrap_or_default(), is_retry));
        }
        context.index_reusable(most_unindexed)?;

        let reuse = Reuse::new(context);
        Pipeline { context, uploads, reuse: &reuse, tensors, progress }.run(source)?;
        if let Some(damage) = lock(&reuse.damage).take() {
            context.watcher.warning(&format!("{damage}; this save stores it again\nhint: run `tensorkeep verify`"));
        }
        Ok(entries)
    }
}
