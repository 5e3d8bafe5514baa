//! An attempt that spans several ranks. Rank 0 leads: it alone writes to the log, and chooses what to resume from.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Attempt, AttemptWriter, Options, Pending, Snapshot, StagingBuffer};
use crate::catalog::{Catalog, Checkpoint};
use crate::checkpoint::ranks::{self, Communicator, RankWriter, WritePlan, WriteResult, agree};
use crate::checkpoint::save::TensorSource;
use crate::chunks::{Context, until_committed};
use crate::interop::reader::Reader;
use crate::interop::source::{OpenedSource, SourceName};
use crate::schema::record::Details;
use crate::store::Store;
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
use crate::util::id::Id;
use crate::util::parallel::POLL;
use crate::util::process::lock;

/// How long a network file system gets to show one machine what another has written.
const VISIBLE_WITHIN: Duration = Duration::from_secs(3);

/// Why a save is due at a tick.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Due {
    /// By the step, on which all ranks agree without asking.
    pub by_step: bool,
    /// By this rank's clock.
    pub by_clock: bool,
    /// By the metric of `keep`. Only the leader knows.
    pub by_metric: bool,
}

#[derive(Serialize, Deserialize)]
enum Decision {
    Committed(Id),
    WriteAgain,
}

/// One rank's side of a save that has begun, and that the other ranks wait for.
pub struct DistributedSave {
    context: Context,
    writer: Arc<AttemptWriter>,
    plan: Option<WritePlan>,
    details: Details,
    pending: Pending,
    idle_buffer: Arc<Mutex<Option<Arc<StagingBuffer>>>>,
}

impl Attempt {
    /// The attempt's id, once its start is in the log.
    pub fn id(&self) -> Option<Id> {
        self.writer.has_begun().then_some(self.writer.start.id)
    }

    /// The side of a rank other than 0. Fails unless it sees the start of the `leader`, if that has an [`id`](Self::id).
    pub fn follow(store: &Store, run: &str, options: Options, rank: usize, leader: Option<Id>) -> Result<Self> {
        let has_started = |catalog: &Catalog| catalog.runs.get(run)?.position(leader?);
        if leader.is_some() && await_entry(&store.context, has_started)?.is_none() {
            return Err(ranks::different_stores(rank, &store.context.storage.location()));
        }
        let (enabled, may_write) = (!options.read_only, options.read_only || options.restart);
        let mut attempt = Self::start(store, run, Options { read_only: true, ..options })?;
        attempt.state()?.may_write = may_write;
        (attempt.enabled, attempt.follows) = (enabled, true);
        Ok(attempt)
    }

    /// The step of the last tick, save or restore, if there was one.
    pub fn position(&self) -> Result<Option<u64>> {
        Ok(self.state()?.step)
    }

    /// For a follower: opens what the leader has chosen, which a read-only one may have left in the mirror.
    pub fn follow_reader(&self, source: impl Into<SourceName>) -> Result<Reader> {
        let source = source.into();
        self.state()?.has_failed_restore = true;
        match (OpenedSource::find(&self.context, &source), self.fetch()?) {
            (Err(error), Some(fetch)) if *error.kind() == ErrorKind::NotFound => {
                OpenedSource::find(&fetch.mirror, &source)
            }
            (opened, _) => opened,
        }?
        .reader()
    }

    /// For a follower: the leader has restored, and this is its [`position`](Self::position).
    pub fn follow_restore(&self, position: Option<u64>) -> Result<()> {
        self.state().map(|mut state| state.begin_from(position, Vec::new()))
    }

    /// Whether a save has ended, and [`wait`](Self::wait) has not told how.
    pub fn has_result(&self) -> bool {
        self.state().is_ok_and(|state| state.has_result())
    }

    /// Begins a save that all ranks take part in. `details` come from [`plan_save`](Self::plan_save).
    pub fn begin_distributed_save(&self, plan: WritePlan, details: Details) -> Result<DistributedSave> {
        let pending = self.launch(&details)?;
        let (context, writer, idle_buffer) =
            (self.context.clone(), self.writer.clone(), self.state()?.idle_buffer.clone());
        Ok(DistributedSave { context, writer, plan: Some(plan), details, pending, idle_buffer })
    }

