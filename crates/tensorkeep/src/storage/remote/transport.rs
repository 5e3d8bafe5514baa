//! Sends the requests that libraries build and sign. It blocks, so there is no runtime for a fork to break.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use ureq::Agent;
use ureq::http::header::{ETAG, EXPECT, LOCATION, RANGE};
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, request::Parts};

use super::failure::{Failure, is_web_page};
use super::provider::Cloud;
use crate::util::http::{Network, Route};
use crate::util::waiting::READS_IN_FLIGHT;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// At most this much memory is reserved on the strength of a Content-Length header.
const MAX_RESERVATION: u64 = 64 << 20;
/// A larger body waits for the server's go-ahead. Otherwise a server that refuses it may hang up before it says why.
const LARGE_BODY: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;

/// What the bucket's answers have shown.
#[derive(Default)]
pub(super) struct Seen {
    /// A lifecycle rule will delete an object.
    pub expiry: AtomicBool,
    /// The bucket keeps old versions.
    pub versions: AtomicBool,
}

/// Makes the transports of one client.
pub(super) struct Transports {
    pub network: Network,
    /// It limits each read or write, not the whole transfer, so a slow connection works.
    pub timeout: Duration,
    pub cloud: &'static Cloud,
    pub seen: Arc<Seen>,
}

#[derive(Clone)]
pub(super) struct Transport {
    agent: Agent,
    cloud: &'static Cloud,
    /// `None` for a service that hands out keys.
    bucket: Option<Arc<Seen>>,
}

impl Transports {
    pub fn to_bucket(&self) -> Transport {
        Transport { bucket: Some(self.seen.clone()), ..self.to_service(Route::Usual) }
    }

    pub fn to_service(&self, route: Route) -> Transport {
        let config = Agent::config_builder()
            .max_redirects(0)
            .max_idle_connections(2 * READS_IN_FLIGHT)
            .max_idle_connections_per_host(2 * READS_IN_FLIGHT)
            .timeout_connect(Some(self.timeout.min(CONNECT_TIMEOUT)))
            .timeout_await_100(Some((self.timeout / 2).min(Duration::from_secs(1))))
            .timeout_per_read(Some(self.timeout))
            .timeout_per_write(Some(self.timeout));
        Transport { agent: self.network.agent(route, config), cloud: self.cloud, bucket: None }
    }
}

impl Transport {
    /// Any answer but a success is a failure.
    pub fn send(&self, mut request: Parts, body: &[u8]) -> Result<Response<Vec<u8>>, Failure> {
        let is_head = request.method == Method::HEAD;
        let may_follow = self.bucket.is_some() && (is_head || request.method == Method::GET);
        if body.len() >= LARGE_BODY {
            request.headers.insert(EXPECT, HeaderValue::from_static("100-continue"));
        }
        let mut redirects = 0;
        loop {
            let answer = self.send_once(request.clone(), body)?;
            if answer.status().is_success() {
                if redirects > 0 && !is_object(&answer) {
                    return Err(Failure::InvalidResponse);
                }
                self.take_note(answer.headers());
                return Ok(answer);
            }
            let failure = Failure::of_answer(&answer, is_head && redirects == 0);
            let target = redirect(&request.uri, &answer).filter(|_| may_follow && !failure.is_about_region());
            let Some(target) = target.filter(|_| redirects < MAX_REDIRECTS) else { return Err(failure) };
            // The new URL carries its own signature. Ours, and the token, are not for its host to see.
            let range = request.headers.remove(RANGE);
            (request.uri, request.headers) = (target, range.map(|range| (RANGE, range)).into_iter().collect());
            redirects += 1;
        }
    }

    fn send_once(&self, request: Parts, body: &[u8]) -> Result<Response<Vec<u8>>, Failure> {
        let is_head = request.method == Method::HEAD;
        let sent = match request.method {
            Method::PUT | Method::POST => self.agent.run(Request::from_parts(request, body)),
            _ => self.agent.run(Request::from_parts(request, ())),
        };
        let (head, mut body) = sent.map_err(|cause| Failure::of_network(cause, self.cloud))?.into_parts();
        let expected = body.content_length().filter(|_| !is_head).unwrap_or(0);
        let mut bytes = Vec::new();
        // If there is no memory for this, the read fails with an error of its own.
        let _ = bytes.try_reserve_exact(expected.min(MAX_RESERVATION) as usize);
        std::io::Read::read_to_end(&mut body.as_reader(), &mut bytes)
            .map_err(|cause| Failure::of_network(cause.into(), self.cloud))?;
        Ok(Response::from_parts(head, bytes))
    }

    fn take_note(&self, headers: &HeaderMap) {
        let Some(seen) = &self.bucket else { return };
        let has_any =
            |names: [&str; 2]| names.iter().filter_map(|name| headers.get(*name)).any(|value| value != "null");
        seen.expiry.fetch_or(has_any(["x-amz-expiration", "x-goog-expiration"]), Relaxed);
        seen.versions.fetch_or(has_any(["x-amz-version-id", "x-ms-version-id"]), Relaxed);
    }
}

/// A gateway may redirect to its login page, which must not be taken for an object or an empty listing.
fn is_object(answer: &Response<Vec<u8>>) -> bool {
    answer.status() == StatusCode::PARTIAL_CONTENT || (answer.headers().contains_key(ETAG) && !is_web_page(answer))
}

/// Where an answer redirects to. A redirect from https to http is not followed.
fn redirect(from: &Uri, answer: &Response<Vec<u8>>) -> Option<Uri> {
    let location = answer.headers().get(LOCATION).filter(|_| answer.status().is_redirection())?.to_str().ok()?;
    let target = url::Url::parse(&from.to_string()).ok()?.join(location).ok()?;
    let is_as_secure = target.scheme() == "https" || Some(target.scheme()) == from.scheme_str();
    target.as_str().parse().ok().filter(|_| is_as_secure)
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (request, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let answer = self.send(request, &body).map_err(|failure| HttpError::new(HttpErrorKind::Unknown, failure))?;
        Ok(answer.map(Into::into))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transport")
    }
}
