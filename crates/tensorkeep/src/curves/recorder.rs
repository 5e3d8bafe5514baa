//! Takes the points of one process, and writes them every few seconds on a thread of its own.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::branches::Runs;
use super::buffer::Buffer;
use super::{copy, merge, query};
use crate::chunks::Context;
use crate::schema::history::{self, Branch, BranchId, Contents, Origin, Point, SegmentName};
use crate::schema::layout::{self, Presence};
use crate::schema::record;
use crate::util::error::{Error, ErrorKind, Result, catch_panic};
use crate::util::id::Id;
use crate::util::parallel::{POLL, new_thread};
use crate::util::process::{PerProcess, lock};
use crate::util::waiting;
use crate::util::watch::Unwatched;

const FLUSH_INTERVAL: Duration = Duration::from_secs(3);

/// So many points are written without waiting for the interval.
const FLUSH_AT: usize = 1 << 20;

/// How often the thread looks after the run's older segments.
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);

/// Records the points of an attempt. Trouble with the storage is a warning, and the points wait in memory.
///
/// Clones record into the same attempt, from any thread of the process that started it.
#[derive(Clone)]
pub struct Recorder {
    shared: Arc<Shared>,
    /// Wakes the thread, which ends when this is dropped.
    thread: Arc<PerProcess<Mutex<Option<Sender<()>>>>>,
}

struct Shared {
    context: Context,
    run: String,
    directory: String,
    pid: u32,
    is_enabled: bool,
    input: Mutex<Input>,
    output: Mutex<Output>,
    /// This process's segments that may yet be merged, oldest first. A save never waits for this lock.
    written: Mutex<Vec<(SegmentName, u64)>>,
    to_merge: Mutex<Vec<(SegmentName, u64)>>,
    flushes: AtomicU64,
}

type OpenMirror = Box<dyn Fn() -> Result<Context> + Send>;

struct Input {
    buffer: Buffer,
    /// What earlier branches have left unwritten.
    ended: Vec<Contents>,
    has_thread: bool,
    is_closed: bool,
}

impl Input {
    fn next_branch(&self, id: BranchId, origin: Option<Origin>, sequence: u64) -> Branch {
        let Branch { has_stale_scores, .. } = self.buffer.branch;
        Branch { has_stale_scores, ..branch(id, origin, sequence) }
    }
}

#[derive(Default)]
struct Output {
    /// The branch that was written last, and the name of its last segment.
    last: Option<(Option<BranchId>, SegmentName)>,
    /// A write that failed may yet have happened, so it is repeated with the same bytes.
    unwritten: VecDeque<(SegmentName, Vec<u8>)>,
    is_failing: bool,
    mirror: Option<OpenMirror>,
}

impl Recorder {
    /// `first_step` is the default step of the first point. With `None`, that follows the run's last point.
    pub(crate) fn new(context: &Context, run: &str, id: BranchId, first_step: Option<u64>, is_enabled: bool) -> Self {
        let buffer = Buffer::new(branch(id, None, 0), first_step);
        let shared = Shared {
            context: context.clone(),
            run: run.into(),
            directory: history::directory_of(run),
            pid: std::process::id(),
            is_enabled,
            input: Mutex::new(Input { buffer, ended: Vec::new(), has_thread: false, is_closed: false }),
            output: Mutex::default(),
            written: Mutex::default(),
            to_merge: Mutex::default(),
            flushes: AtomicU64::new(0),
        };
        Self { shared: Arc::new(shared), thread: Arc::default() }
    }

    /// The mirror's own thread ends with the attempt, so points that come later are sent from here.
    pub(crate) fn set_mirror(&self, open: impl Fn() -> Result<Context> + Send + 'static) {
        lock(&self.shared.output).mirror = Some(Box::new(open));
    }

