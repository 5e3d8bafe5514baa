//! Runs jobs on short-lived threads while the calling thread reports progress and listens for interruption.
//!
//! There is no standing pool, so there is nothing for a forked child to inherit.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crossbeam_channel::RecvTimeoutError;

use super::error::{Error, ErrorKind, Result, catch_panic};
use super::headroom;
use super::process::lock;
use super::waiting::{self, CancelToken};
use super::watch::Watcher;

/// How often a waiting thread checks for an interruption.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// Each thread holds a few MiB of scratch space; this bounds their sum.
const MAX_THREADS: usize = 16;

/// Rust's default stack size for a thread.
const STACK: usize = 2 << 20;

/// How many threads are worth starting for `bytes` of work, if one should get at least `share` of them.
pub(crate) fn threads_for(bytes: u64, share: u64) -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    bytes.div_ceil(share).clamp(1, cores as u64) as usize
}

/// Doubles `cpu_threads` for large jobs, since each thread then spends part of its time waiting for the disk.
pub(crate) fn threads_with_disk(bytes: u64, cpu_threads: usize) -> usize {
    if bytes >= 64 << 20 { (2 * cpu_threads).min(MAX_THREADS) } else { cpu_threads }
}

pub(crate) fn no_thread(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("cannot start a thread: {cause}"))
        .hint("free some memory, or raise the limit on processes")
}

/// Fails if there is no memory for the thread, since a thread that starts without any aborts the process.
pub(crate) fn new_thread(name: &str) -> Result<thread::Builder> {
    headroom::check(STACK)?;
    Ok(thread::Builder::new().name(name.into()))
}

/// Runs `jobs` on a thread each. They must take their work from one queue, since the system may not let all start.
pub(crate) fn start_some<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    name: &str,
    jobs: impl ExactSizeIterator<Item = impl FnOnce() + Send + 'scope>,
) -> Result<()> {
    let affordable = headroom::threads(jobs.len());
    for (running, job) in jobs.take(affordable).enumerate() {
        match new_thread(name).and_then(|thread| thread.spawn_scoped(scope, job).map_err(no_thread)) {
            Ok(_) => {}
            Err(error) if running == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(())
}

type ThreadWork<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// A long operation with one progress count, which may span several calls of [`Task::run`].
pub(crate) struct Task<'a> {
    watcher: &'a dyn Watcher,
    /// `None` if it reports no progress.
    name: Option<&'static str>,
    total: u64,
    done: AtomicU64,
}

impl<'a> Task<'a> {
    pub fn new(watcher: &'a dyn Watcher, name: &'static str, total: u64) -> Self {
        Self { watcher, name: Some(name), total, done: AtomicU64::new(0) }
    }

    /// A task that reports no progress, and so may run on any thread.
    pub fn silent(watcher: &'a dyn Watcher) -> Self {
        Self { watcher, name: None, total: 0, done: AtomicU64::new(0) }
    }

    /// Adds `bytes` to the progress, and fails if the watcher wants to stop. Only the calling thread may use this.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        let done = self.done.fetch_add(bytes, Relaxed) + bytes;
        let Some(name) = self.name else { return waiting::check(self.watcher) };
        self.watcher.progress(name, done.min(self.total), self.total);
        if self.watcher.interrupted() { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Runs `jobs` on `workers`, which get a thread each. `work` returns the bytes done. The first error stops all.
    pub fn run<W: Send, J: Send>(
        &self,
        workers: &mut [W],
        jobs: impl Iterator<Item = J> + Send,
        work: impl Fn(&mut W, J) -> Result<u64> + Sync,
    ) -> Result<()> {
        let jobs = Mutex::new(jobs);
        let stop = CancelToken::default();
        let next_job = || if stop.is_set() { None } else { lock(&jobs).next() };
        let drain = |worker: &mut W| {
            stop.set_for_this_thread();
            while let Some(job) = next_job() {
                self.done.fetch_add(work(worker, job)?, Relaxed);
            }
            Ok(())
        };
        let threads = workers.iter_mut().map(|worker| Box::new(|| drain(worker)) as ThreadWork);
        self.run_threads(threads.collect(), &stop)
    }

    fn run_threads(&self, threads: Vec<ThreadWork>, stop: &CancelToken) -> Result<()> {
        thread::scope(|scope| {
            let (report, reports) = crossbeam_channel::unbounded();
            let threads = threads.into_iter().map(|work| {
                let report = report.clone();
                move || _ = report.send(catch_panic(work))
            });
            let mut outcome = start_some(scope, "tensorkeep", threads);
            drop(report);
            loop {
                if outcome.is_err() {
                    stop.set();
                }
                outcome = match reports.recv_timeout(POLL) {
                    Ok(result) => outcome.and(result),
                    Err(RecvTimeoutError::Timeout) => outcome.and_then(|()| self.advance(0)),
                    Err(RecvTimeoutError::Disconnected) => return outcome.and_then(|()| self.advance(0)),
                };
            }
        })
    }
}
