//! Sends requests to a bucket, and retries those that fail transiently. Every request here is safe to repeat.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use object_store::aws::AmazonS3;

use super::address::Address;
use super::background_retry::BackgroundRetry;
use super::failure::Failure;
use super::settings::{Client, Settings};
use crate::util::error::{Error, Result};
use crate::util::process::{PerProcess, lock};
use crate::util::watch::Watcher;
use crate::util::{retry, waiting};

/// A failing request is sent at least this many times, and then until the timeout has passed.
const MIN_SENDS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub(super) struct Connection {
    pub address: Address,
    settings: Settings,
    /// Its sockets must not be shared with a forked child.
    client: PerProcess<Mutex<Option<Arc<Client>>>>,
    /// Losing a server that was reachable is an outage to wait out. If it never was, the address is likely wrong.
    was_reachable: AtomicBool,
    /// Unlike `was_reachable`, this stays set after a request has run out of retries.
    has_answered: AtomicBool,
    has_seen_expiry: Arc<AtomicBool>,
}

/// A request that failed for good.
pub(super) struct Failed {
    pub failure: Failure,
    pub error: Error,
}

impl Connection {
    /// Checks the settings, and sends nothing.
    pub fn new(url: &str) -> Result<Self> {
        let (address, settings) = (Address::parse(url)?, Settings::from_environment()?);
        let (client, was_reachable, has_answered, has_seen_expiry) = Default::default();
        let connection = Self { address, settings, client, was_reachable, has_answered, has_seen_expiry };
        connection.client()?;
        Ok(connection)
    }

    /// Whether the server has said that a lifecycle rule will delete an object.
    pub fn has_seen_expiry(&self) -> bool {
        self.has_seen_expiry.load(Relaxed)
    }

    fn client(&self) -> Result<Arc<Client>> {
        match &mut *lock(self.client.get()) {
            Some(client) => Ok(client.clone()),
            none => {
                Ok(none.insert(Arc::new(self.settings.client(&self.address, self.has_seen_expiry.clone())?)).clone())
            }
        }
    }

    /// The inner error is the request's own. The outer one is any other, such as an interruption.
    pub fn send<T: Send + 'static, F: Future<Output = object_store::Result<T>>>(
        &self,
        watcher: &dyn Watcher,
        background_retry: &BackgroundRetry,
        (action, key): (&str, &str),
        request: impl FnOnce(AmazonS3) -> F + Clone + Send + 'static,
    ) -> Result<Result<T, Box<Failed>>> {
        let (started, mut sends, mut has_renewed) = (Instant::now(), 0, false);
        let mut pauses = retry::pauses(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let client = self.client()?;
            let (bucket, request) = (client.bucket.clone(), request.clone());
            let sent = waiting::run_abandonable(watcher, move || futures_executor::block_on(request(bucket)))?;
            let sent = sent.map_err(|error| Failure::of_library(&error));
            sends += 1;
            if !sent.as_ref().is_err_and(Failure::is_retryable) {
                self.was_reachable.store(true, Relaxed);
                self.has_answered.store(true, Relaxed);
            }
            let failure = match sent {
                Ok(answer) => return Ok(Ok(answer)),
                Err(failure) => failure,
            };
            // Tools that hand out short-lived keys rewrite the profile during a long run.
            if failure.is_auth_error() && !std::mem::replace(&mut has_renewed, true) {
                lock(self.client.get()).take();
                continue;
            }
            let mut error = failure.explain(action, &self.address.url(key), &client);
            if failure.is_retryable() {
                let (waited, timeout) = (started.elapsed(), self.settings.timeout);
                let is_worth_waiting = !failure.is_unreachable() || self.was_reachable.load(Relaxed);
                if sends < MIN_SENDS
                    || (is_worth_waiting && waited < timeout)
                    || (self.has_answered.load(Relaxed)
                        && background_retry.should_retry(watcher, waited, timeout, &error))
                {
                    waiting::sleep(watcher, pauses.next().unwrap_or_default())?;
                    continue;
                }
                self.was_reachable.store(false, Relaxed);
                error = error.retryable();
            }
            return Ok(Err(Box::new(Failed { failure, error })));
        }
    }
}
