//! Keeps a key fresh, whatever its source.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use object_store::CredentialProvider;

use super::failure::{Failure, wait_for};
use crate::util::process::{PerProcess, lock};

/// A key is renewed this long before it expires, or after half of its life if that is later.
const MARGIN: Duration = Duration::from_secs(15 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// After a failed renewal, the old key is used for this long before the next try.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// Libraries and tools that keep a token of their own hand out one that lasts at least this long.
const BRIEF: Duration = Duration::from_secs(3 * 60);

pub(super) struct Key<T> {
    pub secret: Arc<T>,
    expires: Option<SystemTime>,
    renew_at: Option<SystemTime>,
}

impl<T> Key<T> {
    pub fn new(secret: impl Into<Arc<T>>, expires: Option<SystemTime>) -> Self {
        let now = SystemTime::now();
        let renew_at = expires.map(|expires| {
            let life = expires.duration_since(now).unwrap_or_default();
            now + life.saturating_sub(MARGIN).max(life / 2).max(SHORTEST_PAUSE)
        });
        Self { secret: secret.into(), expires, renew_at }
    }

    /// A key that expires, from a source that does not say when.
    pub fn brief(secret: impl Into<Arc<T>>) -> Self {
        Self { secret: secret.into(), expires: None, renew_at: Some(SystemTime::now() + BRIEF) }
    }
}

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        Self { secret: self.secret.clone(), ..*self }
    }
}

/// How long a source's key works.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    /// Requests are not signed.
    NoKey,
    Permanent,
    /// It expires, and nothing renews it.
    Temporary,
    Renewed,
}

/// Where keys come from.
pub(super) struct Source<T> {
    /// For messages, as in "the key from the environment".
    name: String,
    life: Life,
    fetch: Box<dyn Fn() -> Result<Key<T>, Failure> + Send + Sync>,
}

impl<T: Send + Sync + 'static> Source<T> {
    pub fn fixed(name: impl Into<String>, life: Life, key: Key<T>) -> Self {
        Self { name: name.into(), life, fetch: Box::new(move || Ok(key.clone())) }
    }

    /// The `hint` says what to do when `fetch` fails.
    pub fn renewed(
        name: impl Into<String>,
        hint: impl Into<String>,
        fetch: impl Fn() -> Result<Key<T>, Failure> + Send + Sync + 'static,
    ) -> Self {
        let (name, hint) = (name.into(), hint.into());
        let origin = name.clone();
        let explain = move |cause| match cause {
            // In a chain of roles, the link that failed is the one to name.
            Failure::Credentials { .. } | Failure::Cancelled => cause,
            _ => Failure::Credentials { origin: origin.clone(), hint: hint.clone(), cause: Box::new(cause) },
        };
        Self { name, life: Life::Renewed, fetch: Box::new(move || fetch().map_err(&explain)) }
    }

    /// One of `object_store`'s own, which renew their tokens when asked in time.
    pub fn of_library(name: &str, hint: &str, provider: Arc<dyn CredentialProvider<Credential = T>>) -> Self {
        Self::renewed(name, hint, move || wait_for(provider.get_credential()).map(Key::brief))
    }

    pub fn life(&self) -> Life {
        self.life
    }

    pub fn fetch(&self) -> Result<Key<T>, Failure> {
        (self.fetch)()
    }
}

/// The key that any of a store's clients got last. It is used while it lasts if no new one can be had.
pub(super) type LastKey<T> = Arc<PerProcess<Mutex<Option<Key<T>>>>>;

/// A client's credentials, whatever their type.
pub(super) trait Credentials: Send + Sync {
    fn origin(&self) -> &str;

    fn life(&self) -> Life;

    fn expires(&self) -> Option<SystemTime>;

    /// Fetches a key if one is due. If that fails and the old one may still work, the failure is the `Ok` value.
    fn prepare(&self) -> Result<Option<Failure>, Failure>;
}

pub(super) struct Renewing<T> {
    source: Source<T>,
    last: LastKey<T>,
    current: Mutex<Option<Key<T>>>,
    /// Why and when the last renewal failed. The lock is held during one, so that parallel requests share it.
    failure: Mutex<Option<(Failure, Instant)>>,
}

impl<T> Renewing<T> {
    pub fn new(source: Source<T>, last: &LastKey<T>) -> Arc<Self> {
        Arc::new(Self { source, last: last.clone(), current: Mutex::default(), failure: Mutex::default() })
    }

    /// The secret, once it has been [prepared](Credentials::prepare).
    pub fn secret(&self) -> Result<Arc<T>, Failure> {
        let secret = lock(&self.current).as_ref().map(|key| key.secret.clone());
        secret.ok_or_else(|| Failure::Local("there is no key".into()))
    }
}

impl<T: Send + Sync + 'static> Credentials for Renewing<T> {
    fn origin(&self) -> &str {
        &self.source.name
    }

    fn life(&self) -> Life {
        self.source.life
    }

    fn expires(&self) -> Option<SystemTime> {
        lock(&self.current).as_ref()?.expires
    }

    fn prepare(&self) -> Result<Option<Failure>, Failure> {
        let asked = Instant::now();
        let mut failure = lock(&self.failure);
        let is_to_come = |time: Option<SystemTime>| time.is_none_or(|time| time > SystemTime::now());
        if lock(&self.current).as_ref().is_some_and(|key| is_to_come(key.renew_at)) {
            return Ok(failure.clone().map(|(cause, _)| cause));
        }
        // Otherwise each request that has waited for a program that hangs would run it again.
        if let Some((cause, _)) = failure.as_ref().filter(|(_, failed)| *failed > asked) {
            return Err(cause.clone());
        }
        let key = match self.source.fetch() {
            Ok(key) => {
                (*lock(self.last.get()), *failure) = (Some(key.clone()), None);
                key
            }
            Err(Failure::Cancelled) => return Err(Failure::Cancelled),
            Err(cause) => {
                *failure = Some((cause.clone(), Instant::now()));
                let Some(old) = lock(self.last.get()).clone().filter(|old| is_to_come(old.expires)) else {
                    return Err(cause);
                };
                let next = SystemTime::now() + PAUSE_AFTER_FAILURE;
                Key { renew_at: Some(old.expires.map_or(next, |expires| expires.min(next))), ..old }
            }
        };
        *lock(&self.current) = Some(key);
        Ok(failure.clone().map(|(cause, _)| cause))
    }
}

#[async_trait::async_trait]
impl<T: Send + Sync + 'static> CredentialProvider for Renewing<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        self.secret().map_err(|failure| object_store::Error::Generic { store: "remote", source: Box::new(failure) })
    }
}

impl<T> std::fmt::Debug for Renewing<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.source.name)
    }
}

/// Whether `text` can go into a header.
pub(super) fn is_printable(text: &str) -> bool {
    text.chars().all(|c| matches!(c, ' '..='~'))
}

/// The token that a program printed or a server sent.
pub(super) fn bearer_token(bytes: &[u8]) -> Result<String, Failure> {
    let token = std::str::from_utf8(bytes).ok().map(str::trim).filter(|token| !token.is_empty() && is_printable(token));
    token.map(Into::into).ok_or_else(|| Failure::Local("it did not give a readable token".into()))
}

/// Reads a time such as `2030-01-01T00:00:00Z`.
pub(super) fn time_in(text: &str) -> Option<SystemTime> {
    text.parse::<jiff::Timestamp>().ok()?.try_into().ok()
}
