//! Starting a save, and waiting for it. One is in flight at a time.

use super::{Attempt, AttemptWriter, Pending, Snapshot, StagingBuffer};
use crate::catalog::Checkpoint;
use crate::checkpoint::save::TensorSource;
use crate::chunks::Context;
use crate::schema::record::Details;
use crate::training::mirroring::MirrorWorker;
use crate::tree::State;
use crate::util::error::{ErrorKind, Result, catch_panic};
use crate::util::parallel::{new_thread, no_thread};
use crate::util::process::lock;

impl Attempt {
    /// Gets memory ready for a state of about `bytes`, so that the first background save pauses no longer than the rest.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let state = self.state()?;
        let mut idle_buffer = lock(&state.idle_buffer);
        if self.enabled && state.in_flight.is_none() && idle_buffer.is_none() {
            // This is only a guess at the size, so a refusal is left for the save to report.
            *idle_buffer = StagingBuffer::with_room_for(bytes).ok().inspect(|memory| memory.warm(bytes));
        }
        Ok(())
    }

    /// Waits for the save in flight, checks that another may begin, and completes its `details`.
    ///
    /// The step defaults to the last, and the metrics of that step's tick are added. Returns `None` if read-only.
    pub fn plan_save(&self, mut details: Details) -> Result<Option<Details>> {
        details.check()?;
        self.wait_at(details.step, &details.metrics)?;
        self.prepare(&details.metrics)?;
        let mut state = self.state()?;
        let step = *details.step.get_or_insert(state.step.unwrap_or(0));
        if let Some(ticked) = state.unsaved.as_ref().filter(|_| state.step == Some(step)) {
            details.metrics = ticked.clone().into_iter().chain(details.metrics).collect();
        }
        if !self.enabled {
            state.step = Some(step);
            return Ok(None);
        }
        details.parents = state.parents.clone();
        let is_suspect = state.has_failed_restore && state.step == Some(step);
        drop(state);
        if is_suspect {
            self.context.watcher.warning(&format!(
                "step {step} is saved after a failed restore, which may have overwritten part of the state\n\
                 hint: restore a checkpoint before saving again"
            ));
        }
        let check_owner = |run: &crate::catalog::RunState| run.check_owner(self.run(), self.writer.start.id);
        let allowed = self.context.read_or_empty(|catalog| catalog.runs.get(self.run()).map_or(Ok(()), check_owner));
        // The save checks this again, and in the background it outlasts an outage.
        let allowed = allowed.or_else(|error| if error.is_retryable() { Ok(()) } else { Err(error) });
        let allowed = allowed.and_then(|()| self.mirror_worker.as_ref().map_or(Ok(()), MirrorWorker::check_allowed));
        if allowed.as_ref().is_err_and(|error| *error.kind() == ErrorKind::RunTakenOver) {
            self.state()?.unsaved = None;
        }
        allowed.map(|()| Some(details))
    }

    /// Saves without a copy, and returns once that is durable. `details` come from [`plan_save`](Self::plan_save).
    pub fn save(&self, state: &State, source: &mut dyn TensorSource, details: Details) -> Result<Pending> {
        let pending = self.launch(&details)?;
        pending.finish(catch_panic(|| self.writer.save(&self.context, state, source, details)));
        self.wait().map(|()| pending)
    }

    /// A place for a copy of `state`, in memory that is kept from save to save.
    pub fn snapshot(&self, state: State) -> Result<Snapshot> {
        state.check()?;
        self.wait()?;
        let idle_buffer = lock(&self.state()?.idle_buffer).take();
        Snapshot::new(state, idle_buffer)
    }

    /// Saves a filled snapshot on another thread. `details` come from [`plan_save`](Self::plan_save).
    pub fn save_in_background(&self, snapshot: Snapshot, details: Details) -> Result<Pending> {
        snapshot.check_filled()?;
        let idle_buffer = self.state()?.idle_buffer.clone();
        self.spawn_save(details, move |writer, context, details| {
            let outcome = catch_panic(|| writer.save(context, &snapshot.state, &mut &snapshot, details));
            *lock(&idle_buffer) = Some(snapshot.memory);
            outcome
        })
    }

    /// Like [`save`](Self::save), on another thread. The bytes that `source` lends must stay as they are until it is dropped.
    pub fn save_in_background_from(
        &self,
        state: State,
        mut source: impl TensorSource + Send + 'static,
        details: Details,
    ) -> Result<Pending> {
        self.spawn_save(details, move |writer, context, details| writer.save(context, &state, &mut source, details))
    }

    fn spawn_save(
        &self,
        details: Details,
        save: impl FnOnce(&AttemptWriter, &Context, Details) -> Result<Checkpoint> + Send + 'static,
    ) -> Result<Pending> {
        let pending = self.launch(&details)?;
        let (writer, context, finished) =
            (self.writer.clone(), self.context.watched(pending.watcher()), pending.clone());
        let work = move || finished.finish(catch_panic(|| save(&writer, &context, details)));
        if let Err(error) = new_thread("tensorkeep-save").and_then(|thread| thread.spawn(work).map_err(no_thread)) {
            pending.finish(Err(error));
            self.wait()?;
        }
        Ok(pending)
    }

    pub(super) fn launch(&self, details: &Details) -> Result<Pending> {
        self.wait()?;
        self.look_up_scores()?;
        let (mut state, pending) = (self.state()?, Pending::new());
        state.best_scores.iter_mut().for_each(|best_scores| best_scores.insert(&details.metrics));
        state.move_to(details.step);
        self.writer.late_metrics.begin_save();
        state.in_flight = Some((pending.clone(), details.clone()));
        Ok(pending)
    }

    /// Returns once no save is in flight. Fails if the last one did, unless that was reported before.
    pub fn wait(&self) -> Result<()> {
        let Some((pending, details)) = self.state().ok().and_then(|state| state.in_flight.clone()) else {
            return Ok(());
        };
        let failure = pending.wait(None, &*self.context.watcher)?.and_then(|outcome| outcome.as_ref().err());
        let mut state = self.state()?;
        state.in_flight = None;
        state.forget_scores();
        let Some(failure) = failure else { return Ok(()) };
        self.writer.late_metrics.direct_to(None);
        if *failure.kind() == ErrorKind::RunTakenOver {
            state.unsaved = None;
        } else if state.step == details.step {
            state.unsaved.get_or_insert(details.metrics);
        }
        if pending.is_new() { Err(failure.clone()) } else { Ok(()) }
    }
}
