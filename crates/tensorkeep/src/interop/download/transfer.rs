//! Fetches a URL into a partial file, going on from where an earlier try stopped.

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Url;
use crate::storage::cache::Slot;
use crate::util::environment::Variables;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::http::{Network, Route, certificate_problem};
use crate::util::watch::Watcher;
use crate::util::{retry, waiting};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A machine with no network must soon go on with what it has cached.
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
/// How many tries in a row may fail without progress.
const TRIES: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const BUFFER_SIZE: usize = 1 << 20;

/// Why a try ended early.
enum Failure {
    Retryable(Error),
    Permanent(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

struct Transfer<'a> {
    agent: Agent,
    url: &'a Url,
    slot: &'a Slot,
    partial: File,
    watcher: &'a dyn Watcher,
}

/// Returns once the slot's partial file is whole and durable.
pub(super) fn run(url: &Url, slot: &Slot, watcher: &dyn Watcher) -> Result<()> {
    let transfer = Transfer { agent: agent()?, url, slot, partial: slot.open_partial()?, watcher };
    let (mut furthest, mut stalls) = (transfer.received()?, 0);
    loop {
        let error = match transfer.try_once() {
            Ok(()) => return transfer.partial.sync_all().map_err(|cause| slot.failure(&cause)),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Retryable(error)) => error,
        };
        let received = transfer.received()?;
        (stalls, furthest) = (if received > furthest { 0 } else { stalls + 1 }, furthest.max(received));
        waiting::check(watcher)?;
        if stalls == TRIES {
            return Err(error);
        }
        let pause = retry::pauses(FIRST_PAUSE, LONGEST_PAUSE).take(stalls).last();
        waiting::sleep(watcher, pause.unwrap_or_default())?;
    }
}

/// The validator of what the URL leads to now, if the server can be reached and tells it.
pub(super) fn current_version(url: &Url) -> Option<String> {
    let request = agent().ok()?.head(&url.request).config().timeout_global(Some(CHECK_TIMEOUT)).build();
    let response = request.call().ok().filter(|response| response.status() == StatusCode::OK)?;
    validator(&response).map(Into::into)
}

fn agent() -> Result<Agent> {
    let config = Agent::config_builder().timeout_connect(Some(TIMEOUT)).timeout_per_read(Some(TIMEOUT));
    let config = config.redirect_auth_headers(RedirectAuthHeaders::SameHost);
    Ok(Network::new(&Variables::current(), None)?.agent(Route::Usual, config))
}

fn get(agent: &Agent, url: &Url) -> RequestBuilder<WithoutBody> {
    let request = agent.get(&url.request);
    match &url.token {
        Some(token) => request.header("authorization", format!("Bearer {token}")),
        None => request,
    }
}

/// Reads a short answer, which is not cached. A refusal counts as not found, since servers hide private things so.
pub(super) fn read_small(url: &Url) -> Result<Vec<u8>> {
    let explain = |cause| match explain(url, &cause) {
        Failure::Retryable(error) | Failure::Permanent(error) => error,
    };
    let mut response = get(&agent()?, url).call().map_err(explain)?;
    match response.status().as_u16() {
        200 => response.body_mut().read_to_vec().map_err(explain),
        401 | 403 | 404 => Err(Error::not_found(format!("the server answered {}", response.status()))),
        _ => Err(failure(url, &format!("the server answered {}", response.status()))),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A value for `If-Range`: the ETag unless it is weak, or else the modification time.
fn validator(response: &Response<Body>) -> Option<&str> {
    header(response, "etag").filter(|tag| !tag.starts_with("W/")).or_else(|| header(response, "last-modified"))
}

/// The first byte and the size of the whole, from `bytes 100-199/200`.
fn content_range(response: &Response<Body>) -> Option<(u64, u64)> {
    let (range, total) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, total.parse().ok()?))
}

impl Transfer<'_> {
    fn received(&self) -> Result<u64> {
        Ok(self.partial.metadata().map_err(|cause| self.slot.failure(&cause))?.len())
    }

    fn try_once(&self) -> Result<(), Failure> {
        let (received, version) = (self.received()?, self.slot.validator());
        let mut request = get(&self.agent, self.url);
        // Without a way to tell that the file is still the same, two versions could be joined.
        if let Some(version) = version.as_ref().filter(|_| received > 0) {
            request = request.header("range", format!("bytes={received}-")).header("if-range", version);
        }
        let mut response = request.call().map_err(|cause| explain(self.url, &cause))?;
        if header(&response, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            return Err(failure(self.url, "the server sent it compressed, though asked not to").into());
        }
        let is_same_version = validator(&response).is_none_or(|now| Some(now) == version.as_deref());
        let (start, total) = match (response.status(), content_range(&response)) {
            (StatusCode::OK, _) => {
                self.slot.restart(&self.partial, validator(&response).unwrap_or_default())?;
                (0, response.body().content_length())
            }
            (StatusCode::PARTIAL_CONTENT, Some((start, total))) if start == received && is_same_version => {
                (received, Some(total))
            }
            (StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE, _) => {
                self.slot.restart(&self.partial, "")?;
                return Err(Failure::Retryable(failure(self.url, "the server sent another part than was asked for")));
            }
            (status, _) => return Err(self.refusal(status)),
        };
        self.receive(response.body_mut().as_reader(), start, total)
    }

    fn receive(&self, mut body: impl Read, mut done: u64, total: Option<u64>) -> Result<(), Failure> {
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            let length = match body.read(&mut buffer) {
                Ok(0) if total.is_none_or(|total| total == done) => return Ok(()),
                Ok(0) => return Err(Failure::Retryable(failure(self.url, "the connection ended early"))),
                Ok(length) => length,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => 0,
                Err(cause) => return Err(Failure::Retryable(failure(self.url, &cause.to_string()))),
            };
            (&self.partial).write_all(&buffer[..length]).map_err(|cause| self.slot.failure(&cause))?;
            done += length as u64;
            self.watcher.progress("downloading", done, total.unwrap_or(done));
            if self.watcher.interrupted() {
                return Err(Error::interrupted().into());
            }
        }
    }

    fn refusal(&self, status: StatusCode) -> Failure {
        let error = failure(self.url, &format!("the server answered {status}"));
        match status.as_u16() {
            404 | 410 => Error::not_found(error.message()).hint("check the URL").into(),
            401 | 403 => error.hint("it needs a login, or the link has expired").into(),
            408 | 429 | 500.. => Failure::Retryable(error),
            _ => error.into(),
        }
    }
}

/// Only causes that cannot quote a URL are passed on as they are.
fn explain(url: &Url, cause: &ureq::Error) -> Failure {
    use ureq::Error::*;
    if let Io(cause) = cause
        && let Some((cause, hint)) = certificate_problem(cause, "REQUESTS_CA_BUNDLE")
    {
        return failure(url, &cause).hint(hint).into();
    }
    match cause {
        Io(_) | Timeout(_) | ConnectionFailed | HostNotFound => Failure::Retryable(failure(url, &cause.to_string())),
        TooManyRedirects | Tls(_) | Rustls(_) => failure(url, &cause.to_string()).into(),
        ConnectProxyFailed(cause) => Failure::Retryable(failure(url, cause)),
        Other(cause) => failure(url, &cause.to_string()).into(),
        _ => failure(url, "the server's answer or redirect is invalid").into(),
    }
}

fn failure(url: &Url, cause: &str) -> Error {
    let kind = ErrorKind::Storage { errno: None, path: url.shown.clone().into() };
    Error::new(kind, format!("cannot download {}: {cause}", url.shown))
        .hint("check the URL and the network, and try again")
}
