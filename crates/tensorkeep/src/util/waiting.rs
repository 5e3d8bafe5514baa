//! Waiting for a network in a way that an interruption can end.
//!
//! Only the thread that called the store may ask the watcher. It passes the answer on to the threads that it started.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::error::{Error, Result, catch_panic};
use super::parallel::{POLL, new_thread, no_thread, start_some};
use super::watch::Watcher;

/// How many reads of a remote store one operation has in flight. They wait for the network, not for a core.
pub(crate) const READS_IN_FLIGHT: usize = 16;

const THREAD_NAME: &str = "tensorkeep-net";

thread_local! {
    static CANCEL_TOKEN: OnceCell<CancelToken> = const { OnceCell::new() };
}

/// Tells a group of the engine's threads to give up.
#[derive(Clone, Default)]
pub(crate) struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// From now on, waits on this thread look here and never at a watcher.
    pub fn set_for_this_thread(&self) {
        CANCEL_TOKEN.with(|token| _ = token.set(self.clone()));
    }
}

/// Fails if this thread should give up.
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

/// For `work` that cannot be stopped. After an interruption it goes on unheard, until it ends by itself.
pub(crate) fn run_abandonable<T: Send + 'static>(
    watcher: &dyn Watcher,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    check(watcher)?;
    let (report, reports) = crossbeam_channel::bounded(1);
    new_thread(THREAD_NAME)?.spawn(move || _ = report.send(catch_panic(|| Ok(work())))).map_err(no_thread)?;
    receive(watcher, &reports)?.ok_or_else(|| Error::internal("a thread vanished"))?
}

/// For `work` that holds a lock while it waits: a watcher may run code that wants the same lock.
pub(crate) fn run_interruptible<T: Send>(watcher: &dyn Watcher, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let stop = CancelToken::default();
    thread::scope(|scope| {
        let (report, reports) = crossbeam_channel::bounded(1);
        let work = || {
            stop.set_for_this_thread();
            work()
        };
        new_thread(THREAD_NAME)?.spawn_scoped(scope, move || _ = report.send(catch_panic(work))).map_err(no_thread)?;
        let outcome = receive(watcher, &reports).inspect_err(|_| stop.set());
        outcome?.ok_or_else(|| Error::internal("a thread vanished"))?
    })
}

/// Does `work` on several items at once, and returns the results in their order. The first error stops all.
pub(crate) fn par_map<I: Sync, T: Send>(
    watcher: &dyn Watcher,
    items: &[I],
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (stop, next) = (CancelToken::default(), AtomicUsize::new(0));
    let mut done = Vec::with_capacity(items.len());
    thread::scope(|scope| {
        let (report, reports) = crossbeam_channel::unbounded();
        let (stop, next, work) = (&stop, &next, &work);
        let threads = std::iter::repeat_n(report, items.len().min(READS_IN_FLIGHT)).map(|report| {
            move || {
                stop.set_for_this_thread();
                let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                for number in numbers.take_while(|&number| number < items.len() && !stop.is_set()) {
                    let _ = report.send((number, catch_panic(|| work(&items[number]))));
                }
            }
        });
        start_some(scope, THREAD_NAME, threads)?;
        let mut gather = || {
            while let Some((number, outcome)) = receive(watcher, &reports)? {
                done.push((number, outcome?));
                check(watcher)?;
            }
            Ok::<_, Error>(())
        };
        gather().inspect_err(|_| stop.set())
    })?;
    done.sort_by_key(|(number, _)| *number);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