    /// For a rank that cannot begin a save that the others do: makes it fail with `cause`, so that they do not wait.
    pub fn decline(communicator: &dyn Communicator, cause: &str) {
        let failure = Error::new(ErrorKind::RankFailed, cause);
        let _ = agree::<(Option<u64>, WriteResult), Decision>(communicator, Err(failure.clone()), |reports| {
            reports.and(Err(failure))
        });
    }
}

impl DistributedSave {
    /// Where the outcome appears.
    pub fn pending(&self) -> &Pending {
        &self.pending
    }

    /// Writes this rank's share from `source`, and returns once the checkpoint is committed or has failed.
    pub fn run(mut self, communicator: &dyn Communicator, source: &mut dyn TensorSource) {
        let outcome = catch_panic(|| self.save(communicator, source));
        self.pending.finish(outcome);
    }

    /// [`run`](Self::run) for another thread than the caller's, from a snapshot of the share's blocks.
    pub fn run_from(mut self, communicator: &dyn Communicator, snapshot: Snapshot) {
        self.context = self.context.watched(self.pending.watcher());
        let outcome = catch_panic(|| self.save(communicator, &mut &snapshot));
        *lock(&self.idle_buffer) = Some(snapshot.memory);
        self.pending.finish(outcome);
    }

    fn save(&mut self, communicator: &dyn Communicator, source: &mut dyn TensorSource) -> Result<Checkpoint> {
        let plan = self.plan.take().ok_or_else(|| Error::internal("a save ran twice"));
        let mut writer = plan.and_then(|plan| RankWriter::in_context(&self.context, plan));
        let mut may_make_room = true;
        until_committed(|| {
            let part = catch_panic(|| writer.as_mut().map_err(|error| error.clone())?.write(source));
            let report = part.map(|part| (self.details.step, part));
            let decide = |reports: Result<_>| match reports.and_then(|reports| self.commit(reports)) {
                // What a killed attempt left behind may be just what fills the disk.
                Err(error)
                    if error.is_out_of_space()
                        && std::mem::take(&mut may_make_room)
                        && self.writer.clean_up(&self.context, true).is_ok_and(|freed| freed > 0) =>
                {
                    Ok(Decision::WriteAgain)
                }
                decision => decision,
            };
            let Decision::Committed(id) = agree(communicator, report, decide)? else { return Ok(None) };
            let view = |catalog: &Catalog| catalog.checkpoints.get(&id).map(|saved| catalog.view(saved));
            let unseen = || ranks::different_stores(communicator.rank(), &self.context.storage.location());
            await_entry(&self.context, view)?.ok_or_else(unseen).map(Some)
        })
    }

    fn commit(&self, reports: Vec<(Option<u64>, WriteResult)>) -> Result<Decision> {
        let (steps, parts): (Vec<_>, Vec<_>) = reports.into_iter().unzip();
        if let Some(rank) = steps.iter().position(|step| *step != self.details.step) {
            let [first, other] = [self.details.step, steps[rank]].map(Option::unwrap_or_default);
            return Err(Error::invalid(format!("rank 0 is saving step {first}, but rank {rank} step {other}"))
                .hint("make the same calls to tick and save on every rank"));
        }
        let (context, start) = (&self.context, &self.writer.start);
        self.writer.begin_unless_known(context)?;
        self.writer.look_for_purged(context);
        Ok(match ranks::commit_parts(context, &start.run, Some(&*self.writer), &parts, self.details.clone())? {
            Some((committed, state)) => Decision::Committed(self.writer.after_save(context, &state, committed).id),
            None => Decision::WriteAgain,
        })
    }
}

impl Drop for DistributedSave {
    fn drop(&mut self) {
        if !self.pending.done() {
            self.pending.finish(Err(Error::new(ErrorKind::RankFailed, "the save was given up before it began")));
        }
    }
}

/// Looks for what another rank has written to the log.
fn await_entry<T: Send>(context: &Context, look: impl Fn(&Catalog) -> Option<T> + Sync) -> Result<Option<T>> {
    let (started, mut found) = (Instant::now(), context.peek(&look));
    while found.is_none() && started.elapsed() < VISIBLE_WITHIN {
        found = context.read_or_empty(|catalog| Ok(look(catalog)))?;
        if found.is_none() {
            std::thread::sleep(4 * POLL);
        }
    }
    Ok(found)
}
