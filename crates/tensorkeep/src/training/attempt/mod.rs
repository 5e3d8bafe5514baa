//! One start of a run: a training loop that resumes, ticks, saves and closes.

mod best_scores;
mod distributed;
mod environment;
mod late_metrics;
mod loop_state;
mod mirrored;
mod pending;
mod purged;
mod resume;
mod rules;
mod saving;
mod schedule;
mod staging;
mod writer;

use std::sync::{Arc, Mutex, MutexGuard};

use best_scores::BestScores;
pub use distributed::{DistributedSave, Due};
use loop_state::LoopState;
pub use pending::Pending;
pub use resume::Resumed;
pub use schedule::Every;
pub use staging::{Snapshot, StagingBuffer};
pub(crate) use writer::AttemptWriter;

use super::mirroring::MirrorWorker;
use crate::chunks::Context;
use crate::replication::Mirror;
use crate::schema::keep::Keep;
use crate::schema::record::{self, Config, Environment, Labels, Metrics, Start, Status};
use crate::store::Store;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Id;
use crate::util::process::lock;

/// How an [`Attempt`] behaves, and what it records of itself.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// When [`Attempt::tick`] calls for a save.
    pub every: Option<Every>,
    /// Which checkpoints stay. `None` keeps all.
    pub keep: Option<Keep>,
    /// Begins the run anew. Its earlier checkpoints stay, but are no longer latest or best, and `keep` ignores them.
    pub restart: bool,
    /// Writes nothing, and still restores.
    pub read_only: bool,
    /// A second store, which is kept up to date in the background and which restores look into.
    pub mirror: Option<Mirror>,
    /// The run's settings. `None` leaves them as they were.
    pub config: Option<Config>,
    /// The run's class names. `None` leaves them as they were.
    pub labels: Option<Labels>,
    /// Added to the run's tags.
    pub tags: Vec<String>,
    /// Where and how the process was started.
    pub environment: Environment,
}

/// One start of a run. It decides when to save, has one save in flight at a time, and drops what `keep` does not keep.
///
/// It belongs to the process that started it, and is meant for one thread at a time.
pub struct Attempt {
    context: Context,
    writer: Arc<AttemptWriter>,
    mirror: Option<Mirror>,
    mirror_worker: Option<MirrorWorker>,
    every: Option<Every>,
    enabled: bool,
    /// Whether another rank leads, and so writes to the log.
    follows: bool,
    pid: u32,
    state: Mutex<LoopState>,
}

impl Attempt {
    /// Records the start. If the storage refuses that, restoring still works, and the first tick or save tries again.
    pub fn start(store: &Store, run: &str, options: Options) -> Result<Self> {
        Self::open(store, run, options, false)
    }

    /// [`start`](Self::start), where `keep` is a default that the user left as it is. The run's `best` rule joins it.
    #[doc(hidden)]
    pub fn start_with_default_keep(store: &Store, run: &str, options: Options) -> Result<Self> {
        Self::open(store, run, options, true)
    }

    fn open(store: &Store, run: &str, options: Options, keep_is_default: bool) -> Result<Self> {
        let Options { every, keep, restart, read_only, mirror, config, labels, tags, environment } = options;
        mirror.as_ref().map_or(Ok(()), |mirror| mirror.check_differs_from(&store.context))?;
        record::check_run_name(run)?;
        record::check_tags(&tags)?;
        keep.as_ref().map_or(Ok(()), Keep::check)?;
        let state = LoopState::new(restart || read_only);
        let (id, started) = (Id::random()?, record::now());
        let start = Start { id, run: run.into(), started, environment, restart, keep, config, labels, tags };
        let writer =
            Arc::new(if keep_is_default { AttemptWriter::with_default_keep(start) } else { AttemptWriter::new(start) });
        // With a mirror the start is recorded later, after what a restore brings in of the run's past.
        if !read_only && (restart || mirror.is_none()) {
            let warned = writer.warn_of_stricter_rules(&[&store.context]);
            warned
                .and_then(|()| writer.begin(&store.context.for_run(run)))
                .or_else(|error| if error.is_storage() { Ok(()) } else { Err(error) })?;
        }
        let (context, pid) = (store.context.clone(), std::process::id());
        let feed = |mirror| MirrorWorker::start(&context, mirror, &writer, None);
        let mirror_worker = mirror.clone().filter(|_| !read_only).map(feed).transpose()?;
        if restart {
            writer.wake_mirror_worker();
        }
        let (enabled, follows) = (!read_only, false);
        Ok(Self { context, writer, mirror, mirror_worker, every, enabled, follows, pid, state: Mutex::new(state) })
    }

