//! What an attempt does to the store: it records its start and end, saves, and applies its `Keep`.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::heartbeat::Heartbeat;
use super::late_metrics::LateMetrics;
use super::purged;
use super::rules::{self, StricterRules};
use crate::catalog::retention::Candidate;
use crate::catalog::{Catalog, Checkpoint};
use crate::checkpoint::save::{Committed, Save, SavingAttempt, TensorSource};
use crate::chunks::Context;
use crate::curves::Recorder;
use crate::maintenance::gc::{self, Reach};
use crate::schema::keep::Retention;
use crate::schema::log::Change;
use crate::schema::record::{self, Config, Details, Start, Status};
use crate::schema::{heartbeat, layout};
use crate::training::mirroring::WorkerState;
use crate::tree::State;
use crate::util::error::{ErrorKind, Result};
use crate::util::id::Id;
use crate::util::process::{PerProcess, lock};

/// How often an attempt lists the store, to find the leftovers of killed saves and the files that a purge deleted.
const LEFTOVERS_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct AttemptWriter {
    pub start: Start,
    pub recorder: Recorder,
    /// Whether the user left `keep` out.
    pub(super) keep_is_default: bool,
    settled_keep: OnceLock<Retention>,
    /// The settings that a trainer reports of itself. They are recorded under those of the user.
    pub(super) reported_config: Config,
    heartbeat: PerProcess<Mutex<Option<Heartbeat>>>,
    pub(super) late_metrics: LateMetrics,
    pub(super) warning_for_first_tick: Mutex<Option<String>>,
    started: AtomicBool,
    branch: AtomicU32,
    saved_nan: AtomicBool,
    leftovers_cleared: Mutex<Option<Instant>>,
    looked_for_purged: Mutex<Option<Instant>>,
    mirror_worker: OnceLock<Arc<WorkerState>>,
    /// The checkpoint on its way to the mirror, and whether retention would have dropped it meanwhile.
    protected: Mutex<Option<(Id, bool)>>,
}

impl AttemptWriter {
    pub fn new(start: Start, recorder: Recorder) -> Self {
        let (settled_keep, late_metrics, started, saved_nan, leftovers_cleared, mirror_worker, protected) =
            Default::default();
        Self {
            start,
            recorder,
            keep_is_default: false,
            settled_keep,
            reported_config: Config::new(),
            heartbeat: PerProcess::default(),
            late_metrics,
            warning_for_first_tick: Mutex::default(),
            started,
            branch: AtomicU32::new(1),
            saved_nan,
            leftovers_cleared,
            looked_for_purged: Mutex::default(),
            mirror_worker,
            protected,
        }
    }

    pub(super) fn with(start: Start, recorder: Recorder, keep_is_default: bool, reported_config: Config) -> Self {
        Self { keep_is_default, reported_config, ..Self::new(start, recorder) }
    }

    /// Makes each save wake this mirror worker.
    pub fn set_mirror_worker(&self, mirror_worker: Arc<WorkerState>) {
        let _ = self.mirror_worker.set(mirror_worker);
    }

    pub fn wake_mirror_worker(&self) {
        if let Some(worker) = self.mirror_worker.get() {
            worker.request_sync();
        }
    }

    /// Delays dropping this checkpoint. Otherwise a mirror that is slower than the saves would never get a whole one.
    pub fn protect(&self, checkpoint: Id) {
        *lock(&self.protected) = Some((checkpoint, false));
    }

    pub fn leave_out_protected(&self, expired: &mut Vec<Id>) {
        if let Some((protected, is_due)) = &mut *lock(&self.protected) {
            *is_due |= expired.contains(protected);
            expired.retain(|checkpoint| checkpoint != protected);
        }
    }

    /// Ends [`protect`](Self::protect), and drops the checkpoint if it has expired. After a failure the next save does.
    pub fn unprotect(&self, context: &Context) {
        let Some((protected, true)) = lock(&self.protected).take() else { return };
        let dropped = context.transact(|catalog| {
            let is_expired = catalog.checkpoints.get(&protected).is_some_and(|saved| match saved.record.tracker {
                Some(_) => saved.held && !saved.pinned && saved.versions.is_empty(),
                None => self.expired(catalog).contains(&protected),
            });
            catalog.check_complete()?;
            Ok((if is_expired { vec![Change::Drop { checkpoints: vec![protected] }] } else { Vec::new() }, ()))
        });
        let _ = dropped.and_then(|()| self.clean_up(context, false));
    }

    /// The attempt's rules. Default rules inherit the run's `best` rule when the start is recorded.
    pub fn keep(&self) -> Option<&Retention> {
        self.settled_keep.get().or(self.start.keep.as_ref())
    }

    /// The rules that the attempt has, or would have if it started now.
    fn keep_in(&self, catalog: &Catalog) -> Option<Retention> {
        match &self.start.keep {
            Some(default) if self.keep_is_default && !self.start.restart && !self.has_begun() => {
                Some(default.inheriting(catalog.best_rules(&self.start.run)))
            }
            _ => self.keep().cloned(),
        }
    }

