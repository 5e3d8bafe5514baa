//! How the engine, which never prints, reports to whoever called it.

/// Receives progress and warnings, and may stop long work.
///
/// The methods are called only on the thread that called the store, and never while the engine holds a lock.
pub trait Watcher: Send + Sync {
    /// Reports that `done` of `total` bytes are finished. `task` is a word such as "verifying".
    fn progress(&self, _task: &'static str, _done: u64, _total: u64) {}

    /// Something is wrong, but the work goes on.
    fn warning(&self, _message: &str) {}

    /// Asked about twenty times a second during long work; `true` ends it with [`ErrorKind::Interrupted`](crate::ErrorKind).
    fn interrupted(&self) -> bool {
        false
    }

    /// Whether this watches background work and only queues its warnings. If so, any thread may send it one.
    #[doc(hidden)]
    fn is_in_background(&self) -> bool {
        false
    }
}

pub(crate) struct Unwatched;

impl Watcher for Unwatched {}
