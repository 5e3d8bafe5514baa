//! Names the finished packs of a long save in the log. In a bucket, other jobs take packs that no entry names for
//! orphans after an hour.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Context;
use crate::schema::log::Change;
use crate::schema::pack::PackRef;
use crate::schema::record;
use crate::storage::Upload;
use crate::util::error::Result;
use crate::util::id::Id;
use crate::util::process::lock;
use crate::util::watch::Unwatched;

const INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct Delivery {
    context: Context,
    /// The catalog's generation when the packs were begun.
    generation: u64,
    interval: Duration,
    /// The packs that are yet to be delivered, and the time of the last delivery.
    waiting: Mutex<(Vec<PackRef>, Instant)>,
}

impl Delivery {
    /// A save that is retrying after clean-up took its packs delivers each pack immediately.
    pub fn new(context: &Context, generation: u64, is_retry: bool) -> Arc<Self> {
        let interval = if is_retry { Duration::ZERO } else { INTERVAL };
        // Uploads finish on threads that must not call the watcher.
        let context = context.watched(Arc::new(Unwatched));
        Arc::new(Self { context, generation, interval, waiting: Mutex::new((Vec::new(), Instant::now())) })
    }

    /// Returns an upload that reports here when it is durable.
    pub fn wrap(self: &Arc<Self>, name: Id, upload: Box<dyn Upload>) -> Box<dyn Upload> {
        Box::new(DeliveredUpload { upload, pack: PackRef { name, size: 0 }, delivery: self.clone() })
    }

    fn add(&self, pack: PackRef) {
        let packs = {
            let (packs, since) = &mut *lock(&self.waiting);
            packs.push(pack);
            if since.elapsed() < self.interval {
                return;
            }
            *since = Instant::now();
            std::mem::take(packs)
        };
        if deliver(&self.context, &packs, self.generation).is_err() {
            lock(&self.waiting).0.extend(packs);
        }
    }
}

/// Makes packs live that no checkpoint names yet, unless they may have been retired since the catalog had this `generation`.
pub(crate) fn deliver(context: &Context, packs: &[PackRef], generation: u64) -> Result<()> {
    context.transact(|catalog| {
        let mut packs = packs.to_vec();
        packs.retain(|pack| catalog.generation == generation && !catalog.retired.contains(&pack.name));
        let changes = if packs.is_empty() { Vec::new() } else { vec![Change::Deliver { packs, time: record::now() }] };
        Ok((changes, ()))
    })
}

struct DeliveredUpload {
    upload: Box<dyn Upload>,
    pack: PackRef,
    delivery: Arc<Delivery>,
}

impl Upload for DeliveredUpload {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.pack.size += bytes.len() as u64;
        self.upload.append(bytes)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.upload.finish()?;
        self.delivery.add(self.pack);
        Ok(())
    }
}