    fn run(&self) -> &str {
        &self.writer.start.run
    }

    fn restart_is_unrecorded(&self) -> bool {
        self.writer.start.restart && !self.writer.has_begun()
    }

    fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }

    fn state(&self) -> Result<MutexGuard<'_, LoopState>> {
        if self.is_forked() {
            return Err(Error::conflict(format!(
                "run {:?} is being written by the parent of this forked process",
                self.run()
            ))
            .hint("save in the parent, or start another run here"));
        }
        Ok(lock(&self.state))
    }

    /// The step of the last tick, save or restore: 0 at first.
    pub fn step(&self) -> Result<u64> {
        Ok(self.state()?.step.unwrap_or(0))
    }

    /// The metric that the attempt ranks checkpoints by, as far as that is settled.
    #[doc(hidden)]
    pub fn ranked_by(&self) -> Option<String> {
        Some(self.writer.keep()?.best.as_ref()?.by.clone()).filter(|_| self.enabled)
    }

    /// Notes that `step` is finished, and returns whether to save now. Fails if an earlier save did.
    ///
    /// If that step has been saved already, its checkpoint gets the `metrics`, even if the loop has gone on since.
    pub fn tick(&self, step: u64, metrics: Metrics) -> Result<bool> {
        record::check_metrics(&metrics)?;
        if self.state()?.has_result() {
            self.wait_at(Some(step), &metrics)?;
        }
        if self.annotate_earlier(step, &metrics)? {
            return Ok(false);
        }
        Ok(self.distributed_tick(step, metrics)? != Due::default())
    }

    /// [`tick`](Self::tick) without metrics, if that can be done without waiting, reading or warning.
    pub fn quick_tick(&self, step: u64) -> Option<bool> {
        let mut state = self.state().ok()?;
        let is_quiet = state.has_worked && !state.closed && !state.has_result();
        let is_quiet = is_quiet && !self.mirror_worker.as_ref().is_some_and(MirrorWorker::has_warnings);
        let is_quiet = is_quiet && !state.in_flight.as_ref().is_some_and(|(pending, _)| pending.has_warnings());
        is_quiet.then(|| self.note_tick(&mut state, step, Metrics::new(), false) != Due::default())
    }

    /// Like [`tick`](Self::tick), but leaves an earlier failure to [`wait`](Self::wait), since ranks learn of it at different ticks.
    pub fn distributed_tick(&self, step: u64, metrics: Metrics) -> Result<Due> {
        record::check_metrics(&metrics)?;
        self.prepare(&metrics)?;
        let is_annotated = self.annotate_saved(step, &metrics)?;
        let mut state = self.state()?;
        let is_best =
            !is_annotated && state.best_scores.as_ref().is_some_and(|best_scores| best_scores.rank(&metrics).is_some());
        Ok(self.note_tick(&mut state, step, metrics, is_best))
    }

    fn note_tick(&self, state: &mut LoopState, step: u64, metrics: Metrics, by_metric: bool) -> Due {
        let scheduled = self.every.filter(|every| self.enabled && every.is_due(step, state.step, state.last_save));
        let (by_step, by_clock) =
            (matches!(scheduled, Some(Every::Steps(_))), matches!(scheduled, Some(Every::Period(_))));
        if state.note_tick(step, metrics, by_metric || scheduled.is_some()) {
            Due { by_step, by_clock, by_metric }
        } else {
            Due::default()
        }
    }

    /// Waits in a loop that has reached `step`. A failure must not hide that, or closing would save under an older step.
    fn wait_at(&self, step: Option<u64>, metrics: &Metrics) -> Result<()> {
        let waited = self.wait();
        if let (Err(error), Some(step)) = (&waited, step)
            && *error.kind() != ErrorKind::RunTakenOver
        {
            self.note_tick(&mut *self.state()?, step, metrics.clone(), false);
        }
        waited
    }

    /// What comes before every tick and save.
    fn prepare(&self, metrics: &Metrics) -> Result<()> {
        let (may_write, has_worked) = {
            let state = self.state()?;
            if state.closed {
                return Err(Error::conflict(format!("the checkpointer of run {:?} is closed", self.run()))
                    .hint("open a new one"));
            }
            (state.may_write, state.has_worked)
        };
        if !may_write
            && let Some(latest) = self.context.read_or_empty(|catalog| {
                Ok(catalog.resumable(self.run()).next_back().map(|saved| saved.record.label()))
            })?
        {
            return Err(Error::conflict(format!("run {:?} already has checkpoints, up to {latest}", self.run()))
                .hint("call restore() first to continue it, or pass restart=True to begin anew"));
        }
        let in_flight = self.state()?.in_flight.as_ref().map(|(pending, _)| pending.clone());
        if let Some(pending) = in_flight.filter(Pending::has_warnings) {
            pending.wait(Some(std::time::Duration::ZERO), &*self.context.watcher)?;
        }
        if let Some(mirror_worker) = &self.mirror_worker {
            mirror_worker.pass_on_warnings(&*self.context.watcher);
            if !may_write {
                mirror_worker.check_run_is_new(&*self.context.watcher)?;
            }
        }
        if !has_worked && self.enabled && !self.follows {
            self.writer.begin(&self.context)?;
            self.writer.look_for_purged(&self.context);
            let warning = lock(&self.writer.warning_for_first_tick).take();
            if let Some(warning) = warning {
                self.context.watcher.warning(&warning);
            }
        }
        self.look_up_scores()?;
        let mut state = self.state()?;
        (state.may_write, state.has_worked) = (true, true);
        let warning = state.best_scores.as_mut().and_then(|best_scores| best_scores.observe(metrics));
        drop(state);
        if let Some(warning) = warning {
            self.context.watcher.warning(&warning);
        }
        Ok(())
    }

    fn look_up_scores(&self) -> Result<()> {
        let Some(rule) = self.writer.keep().and_then(|keep| keep.best.as_ref()) else { return Ok(()) };
        if !self.enabled || self.follows {
            return Ok(());
        }
        if self.state()?.best_scores.get_or_insert_with(|| BestScores::new(rule.clone())).scores.is_some() {
            return Ok(());
        }
        let ranked = self.context.peek_whole(|catalog| {
            rule.rank(
                catalog
                    .resumable(self.run())
                    .filter(|saved| !saved.damaged)
                    .map(|saved| ((), &saved.record.details.metrics)),
            )
        })?;
        let scores: Vec<f64> = ranked.into_iter().map(|((), score)| score).collect();
        self.state()?.best_scores.iter_mut().for_each(|best_scores| best_scores.scores = Some(scores.clone()));
        Ok(())
    }

    /// Whether the last ticked step is yet to be saved. After a failed restore it no longer can be.
    pub fn has_unsaved(&self) -> bool {
        self.enabled
            && self.state().is_ok_and(|state| state.unsaved.is_some() && !state.closed && !state.has_failed_restore)
    }

    /// Whether the last tick repeated a step that is unsaved. A save would then hold part of the next step.
    #[doc(hidden)]
    pub fn is_between_steps(&self) -> bool {
        self.has_unsaved() && self.state().is_ok_and(|state| state.is_repeated)
    }

    /// Waits for the save in flight, records how the attempt ended, and waits for the mirror. It saves nothing itself.
    pub fn close(&self, status: Status) -> Result<()> {
        let waited = self.wait();
        if waited.as_ref().is_err_and(|error| *error.kind() == ErrorKind::Interrupted) || self.is_forked() {
            return waited;
        }
        self.look_up_scores()?;
        let mut state = self.state()?;
        if std::mem::replace(&mut state.closed, true) {
            return waited;
        }
        lock(&state.idle_buffer).take();
        let expects_metric = state.has_worked && status == Status::Finished && !self.writer.keep_is_default;
        let warnings = [
            state.best_scores.as_ref().and_then(BestScores::never_reported).filter(|_| expects_metric),
            state.left_unsaved(self.run()).filter(|_| self.enabled && !self.follows && waited.is_ok()),
        ];
        drop(state);
        warnings.iter().flatten().for_each(|warning| self.context.watcher.warning(warning));
        if self.writer.has_begun()
            && let Err(error) =
                self.writer.end(&self.context.for_run(self.run()), if waited.is_ok() { status } else { Status::Failed })
        {
            self.context
                .watcher
                .warning(&error.context(format!("run {:?} stays marked as running", self.run())).to_string());
        }
        waited.and(
            self.mirror_worker.as_ref().map_or(Ok(()), |mirror_worker| mirror_worker.close(&*self.context.watcher)),
        )
    }
}
