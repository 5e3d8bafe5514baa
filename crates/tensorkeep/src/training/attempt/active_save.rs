//! One rank's side of a save that has begun.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{AttemptWriter, Pending};
use crate::catalog::{Catalog, Checkpoint};
use crate::checkpoint::ranks::{self, Communicator, RankWriter, WritePlan, WriteResult, agree};
use crate::checkpoint::save::TensorSource;
use crate::chunks::{Context, until_committed};
use crate::schema::record::Details;
use crate::tree::State;
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
use crate::util::id::Id;
use crate::util::parallel::POLL;

/// How long a network file system gets to show one machine what another has written.
const VISIBLE_WITHIN: Duration = Duration::from_secs(3);

/// What one rank writes of a checkpoint.
pub enum Contents {
    /// The whole state, in a process that has no other ranks.
    Whole(State),
    /// This rank's share. The source of the save lends the plan's [`blocks`](WritePlan::blocks).
    Share(WritePlan),
}

#[derive(Serialize, Deserialize)]
enum CommitOutcome {
    Committed(Id),
    WriteAgain,
}

pub(crate) struct ActiveSave {
    pub(super) context: Context,
    pub(super) writer: Arc<AttemptWriter>,
    pub(super) details: Details,
    pub pending: Pending,
}

impl ActiveSave {
    /// Prepares to run on another thread: warnings are queued until the training thread asks for them.
    pub fn move_to_background(&mut self) {
        self.context = self.context.watched(self.pending.watcher());
    }

    /// Runs `write`, and tells whoever waits how it ended.
    pub fn run(self, write: impl FnOnce(&Self) -> Result<Checkpoint>) {
        self.pending.finish(catch_panic(|| write(&self)));
    }

    pub fn write(
        &self,
        contents: Contents,
        communicator: &dyn Communicator,
        source: &mut dyn TensorSource,
    ) -> Result<Checkpoint> {
        match contents {
            Contents::Whole(state) => self.write_whole(&state, source),
            Contents::Share(plan) => self.write_share(plan, communicator, source),
        }
    }

    pub(super) fn write_whole(&self, state: &State, source: &mut dyn TensorSource) -> Result<Checkpoint> {
        self.writer.save(&self.context, state, source, self.details.clone())
    }

    fn write_share(
        &self,
        plan: WritePlan,
        communicator: &dyn Communicator,
        source: &mut dyn TensorSource,
    ) -> Result<Checkpoint> {
        let mut writer = RankWriter::in_context(&self.context, plan);
        let mut may_make_room = true;
        until_committed(|| {
            let result = catch_panic(|| writer.as_mut().map_err(|error| error.clone())?.write(source));
            let report = result.map(|result| (self.details.step, result));
            let decide = |reports: Result<_>| match reports.and_then(|reports| self.commit(reports)) {
                // What a killed attempt left behind may be just what fills the disk.
                Err(error)
                    if error.is_out_of_space()
                        && std::mem::take(&mut may_make_room)
                        && self.writer.clean_up(&self.context, true).is_ok_and(|freed| freed > 0) =>
                {
                    Ok(CommitOutcome::WriteAgain)
                }
                decision => decision,
            };
            let CommitOutcome::Committed(id) = agree(communicator, report, decide)? else { return Ok(None) };
            let view = |catalog: &Catalog| catalog.checkpoints.get(&id).map(|saved| catalog.view(saved));
            let unseen = || ranks::different_stores(communicator.rank(), &self.context.storage.location());
            await_entry(&self.context, view)?.ok_or_else(unseen).map(Some)
        })
    }

    fn commit(&self, reports: Vec<(Option<u64>, WriteResult)>) -> Result<CommitOutcome> {
        let (steps, results): (Vec<_>, Vec<_>) = reports.into_iter().unzip();
        if let Some(rank) = steps.iter().position(|step| *step != self.details.step) {
            let [first, other] = [self.details.step, steps[rank]].map(Option::unwrap_or_default);
            return Err(Error::invalid(format!("rank 0 is saving step {first}, but rank {rank} step {other}"))
                .hint("make the same calls to tick and save on every rank"));
        }
        let (context, start) = (&self.context, &self.writer.start);
        self.writer.begin_unless_known(context)?;
        self.writer.look_for_purged(context);
        self.writer.recorder.flush_in(context)?;
        Ok(match ranks::commit_parts(context, &start.run, Some(&*self.writer), &results, self.details.clone())? {
            Some((committed, state)) => CommitOutcome::Committed(self.writer.after_save(context, &state, committed).id),
            None => CommitOutcome::WriteAgain,
        })
    }
}

impl Drop for ActiveSave {
    fn drop(&mut self) {
        if !self.pending.done() {
            self.pending.finish(Err(Error::new(ErrorKind::RankFailed, "the save was given up before it began")));
        }
    }
}

/// Takes the place of a save that this rank cannot begin. The other ranks' saves fail with `cause` instead of waiting.
pub(crate) fn decline_save(communicator: &dyn Communicator, cause: &str) {
    let failure = Error::new(ErrorKind::RankFailed, cause);
    let _ = agree::<(Option<u64>, WriteResult), CommitOutcome>(communicator, Err(failure.clone()), |reports| {
        reports.and(Err(failure))
    });
}

/// Polls the log until `look` finds what another rank has written, for at most `VISIBLE_WITHIN`.
pub(super) fn await_entry<T: Send>(
    context: &Context,
    look: impl Fn(&Catalog) -> Option<T> + Sync,
) -> Result<Option<T>> {
    let (started, mut found) = (Instant::now(), context.peek(&look));
    while found.is_none() && started.elapsed() < VISIBLE_WITHIN {
        found = context.read_or_empty(|catalog| Ok(look(catalog)))?;
        if found.is_none() {
            std::thread::sleep(4 * POLL);
        }
    }
    Ok(found)
}