    fn input(&self) -> Result<MutexGuard<'_, Input>> {
        if self.shared.pid != std::process::id() {
            let message = format!("run {:?} is being written by the parent of this forked process", self.shared.run);
            return Err(Error::conflict(message).hint("log in the parent, or start another run here"));
        }
        Ok(lock(&self.shared.input))
    }

    /// [`log`](Self::log), if that can be done without waiting, reading or warning. Returns whether it was done.
    pub fn quick_log(&self, metrics: &[(&str, f64)], step: Option<u64>) -> bool {
        let Ok(mut input) = self.input() else { return false };
        let is_quiet =
            (input.has_thread || !self.shared.is_enabled) && !input.is_closed && input.buffer.warnings.is_empty();
        let names = metrics.iter().map(|(name, _)| *name);
        let Some(Ok(Some(step))) = is_quiet.then(|| input.buffer.step_for(names, step)) else { return false };
        self.add(&mut input, metrics, step, SystemTime::now());
        true
    }

    /// Records one point for each metric. The step defaults to the last tick, and without ticks it counts up.
    ///
    /// Once the attempt has ended, they are written before this returns.
    pub fn log(&self, metrics: &[(&str, f64)], step: Option<u64>) -> Result<()> {
        let step = self.step_for(&Vec::from_iter(metrics.iter().map(|(name, _)| *name)), step)?;
        self.log_at(metrics, step, SystemTime::now())
    }

    /// The step that [`log`](Self::log) would give these names, for values that [`log_at`](Self::log_at) gets later.
    pub fn step_for(&self, names: &[&str], step: Option<u64>) -> Result<u64> {
        loop {
            let mut input = self.input()?;
            if let Some(step) = input.buffer.step_for(names.iter().copied(), step)? {
                return Ok(step);
            }
            let origin = input.buffer.branch.origin.clone();
            drop(input);
            let found = self.look_up_step(origin.as_ref()).or_else(|error| match error.kind() {
                ErrorKind::Interrupted => Err(error),
                _ => {
                    self.shared.context.watcher.warning(&error.context("steps may be counted twice").to_string());
                    Ok(None)
                }
            })?;
            let (step, is_tick) = found.unwrap_or((origin.map_or(0, |origin| origin.step), false));
            self.input()?.buffer.go_on_at(step, is_tick);
        }
    }

    /// The default step to go on with, and whether it is that of a tick.
    fn look_up_step(&self, origin: Option<&Origin>) -> Result<Option<(u64, bool)>> {
        let Shared { context, run, is_enabled: true, .. } = &*self.shared else { return Ok(None) };
        let Some(origin) = origin else { return query::next_step(context, run).map(|step| Some((step, false))) };
        let runs = super::despite_merges(|| Runs::load(context, &[&origin.run]))?;
        let branch = runs.0.get(&origin.run).and_then(|run| run.branch(origin.branch));
        let saves = branch.into_iter().flat_map(|branch| &branch.segments).flat_map(|segment| &segment.index.saves);
        let count = saves.filter(|save| save.step == origin.step).filter_map(|save| save.count).max();
        let tick = branch.filter(|branch| branch.has_ticked).map(|_| (origin.step, true));
        Ok(count.map(|count| (count, false)).or(tick))
    }

    /// Records values that were logged at `time`.
    pub fn log_at(&self, metrics: &[(&str, f64)], step: u64, time: SystemTime) -> Result<()> {
        metrics.iter().try_for_each(|(name, _)| record::check_text("metric name", name))?;
        let mut input = self.input()?;
        let is_due = self.add(&mut input, metrics, step, time);
        let is_closed = input.is_closed;
        if !is_closed && !input.has_thread && input.buffer.waiting > 0 {
            input.has_thread = self.start_thread();
            if is_due {
                self.wake();
            }
        }
        drop(input);
        self.pass_on_warnings();
        if is_closed { self.flush_late() } else { Ok(()) }
    }

    /// Returns whether the points are to be written at once.
    fn add(&self, input: &mut Input, metrics: &[(&str, f64)], step: u64, time: SystemTime) -> bool {
        if !self.shared.is_enabled {
            return false;
        }
        let time = time.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as i64);
        let before = input.buffer.waiting;
        metrics.iter().for_each(|&(name, value)| input.buffer.add(name, Point { step, value, time }));
        let is_due =
            std::mem::take(&mut input.buffer.is_urgent) || (before < FLUSH_AT && input.buffer.waiting >= FLUSH_AT);
        if is_due {
            self.wake();
        }
        is_due
    }

    fn wake(&self) {
        let _ = lock(self.thread.get()).as_ref().map(|wake| wake.try_send(()));
    }

    /// Notes that training has finished `step`, which becomes the default step.
    pub fn note_tick(&self, step: u64) {
        if let Ok(mut input) = self.input() {
            input.buffer.note_tick(step);
        }
    }

    /// For a trainer that goes on without a load: its state is that of `step`, and not of the checkpoint before.
    #[doc(hidden)]
    pub fn go_on_from(&self, step: u64) {
        if let Some(origin) = self.input().ok().as_deref_mut().and_then(|input| input.buffer.branch.origin.as_mut()) {
            origin.step = step;
        }
    }

    /// For a trainer that saves with the latest value of a metric, whichever step that is from.
    #[doc(hidden)]
    pub fn note_stale_scores(&self) {
        if let Ok(mut input) = self.input() {
            input.buffer.branch.has_stale_scores = true;
        }
    }

    pub(crate) fn has_stale_scores(&self) -> bool {
        self.input().is_ok_and(|input| input.buffer.branch.has_stale_scores)
    }

    pub(crate) fn note_save(&self, step: u64) {
        if let Ok(mut input) = self.input() {
            input.buffer.note_save(step);
        }
    }

    /// The number in a file's name may count in other units than the points do.
    pub(crate) fn note_tracked_save(&self, step: u64) {
        if let Ok(mut input) = self.input() {
            input.buffer.mark_ahead(step, step);
        }
    }

    /// Call once a loop ticks or saves. What it has logged without a restore could not be placed on the run's line.
    pub(crate) fn enter_loop(&self, id: BranchId, sequence: u64) {
        if let Some(input) = self.input().ok().as_deref_mut().filter(|input| input.buffer.branch.id.number.is_none()) {
            input.ended.extend(input.buffer.take());
            input.buffer.branch = input.next_branch(id, None, sequence);
        }
    }

    /// Call after each restore. `sequence` is the run's next sequence number.
    pub(crate) fn begin_branch(&self, id: BranchId, origin: Option<Origin>, step: u64, sequence: u64) {
        let Ok(mut guard) = self.input() else { return };
        let input = &mut *guard;
        input.ended.extend(input.buffer.take());
        // The log does not tell a fork from a run that has only taken weights.
        let is_fork = origin.as_ref().is_some_and(|origin| origin.run != self.shared.run);
        let (count, warnings) = (origin.is_none().then_some(step), std::mem::take(&mut input.buffer.warnings));
        input.buffer = Buffer::new(input.next_branch(id, origin, sequence), count);
        (input.buffer.must_be_written, input.buffer.warnings) = (is_fork && self.shared.is_enabled, warnings);
    }

    /// The caller has checked that this is the attempt's process. A second check would double the cost of a tick.
    pub(crate) fn note_own_tick(&self, step: u64) {
        lock(&self.shared.input).buffer.note_tick(step);
    }

    /// The caller has checked that this is the attempt's process.
    pub(crate) fn has_warnings(&self) -> bool {
        !lock(&self.shared.input).buffer.warnings.is_empty()
    }

    pub(crate) fn pass_on_warnings(&self) {
        let warnings = self.input().map(|mut input| std::mem::take(&mut input.buffer.warnings));
        warnings.iter().flatten().for_each(|warning| self.shared.context.watcher.warning(warning));
    }

    /// Rises with each segment that is written.
    pub(crate) fn flushes(&self) -> u64 {
        self.shared.flushes.load(Relaxed)
    }

    /// Whether anything has been logged.
    pub(crate) fn is_used(&self) -> bool {
        self.input().is_ok_and(|input| input.has_thread)
    }

    /// Returns once all points so far are durable, or a warning has said why not.
    pub fn flush(&self) -> Result<()> {
        self.flush_in(&self.shared.context)
    }

    /// Like [`flush`](Self::flush), on the thread that `context` reports to.
    pub(crate) fn flush_in(&self, context: &Context) -> Result<()> {
        if self.input().is_err() {
            return Ok(());
        }
        self.shared.flush(context)?.iter().for_each(|warning| context.watcher.warning(warning));
        Ok(())
    }

    fn flush_late(&self) -> Result<()> {
        let (context, before) = (&self.shared.context, self.flushes());
        self.flush()?;
        let mirror = lock(&self.shared.output).mirror.as_ref().filter(|_| self.flushes() > before).map(|open| open());
        match mirror {
            Some(Ok(mirror)) => copy::copy_or_warn(context, &mirror, &self.shared.run),
            Some(Err(error)) => copy::warn_of_failure(context, &self.shared.run, error),
            None => Ok(()),
        }
    }

    /// Flushes, ends the thread, and merges the small segments.
    pub(crate) fn close(&self) -> Result<()> {
        let Ok(mut input) = self.input() else { return Ok(()) };
        input.is_closed = true;
        drop(input);
        lock(self.thread.get()).take();
        self.pass_on_warnings();
        // This is the last try, so a failure is reported even if the one before was.
        let was_failing = std::mem::take(&mut lock_patiently(&self.shared.context, &self.shared.output)?.is_failing);
        self.flush()?;
        if was_failing { Ok(()) } else { self.shared.merge(&self.shared.context, merge::at_close) }
    }

    /// Without the thread, points are still written with each save.
    fn start_thread(&self) -> bool {
        let ((wake, woken), shared) = (crossbeam_channel::bounded(1), self.shared.clone());
        let work = move || {
            let (context, mut tidied) = (shared.context.watched(Arc::new(Unwatched)), None::<Instant>);
            while woken.recv_timeout(FLUSH_INTERVAL) != Err(RecvTimeoutError::Disconnected) {
                // Only a failed flush costs points, and that has a warning of its own.
                let _ = catch_panic(|| {
                    let warning = shared.flush(&context)?;
                    lock(&shared.input).buffer.warnings.extend(warning);
                    shared.merge(&context, merge::as_they_age)?;
                    if tidied.is_none_or(|when| when.elapsed() > TIDY_INTERVAL) {
                        tidied = Some(Instant::now());
                        merge::tidy(&context, &shared.directory, false)?;
                        merge::renew_old(&context, &shared.directory)?;
                    }
                    Ok(())
                });
            }
        };
        *lock(self.thread.get()) = Some(wake);
        new_thread("tensorkeep-points").is_ok_and(|thread| thread.spawn(work).is_ok())
    }
}

