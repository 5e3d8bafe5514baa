//! Sends requests to a bucket, and retries those that fail transiently. Every request here is safe to repeat.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::address::Address;
use super::background_retry::BackgroundRetry;
use super::explain::explain;
use super::failure::Failure;
use super::provider::{Api, Client, Learned, Provider, Settings};
use crate::util::error::{Error, Result};
use crate::util::process::{PerProcess, lock};
use crate::util::watch::Watcher;
use crate::util::{retry, waiting};

/// A failing request is sent at least this many times, and then until the timeout has passed.
const MIN_SENDS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub(super) struct Connection {
    pub settings: Settings,
    provider: Box<dyn Provider>,
    /// Its sockets must not be shared with a forked child.
    current: PerProcess<Mutex<Current>>,
    /// Losing a server that was reachable is an outage to wait out. If it never was, the address is likely wrong.
    was_reachable: AtomicBool,
    /// Unlike `was_reachable`, this stays set after a request has run out of retries.
    has_answered: AtomicBool,
}

#[derive(Default)]
struct Current {
    client: Option<Arc<Client>>,
    learned: Learned,
}

/// A request that failed for good.
pub(super) struct Failed {
    pub failure: Failure,
    pub error: Error,
}

/// A change to the client that may get a refused request through. Each is tried once for a request.
enum Remedy {
    Region(String),
    Checksum,
    NewKey,
}

impl Remedy {
    fn for_failure(failure: &Failure, client: &Client) -> Option<Self> {
        match (failure.right_region(), &client.region) {
            (Some(right), Some(used)) if right != used => Some(Self::Region(right.into())),
            _ if failure.wants_checksum() => Some(Self::Checksum),
            _ => failure.is_auth_error().then_some(Self::NewKey),
        }
    }
}

impl Connection {
    /// Checks the settings, and sends nothing.
    pub fn new(address: Address) -> Result<Self> {
        let (provider, settings) = ((address.cloud.provider)(), Settings::new(address)?);
        let (current, was_reachable, has_answered) = Default::default();
        let connection = Self { settings, provider, current, was_reachable, has_answered };
        connection.client()?;
        Ok(connection)
    }

    pub fn client(&self) -> Result<Arc<Client>> {
        match &mut *lock(self.current.get()) {
            Current { client: Some(client), .. } => Ok(client.clone()),
            Current { client, learned } => {
                Ok(client.insert(Arc::new(self.provider.client(&self.settings, learned)?)).clone())
            }
        }
    }

    /// Replaces the client that `failed`, unless a parallel request has already done so.
    fn apply(&self, remedy: &Remedy, failed: &Arc<Client>) -> Result<()> {
        let mut current = lock(self.current.get());
        let mut learned = current.learned.clone();
        match remedy {
            Remedy::Region(region) => learned.region = Some(region.clone()),
            Remedy::Checksum => learned.needs_checksum = true,
            Remedy::NewKey => learned.key_was_refused = true,
        }
        if learned != current.learned || current.client.as_ref().is_some_and(|client| Arc::ptr_eq(client, failed)) {
            *current = Current { client: Some(Arc::new(self.provider.client(&self.settings, &learned)?)), learned };
        }
        Ok(())
    }

    /// The inner error is the request's own. The outer one is any other, such as an interruption.
    pub fn send<T: Send + 'static>(
        &self,
        watcher: &dyn Watcher,
        background_retry: &BackgroundRetry,
        (action, key): (&str, &str),
        request: impl FnOnce(&dyn Api) -> Result<T, Failure> + Clone + Send + 'static,
    ) -> Result<Result<T, Box<Failed>>> {
        let (started, mut sends, mut tried) = (Instant::now(), 0, Vec::new());
        let mut pauses = retry::pauses(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let client = self.client()?;
            let (sender, request) = (client.clone(), request.clone());
            let sent = waiting::run_abandonable(watcher, move || with_key(&sender, request))?;
            sends += 1;
            if !sent.as_ref().is_err_and(Failure::is_retryable) {
                self.was_reachable.store(true, Relaxed);
                self.has_answered.store(true, Relaxed);
            }
            let failure = match sent {
                Ok(answer) => return Ok(Ok(answer)),
                Err(failure) => failure,
            };
            if let Some(remedy) = Remedy::for_failure(&failure, &client)
                && !tried.contains(&std::mem::discriminant(&remedy))
            {
                tried.push(std::mem::discriminant(&remedy));
                self.apply(&remedy, &client)?;
                continue;
            }
            // A server may hang up on an upload whose key it refuses. If no new key can be had, the old one stays.
            if matches!(failure, Failure::Broken { .. }) && sends == MIN_SENDS - 1 {
                let _ = self.apply(&Remedy::NewKey, &client);
            }
            let Settings { address, timeout, .. } = &self.settings;
            let mut error = explain(&failure, action, &address.url(key), address.cloud, &client);
            if failure.is_retryable() {
                let waited = started.elapsed();
                let is_worth_waiting = !failure.is_unreachable() || self.was_reachable.load(Relaxed);
                if sends < MIN_SENDS
                    || (is_worth_waiting && waited < *timeout)
                    || (self.has_answered.load(Relaxed)
                        && background_retry.should_retry(watcher, waited, *timeout, &error))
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

/// If an old key is refused after its renewal has failed, that failure is the one to report.
fn with_key<T>(client: &Client, request: impl FnOnce(&dyn Api) -> Result<T, Failure>) -> Result<T, Failure> {
    let not_renewed = client.credentials.prepare()?;
    request(&*client.api).map_err(|failure| not_renewed.filter(|_| failure.is_auth_error()).unwrap_or(failure))
}