    /// The config to record. If the user gives none, what the run had stays besides the reported settings.
    fn config_in(&self, catalog: &Catalog) -> Option<Config> {
        if self.reported_config.is_empty() {
            return self.start.config.clone();
        }
        let before = catalog.runs.get(&self.start.run).and_then(|run| run.listed_attempts().last());
        let before = before.filter(|_| self.start.config.is_none()).map(|attempt| (*attempt.config).clone());
        let layers = [before, Some(self.reported_config.clone()), self.start.config.clone()];
        Some(layers.into_iter().flatten().flatten().collect())
    }

    /// Records the start, unless the log has it.
    pub fn begin(&self, context: &Context) -> Result<()> {
        context.read_or_empty(|catalog| catalog.check_writable())?;
        layout::ensure(&*context.storage)?;
        let keep = context.transact(|catalog| {
            let keep = self.keep_in(catalog);
            // If a damaged entry held the start, recording it again must not restart the run a second time.
            let restart = self.start.restart && !self.has_begun();
            let start = Start { restart, keep: keep.clone(), config: self.config_in(catalog), ..self.start.clone() };
            Ok((if self.is_known_to(catalog) { Vec::new() } else { vec![Change::Start(Box::new(start))] }, keep))
        })?;
        if let Some(keep) = keep {
            let _ = self.settled_keep.set(keep);
        }
        if !self.started.swap(true, Relaxed) {
            // Without the thread, the run only looks dead between its saves.
            *lock(self.heartbeat.get()) = Heartbeat::start(context, self.start.id, heartbeat::INTERVAL).ok();
        }
        Ok(())
    }

    /// Like [`begin`](Self::begin), but makes no request if the cached catalog has the start.
    pub fn begin_unless_known(&self, context: &Context) -> Result<()> {
        if self.has_begun() && context.peek(|catalog| self.is_known_to(catalog)) { Ok(()) } else { self.begin(context) }
    }

    fn is_known_to(&self, catalog: &Catalog) -> bool {
        catalog.runs.get(&self.start.run).is_some_and(|run| run.position(self.start.id).is_some())
    }

    /// Warns, now or at the first tick, if the rules would drop older checkpoints in one of `stores`.
    pub fn warn_of_stricter_rules(&self, stores: &[&Context]) -> Result<()> {
        for context in stores {
            match self.stricter_rules(context)? {
                Some(StricterRules { warning, is_urgent: true }) => context.watcher.warning(&warning),
                Some(StricterRules { warning, .. }) => *lock(&self.warning_for_first_tick) = Some(warning),
                None => continue,
            }
            break;
        }
        Ok(())
    }

    fn stricter_rules(&self, context: &Context) -> Result<Option<StricterRules>> {
        let Start { run, keep: Some(_), restart: false, .. } = &self.start else { return Ok(None) };
        let changed_rules = context.for_run(run).read_or_empty(|catalog| {
            Ok(self
                .keep_in(catalog)
                .filter(|keep| catalog.runs.get(run).is_some_and(|known| known.keep() != Some(keep))))
        })?;
        let Some(keep) = changed_rules else { return Ok(None) };
        context.read(|catalog| Ok(rules::stricter_rules(catalog, run, &keep, self.keep_is_default)))
    }

    /// Marks purged checkpoints before retention ranks them. A failure must not stop a save.
    pub fn look_for_purged(&self, context: &Context) {
        if lock(&self.looked_for_purged).is_none_or(|when| when.elapsed() >= LEFTOVERS_INTERVAL) {
            *lock(&self.looked_for_purged) = Some(Instant::now());
            let _ = purged::mark_purged(context, &self.start.run);
        }
    }

    /// Call after a restore, while no save is in flight.
    pub fn begin_branch(&self) {
        self.branch.fetch_add(1, Relaxed);
    }

    pub fn has_begun(&self) -> bool {
        self.started.load(Relaxed)
    }

    pub fn end(&self, context: &Context, status: Status) -> Result<()> {
        let end = Change::End { run: self.start.run.clone(), attempt: self.start.id, status, ended: record::now() };
        let heartbeat = lock(self.heartbeat.get()).take();
        context.transact(|_| Ok((vec![end.clone()], ())))?;
        heartbeat.into_iter().for_each(|heartbeat| heartbeat.stop(context));
        Ok(())
    }