impl Shared {
    /// Returns a warning at the first of a series of failures. Only an interruption is an error.
    fn flush(&self, context: &Context) -> Result<Option<String>> {
        let mut output = lock_patiently(context, &self.output)?;
        let written = catch_panic(|| {
            self.write(context, &mut output)?;
            self.encode(&mut output)?;
            self.write(context, &mut output)
        });
        let was_failing = std::mem::replace(&mut output.is_failing, written.is_err());
        match written {
            Err(error) if *error.kind() == ErrorKind::Interrupted => Err(error),
            Err(error) if !was_failing => Ok(Some(format!(
                "the latest points of run {:?} are not written: {}\n\
                 hint: training continues, and they are kept in memory until the write is retried",
                self.run,
                error.message()
            ))),
            _ => Ok(None),
        }
    }

    fn encode(&self, output: &mut Output) -> Result<()> {
        let mut input = lock(&self.input);
        let (ended, latest) = (std::mem::take(&mut input.ended), input.buffer.take());
        drop(input);
        for contents in ended.into_iter().chain(latest).filter(|_| self.is_enabled) {
            let id = contents.branch.as_ref().map(|branch| branch.id);
            let (writer, serial) = match output.last.filter(|(before, _)| *before == id) {
                Some((_, before)) => (before.writer, before.last + 1),
                None => (Id::random()?, 0),
            };
            let name = SegmentName { writer, first: serial, last: serial, is_rest: false };
            // A fork's first segment is never merged, so that two files name its parent.
            let stays_apart = serial == 0 && contents.points.is_empty() && contents.saves.is_empty();
            output.unwritten.push_back((name, contents.encode()?));
            output.last = (!stays_apart).then_some((id, name));
        }
        Ok(())
    }

