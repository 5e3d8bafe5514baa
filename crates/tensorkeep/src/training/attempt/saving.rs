//! Starting a save, and waiting for it. One is in flight at a time.

use std::sync::Arc;

use super::{ActiveSave, Attempt, Contents, LoopState, Pending, Snapshot, StagingBuffer, decline_save};
use crate::checkpoint::save::TensorSource;
use crate::schema::record::Details;
use crate::training::mirroring::MirrorWorker;
use crate::training::ranks::Job;
use crate::tree::State;
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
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

    /// The memory that [`reserve`](Self::reserve) got ready, for a device to pin before the first save.
    #[doc(hidden)]
    pub fn reserved(&self) -> Result<Option<Arc<StagingBuffer>>> {
        Ok(lock(&self.state()?.idle_buffer).clone())
    }

    /// How many saves have failed as [`ErrorKind::Torn`]. Once a save is planned, all ranks have the same count.
    #[doc(hidden)]
    pub fn torn_saves(&self) -> Result<u64> {
        Ok(self.state()?.torn_saves)
    }

    /// The step of the last restore, or 0.
    #[doc(hidden)]
    pub fn first_step(&self) -> Result<u64> {
        Ok(self.state()?.first_step)
    }

    /// Waits for the save in flight, checks that another may begin, and completes its `details`.
    ///
    /// The step defaults to the last, and the metrics of that step's tick are added. Returns `None` if read-only.
    pub fn plan_save(&self, mut details: Details) -> Result<Option<Details>> {
        details.check()?;
        self.wait_at(details.step, &details.metrics)?;
        self.prepare(&details.metrics)?;
        let step = *details.step.get_or_insert(self.step()?);
        if !self.writer.recorder.has_stale_scores() {
            self.record(step, &details.metrics)?;
        }
        let mut state = self.state()?;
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

    /// Runs `save`, which plans a save, captures the state and begins to write it. Every rank must call this.
    ///
    /// If `save` fails before it has begun, the other ranks are told, since they would wait for this one.
    pub fn save_on_all_ranks<T>(&self, save: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.ranks.has_peers() {
            return save();
        }
        let is_interrupted = |error: &Error| *error.kind() == ErrorKind::Interrupted;
        // Other ranks may have reported a failure of the last save already, so it must not keep this rank from the next.
        let last_save = match self.wait_to_go_on() {
            Err(error) if is_interrupted(&error) => return Err(error),
            outcome => outcome,
        };
        self.ranks.reset_timer();
        let begun_before = self.state()?.saves_begun;
        let outcome = catch_panic(save);
        if let Err(error) = &outcome
            && !is_interrupted(error)
            && self.state()?.saves_begun == begun_before
        {
            decline_save(self.ranks.group.saves(), &error.to_string());
        }
        if let (Err(earlier), Err(_)) = (&last_save, &outcome) {
            self.context.watcher.warning(&earlier.clone().context("the save before this one failed too").to_string());
            return outcome;
        }
        last_save.and(outcome)
    }

    /// Saves without a copy, and returns once that is durable. `details` come from [`plan_save`](Self::plan_save).
    pub fn save(&self, state: &State, source: &mut dyn TensorSource, details: Details) -> Result<Pending> {
        self.check_is_alone()?;
        let save = self.begin_save(details)?;
        let pending = save.pending.clone();
        save.run(|save| save.write_whole(state, source));
        self.wait_for_save().map(|()| pending)
    }

    /// Like [`save`](Self::save), for a whole state or for a rank's share.
    pub fn save_from(&self, contents: Contents, source: &mut dyn TensorSource, details: Details) -> Result<Pending> {
        let save = self.begin_save_of(&contents, details)?;
        let pending = save.pending.clone();
        save.run(|save| save.write(contents, self.ranks.group.saves(), source));
        self.wait_for_save().map(|()| pending)
    }

    /// Returns an empty snapshot for a copy of `state`, in memory that is reused from save to save.
    pub fn snapshot(&self, state: State) -> Result<Snapshot> {
        state.check()?;
        self.wait_for_save()?;
        let idle_buffer = self.state()?.idle_buffer.clone();
        Snapshot::new(state, idle_buffer)
    }

    /// Saves a filled snapshot on another thread. `details` come from [`plan_save`](Self::plan_save).
    pub fn save_in_background(&self, snapshot: Snapshot, details: Details) -> Result<Pending> {
        let (state, source) = snapshot.into_source()?;
        self.save_in_background_from(Contents::Whole(state), source, details)
    }

    /// Like [`save_from`](Self::save_from), on another thread. The bytes that `source` lends must not change while it lives.
    pub fn save_in_background_from(
        &self,
        contents: Contents,
        source: impl TensorSource + Send + 'static,
        details: Details,
    ) -> Result<Pending> {
        let mut save = self.begin_save_of(&contents, details)?;
        save.move_to_background();
        let (pending, group) = (save.pending.clone(), self.ranks.group.clone());
        let job = Job::new(false, move || {
            save.run(move |save| {
                // The source is dropped here, so that its memory is free again when the save is seen to end.
                let mut source = source;
                save.write(contents, group.saves(), &mut source)
            });
        });
        if self.ranks.group.spawn(job.clone()).is_err() {
            // Other ranks may be waiting for this save, so it runs here instead.
            job.run();
            if pending.done() {
                self.wait_for_save()?;
            }
        }
        Ok(pending)
    }

    fn check_is_alone(&self) -> Result<()> {
        if self.ranks.is_alone() {
            return Ok(());
        }
        Err(Error::invalid("a rank cannot save a whole state").hint("save its share, from `WritePlan::split`"))
    }

    fn begin_save_of(&self, contents: &Contents, details: Details) -> Result<ActiveSave> {
        if matches!(contents, Contents::Whole(_)) {
            self.check_is_alone()?;
        }
        self.begin_save(details)
    }

    pub(crate) fn begin_save(&self, details: Details) -> Result<ActiveSave> {
        self.wait_for_save()?;
        self.look_up_scores()?;
        let (mut state, pending) = (self.state()?, Pending::new());
        if let Some(best_scores) = &mut state.best_scores {
            best_scores.insert(&details.metrics);
        }
        state.move_to(details.step);
        details.step.into_iter().for_each(|step| self.writer.recorder.note_save(step));
        state.saves_begun += 1;
        self.writer.late_metrics.begin_save();
        state.in_flight = Some((pending.clone(), details.clone()));
        Ok(ActiveSave { context: self.context.clone(), writer: self.writer.clone(), details, pending })
    }

    /// Returns once no save is in flight, and all points are written. Fails if the last save did, unless that was reported before.
    pub fn wait(&self) -> Result<()> {
        let waited = self.wait_for_save().and_then(|()| self.raise_tear());
        self.with_all_ranks_if_stopping(waited.and_then(|()| self.flush_history()))
    }

    fn raise_tear(&self) -> Result<()> {
        self.state().ok().and_then(|mut state| state.unraised_tear.take()).map_or(Ok(()), Err)
    }

    /// After a signal, each rank also waits for the others, since a launcher kills them all once one exits.
    pub(super) fn with_all_ranks_if_stopping(&self, waited: Result<()>) -> Result<()> {
        if self.ranks.signal().is_some() { self.ranks.all_succeed_unless_interrupted(waited) } else { waited }
    }

    /// A torn save is no reason to end training, since another takes its place. None does for one with a name.
    pub(super) fn wait_to_go_on(&self) -> Result<()> {
        let is_named = |state: &LoopState| state.in_flight.as_ref().is_some_and(|(_, details)| details.name.is_some());
        let has_name = self.state().is_ok_and(|state| is_named(&state));
        match self.wait_for_save() {
            Err(error) if error.is_torn() && !has_name => {
                self.state()?.unraised_tear = Some(error.clone());
                self.context.watcher.warning(&error.context("saving again, with a safer copy").to_string());
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) fn wait_for_save(&self) -> Result<()> {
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
        } else if failure.is_torn() {
            // The live state is no longer that of the save's step, so only a later step can take its place.
            (state.torn_saves, state.owes_save) = (state.torn_saves + 1, true);
        } else if state.step == details.step {
            state.unsaved.get_or_insert(details.metrics);
        }
        if pending.is_new() { Err(failure.clone()) } else { Ok(()) }
    }
}
