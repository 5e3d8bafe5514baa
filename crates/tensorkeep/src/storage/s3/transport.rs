//! Sends the requests that `object_store` builds and signs. It blocks, so there is no runtime for a fork to break.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use ureq::Agent;
use ureq::http::{Method, Request, Response, request::Parts};

use super::failure::Failure;
use crate::util::error::Result;
use crate::util::tls;
use crate::util::waiting::READS_IN_FLIGHT;

const BUNDLES: [&str; 2] = ["AWS_CA_BUNDLE", "SSL_CERT_FILE"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// At most this much memory is reserved on the strength of a Content-Length header.
const MAX_RESERVATION: u64 = 64 << 20;

#[derive(Debug, Clone)]
pub(super) struct Transport {
    agent: Agent,
    is_for_role: bool,
    /// Set once an answer has said that a lifecycle rule will delete its object.
    has_seen_expiry: Arc<AtomicBool>,
}

impl Transport {
    pub fn to_bucket(timeout: Duration, has_seen_expiry: Arc<AtomicBool>) -> Result<Self> {
        Ok(Self { has_seen_expiry, ..Self::new(timeout, false)? })
    }

    pub fn to_role_service(timeout: Duration) -> Result<Self> {
        Self::new(timeout.min(CONNECT_TIMEOUT), true)
    }

    /// `timeout` limits each read or write, not the whole transfer, so a slow connection works.
    fn new(timeout: Duration, is_for_role: bool) -> Result<Self> {
        let config = tls::client(&BUNDLES)?
            .max_redirects(0)
            .max_idle_connections(2 * READS_IN_FLIGHT)
            .max_idle_connections_per_host(2 * READS_IN_FLIGHT)
            .timeout_connect(Some(timeout.min(CONNECT_TIMEOUT)))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        // A proxy would answer with its own machine's role.
        let config = if is_for_role { config.proxy(None) } else { config };
        Ok(Self { agent: config.build().new_agent(), is_for_role, has_seen_expiry: Arc::default() })
    }

    fn send(&self, request: Parts, body: &[u8]) -> Result<HttpResponse, Failure> {
        let is_head = request.method == Method::HEAD;
        let sent = match request.method {
            Method::PUT | Method::POST => self.agent.run(Request::from_parts(request, body)),
            _ => self.agent.run(Request::from_parts(request, ())),
        };
        let (head, mut body) = sent.map_err(Failure::of_network)?.into_parts();
        let expected = body.content_length().filter(|_| !is_head).unwrap_or(0);
        let mut bytes = Vec::new();
        // If there is no memory for this, the read fails with an error of its own.
        let _ = bytes.try_reserve_exact(expected.min(MAX_RESERVATION) as usize);
        std::io::Read::read_to_end(&mut body.as_reader(), &mut bytes)
            .map_err(|cause| Failure::of_network(cause.into()))?;
        if !head.status.is_success() {
            return Err(Failure::of_answer(&head, &bytes, is_head));
        }
        self.has_seen_expiry.fetch_or(head.headers.contains_key("x-amz-expiration"), Relaxed);
        Ok(Response::from_parts(head, bytes.into()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (request, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        self.send(request, &body).map_err(|failure| {
            let failure = if self.is_for_role { Failure::Role(Box::new(failure)) } else { failure };
            HttpError::new(HttpErrorKind::Unknown, failure)
        })
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