    fn write(&self, context: &Context, output: &mut Output) -> Result<()> {
        let storage = &*context.storage;
        while let Some((name, bytes)) = output.unwritten.front() {
            let is_first = self.flushes.load(Relaxed) == 0;
            if is_first && output.mirror.is_some() {
                // An attempt with a mirror records its start late.
                layout::ensure(storage)?;
            } else if !storage.is_remote() && layout::look(storage)? == Presence::NoStore {
                // A store that was deleted must not come back as a directory of points.
                return Err(layout::no_store(storage));
            }
            history::create(storage, &name.key(&self.directory), bytes)?;
            lock(&self.to_merge).push((*name, bytes.len() as u64));
            self.flushes.fetch_add(1, Relaxed);
            output.unwritten.pop_front();
        }
        Ok(())
    }

    /// A failure only leaves more files.
    fn merge(&self, context: &Context, choose: merge::Choose) -> Result<()> {
        let mut written = lock_patiently(context, &self.written)?;
        written.append(&mut lock(&self.to_merge));
        match merge::merge_own(context, &self.directory, &mut written, choose) {
            Err(error) if *error.kind() == ErrorKind::Interrupted => Err(error),
            _ => Ok(()),
        }
    }
}

fn branch(id: BranchId, origin: Option<Origin>, sequence: u64) -> Branch {
    Branch::new(id, record::now().as_microsecond(), origin, sequence)
}

/// Whoever holds the lock may be waiting for the network, so the watcher can end this wait.
fn lock_patiently<'a, T>(context: &Context, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(guard)) => return Ok(guard.into_inner()),
            Err(TryLockError::WouldBlock) => waiting::sleep(&*context.watcher, POLL / 25)?,
        }
    }
}