    /// Saves a whole state. Once the checkpoint is durable, a failure of retention or clean-up is only a warning.
    pub fn save(
        &self,
        context: &Context,
        state: &State,
        source: &mut dyn TensorSource,
        details: Details,
    ) -> Result<Checkpoint> {
        self.begin_unless_known(context)?;
        self.look_for_purged(context);
        self.recorder.flush_in(context)?;
        let save = Save { context, run: &self.start.run, attempt: Some(self), state, details };
        let committed = match save.run(source) {
            // What a killed attempt left behind may be just what fills the disk.
            Err(error) if error.is_out_of_space() && self.clean_up(context, true).is_ok_and(|freed| freed > 0) => {
                save.run(source)
            }
            other => other,
        }?;
        Ok(self.after_save(context, state, committed))
    }

    pub fn after_save(&self, context: &Context, state: &State, committed: Committed) -> Checkpoint {
        let Committed { checkpoint, nan_in, retired } = committed;
        let had_nan = self.saved_nan.swap(nan_in.is_some(), Relaxed);
        if let Some(tensor) = nan_in.filter(|_| !had_nan) {
            let (label, path) = (checkpoint.label(), &state.tensor_paths()[tensor]);
            context.watcher.warning(&format!(
                "{label} holds NaN in {path}; the newest checkpoint without NaN, if there is one, is kept\n\
                 hint: `tensorkeep ls` shows it, and `tensorkeep rewind` goes back to it"
            ));
        }
        self.late_metrics.finish_save(context, checkpoint.id);
        let mut left = 0;
        if gc::delete(context, retired.keys(), &mut left).is_err() || left > 0 {
            // Only a listing can find the undeleted files again, so the next clean-up makes one.
            lock(&self.leftovers_cleared).take();
        }
        self.apply_retention(context);
        checkpoint
    }

    /// Applies the attempt's `Keep`, cleans up, and wakes the mirror worker. A failure is only a warning.
    pub fn apply_retention(&self, context: &Context) {
        let applied = self.drop_expired(context).and_then(|()| {
            let is_due = lock(&self.leftovers_cleared).is_none_or(|when| when.elapsed() >= LEFTOVERS_INTERVAL);
            let has_work =
                is_due || context.peek(|catalog| catalog.has_dropped_content() || catalog.check_complete().is_err());
            if has_work { self.clean_up(context, false) } else { Ok(0) }
        });
        match applied {
            Err(error) if *error.kind() == ErrorKind::Interrupted => {}
            Err(error) => context.watcher.warning(&error.context("could not delete old checkpoints").to_string()),
            Ok(_) => {}
        }
        self.wake_mirror_worker();
    }

    /// The checkpoints that the attempt's `Keep` drops. After a takeover there are none: the newer attempt decides.
    pub fn expired(&self, catalog: &Catalog) -> Vec<Id> {
        self.expired_after(catalog, &[])
    }

    fn expired_after(&self, catalog: &Catalog, coming: &[Candidate]) -> Vec<Id> {
        let Start { run, id, .. } = &self.start;
        let known = catalog.runs.get(run).filter(|known| known.check_owner(run, *id).is_ok());
        let Some((keep, known)) = self.keep().zip(known) else { return Vec::new() };
        let mut expired = catalog.expired(run, keep, coming);
        // What a `prune` beside this attempt has chosen to keep stays too.
        if let Some(pruned) = known.pruned_since(known.position(*id)) {
            let also_expired: HashSet<Id> = catalog.expired(run, pruned, coming).into_iter().collect();
            expired.retain(|id| also_expired.contains(id));
        }
        expired
    }

    fn drop_expired(&self, context: &Context) -> Result<()> {
        // The commit has usually dropped them already.
        if context.peek(|catalog| self.expired(catalog).is_empty()) {
            return Ok(());
        }
        context.transact(|catalog| {
            let mut checkpoints = self.expired(catalog);
            self.leave_out_protected(&mut checkpoints);
            if checkpoints.is_empty() {
                return Ok((Vec::new(), ()));
            }
            catalog.check_complete().map(|()| (vec![Change::Drop { checkpoints }], ()))
        })
    }

    /// Returns the bytes freed.
    pub fn clean_up(&self, context: &Context, is_short_of_space: bool) -> Result<u64> {
        let cleared = lock(&self.leftovers_cleared)
            .take()
            .filter(|when| when.elapsed() < LEFTOVERS_INTERVAL && !is_short_of_space);
        let collected = gc::collect(context, if cleared.is_some() { Reach::Dropped } else { Reach::Leftovers })?;
        *lock(&self.leftovers_cleared) = (collected.left == 0).then(|| cleared.unwrap_or_else(Instant::now));
        Ok(collected.freed)
    }
}

impl SavingAttempt for AttemptWriter {
    fn id(&self) -> Id {
        self.start.id
    }

    fn branch(&self) -> u32 {
        self.branch.load(Relaxed)
    }

    fn replaced_by(&self, catalog: &Catalog, new: Candidate) -> Vec<Id> {
        let mut checkpoints = self.expired_after(catalog, &[new]);
        self.leave_out_protected(&mut checkpoints);
        checkpoints
    }

    fn has_mirror(&self) -> bool {
        self.mirror_worker.get().is_some()
    }
}
