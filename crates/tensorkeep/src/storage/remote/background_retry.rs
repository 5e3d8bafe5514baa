//! Longer retries for background saves. Nobody is waiting for them, so they can outlast an outage that fails a command.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::util::error::Error;
use crate::util::watch::Watcher;

/// Work in the background waits for this many timeouts: half an hour, by default.
const TIMEOUTS_IN_BACKGROUND: u32 = 60;

/// Shared by the requests of one piece of work, so that it warns once and waits long only once.
#[derive(Default)]
pub(super) struct BackgroundRetry {
    has_warned: AtomicBool,
    has_given_up: AtomicBool,
}

impl BackgroundRetry {
    /// Whether to keep retrying a request that has `waited` this long, and would otherwise fail with `error`.
    pub fn should_retry(&self, watcher: &dyn Watcher, waited: Duration, timeout: Duration, error: &Error) -> bool {
        if !watcher.is_in_background() || self.has_given_up.load(Relaxed) {
            return false;
        }
        let limit = TIMEOUTS_IN_BACKGROUND * timeout;
        if waited >= limit {
            self.has_given_up.store(true, Relaxed);
            return false;
        }
        if waited >= timeout && !self.has_warned.swap(true, Relaxed) {
            watcher.warning(&format!(
                "a background save is held up: {}\n\
                 hint: it keeps trying for {} seconds, and the next save waits for it",
                error.message(),
                limit.as_secs_f64().ceil()
            ));
        }
        true
    }
}
