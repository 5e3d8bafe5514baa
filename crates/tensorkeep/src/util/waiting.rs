//! Waits that an interruption can end.
//!
//! Only the thread that called the store may poll the watcher. It cancels the threads that it started with a token.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::error::{Error, Result, catch_panic};
use super::parallel::{POLL, Task, new_thread, no_thread};
use super::process::lock;
use super::watch::Watcher;

/// How many reads of a remote store one operation has in flight. They are bound by the network, not by cores.
pub(crate) const READS_IN_FLIGHT: usize = 16;

const THREAD_NAME: &str = "tensorkeep-net";

thread_local! {
    static CANCEL_TOKEN: OnceCell<CancelToken> = const { OnceCell::new() };
}

/// Tells a group of worker threads to stop.
#[derive(Clone, Default)]
pub(crate) struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Makes waits on this thread check this token instead of a watcher.
    pub fn set_for_this_thread(&self) {
        CANCEL_TOKEN.with(|token| _ = token.set(self.clone()));
    }
}

/// Fails if this thread has been cancelled or interrupted.
pub(crate) fn check(watcher: &dyn Watcher) -> Result<()> {
    let is_stopped = CANCEL_TOKEN.with(|token| token.get().map(CancelToken::is_set));
    if is_stopped.unwrap_or_else(|| watcher.interrupted()) { Err(Error::interrupted()) } else { Ok(()) }
}

pub(crate) fn sleep(watcher: &dyn Watcher, duration: Duration) -> Result<()> {
    let started = Instant::now();
    while let Some(left) = duration.checked_sub(started.elapsed()) {
        check(watcher)?;
        thread::sleep(left.min(POLL));
    }
    Ok(())
}

/// The next message, or `None` once all senders are gone.
pub(crate) fn receive<T>(watcher: &dyn Watcher, messages: &Receiver<T>) -> Result<Option<T>> {
    loop {
        match messages.recv_timeout(POLL) {
            Ok(message) => return Ok(Some(message)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => check(watcher)?,
        }
    }
}

/// Runs `work` that cannot be stopped on a new thread. An interruption ends the wait, and leaves the thread to finish.
/// From then on, [`check`] fails on that thread.
pub(crate) fn run_abandonable<T: Send + 'static>(
    watcher: &dyn Watcher,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let result = Arc::new(Mutex::new(None));
    let slot = result.clone();
    run_boxed(watcher, Box::new(move || *lock(&slot) = Some(work())))?;
    lock(&result).take().ok_or_else(vanished)
}

// The functions that start threads take trait objects, because generic ones add a lot of compile time.
fn run_boxed(watcher: &dyn Watcher, work: Box<dyn FnOnce() + Send>) -> Result<()> {
    check(watcher)?;
    let (report, reports) = crossbeam_channel::bounded(1);
    let stop = CancelToken::default();
    let token = stop.clone();
    let work = move || {
        token.set_for_this_thread();
        work();
        Ok(())
    };
    new_thread(THREAD_NAME)?.spawn(move || _ = report.send(catch_panic(work))).map_err(no_thread)?;
    receive(watcher, &reports).inspect_err(|_| stop.set())?.ok_or_else(vanished)?
}

/// Runs `work` that waits under a lock on a helper thread, since the watcher may run code that needs the same lock.
pub(crate) fn run_interruptible(watcher: &dyn Watcher, work: &mut (dyn FnMut() -> Result<()> + Send)) -> Result<()> {
    let stop = CancelToken::default();
    thread::scope(|scope| {
        let (report, reports) = crossbeam_channel::bounded(1);
        let work = || {
            stop.set_for_this_thread();
            work()
        };
        new_thread(THREAD_NAME)?.spawn_scoped(scope, move || _ = report.send(catch_panic(work))).map_err(no_thread)?;
        let outcome = receive(watcher, &reports).inspect_err(|_| stop.set());
        outcome?.ok_or_else(vanished)?
    })
}

/// Does `work` on several items at once, and returns the results in their order. The first error stops all.
pub(crate) fn par_map<I: Sync, T: Send>(
    watcher: &dyn Watcher,
    items: &[I],
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let mut results: Vec<Option<T>> = items.iter().map(|_| None).collect();
    let mut workers = vec![(); items.len().min(READS_IN_FLIGHT)];
    Task::silent(watcher).run(&mut workers, items.iter().zip(&mut results), |(), (item, result)| {
        *result = Some(work(item)?);
        Ok(0)
    })?;
    results.into_iter().map(|result| result.ok_or_else(vanished)).collect()
}

fn vanished() -> Error {
    Error::internal("a thread vanished")
}
