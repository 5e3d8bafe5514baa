//! Copying checkpoints between stores.

use super::Store;
use crate::replication::{self, Mirror, Transferred};
use crate::util::error::Result;

impl Store {
    /// Copies a checkpoint to another store, with its id, its position in its run and the records of its ancestors.
    ///
    /// Its run's history, its pin, its versions and its newer annotations arrive with it. An alias that exists there moves only if the ref
    /// names it. A ref that names a version fails if another checkpoint has that number there.
    ///
    /// Only chunks that are missing or damaged there are sent, and an interrupted push continues where it stopped.
    pub fn push(&self, reference: &str, to: &Store) -> Result<Transferred> {
        replication::copy(&self.context, &to.context.watched(self.context.watcher.clone()), reference)
    }

    /// Like [`push`](Self::push), in the other direction. The ref is resolved in `source`.
    pub fn pull(&self, reference: &str, source: &Store) -> Result<Transferred> {
        replication::copy(&source.context.watched(self.context.watcher.clone()), &self.context, reference)
    }
}

impl From<Store> for Mirror {
    fn from(store: Store) -> Self {
        Self::of(store.context)
    }
}
