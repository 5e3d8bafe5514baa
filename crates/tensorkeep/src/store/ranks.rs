//! Saving from many ranks, without an attempt.

use super::Store;
use crate::catalog::Checkpoint;
use crate::checkpoint::ranks::{self, RankWriter, WritePlan, WriteResult};
use crate::schema::record::Details;
use crate::util::error::Result;

impl Store {
    /// Makes one checkpoint of the parts of all ranks, in their order, and returns once that is durable. Drops nothing.
    ///
    /// Returns `None` if clean-up may have retired a pack that one of them names. All ranks then
    /// [`write`](crate::RankWriter::write) again. Fails if the parts leave out any byte of a tensor, or if
    /// their [checksums](crate::WritePlan::checksum) differ.
    pub fn commit_parts(&self, run: &str, parts: &[WriteResult], details: Details) -> Result<Option<Checkpoint>> {
        Ok(ranks::commit_parts(&self.context, run, None, parts, details)?.map(|(committed, _)| committed.checkpoint))
    }
}

impl RankWriter {
    /// Makes a writer for one rank's `plan`. It writes nothing yet.
    pub fn new(store: &Store, plan: WritePlan) -> Result<Self> {
        Self::in_context(&store.context, plan)
    }
}
