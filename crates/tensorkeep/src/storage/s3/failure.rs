//! Why a request failed, whether to send it again, and what to tell the user.
//!
//! Only the status, error code and region of a response are kept, since the rest may echo a key or a token.

use std::io::{self, ErrorKind as Cause};

use quick_xml::events::Event;
use ureq::http::{StatusCode, response::Parts};

use super::settings::Client;
use crate::util::error::{Error, ErrorKind};
use crate::util::system::errno_of;

#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum Failure {
    /// Nothing was sent.
    #[error("{cause}")]
    Unreachable { cause: String, errno: Option<i32> },
    /// The request may have been carried out.
    #[error("{cause}")]
    Broken { cause: String, errno: Option<i32> },
    #[error("{0}")]
    Untrusted(String),
    #[error("the server answered {}", [.status.as_str(), .code.as_str()].join(" ").trim_end())]
    Refused { status: StatusCode, code: String, region: Option<String> },
    #[error("no credentials came from the instance role: {0}")]
    Role(Box<Failure>),
    #[error("the answer is not that of an S3 server")]
    InvalidResponse,
}

impl Failure {
    pub fn of_network(error: ureq::Error) -> Self {
        use ureq::Error::*;
        let timed_out = Some(libc::ETIMEDOUT);
        let unreachable = |cause: &str, errno| Self::Unreachable { cause: cause.into(), errno };
        match error {
            Io(cause) if cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
                Self::Untrusted(cause.to_string())
            }
            Io(cause) if is_unreachable(&cause) => unreachable(&cause.to_string(), errno_of(&cause)),
            Io(cause) => Self::Broken { cause: cause.to_string(), errno: errno_of(&cause) },
            Timeout(ureq::Timeout::Connect | ureq::Timeout::Resolve) => unreachable("connecting timed out", timed_out),
            Timeout(_) | BodyStalled => Self::Broken { cause: "the server fell silent".into(), errno: timed_out },
            HostNotFound | ConnectionFailed => unreachable(&error.to_string(), None),
            ConnectProxyFailed(_) | InvalidProxyUrl => unreachable("the proxy refused", None),
            Protocol(_) => Self::Broken { cause: Self::InvalidResponse.to_string(), errno: None },
            Tls(_) | Rustls(_) => Self::Untrusted(error.to_string()),
            _ => Self::InvalidResponse,
        }
    }

    pub fn of_answer(head: &Parts, body: &[u8], is_head: bool) -> Self {
        let word = |text: &str| {
            let is_word = text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            is_word.then(|| text.to_owned())
        };
        let element = |name: &str| word(&text_of_element(body, name)?);
        // A response to HEAD has no body, and so no error code.
        let implied = (is_head && head.status == StatusCode::NOT_FOUND).then(|| "NoSuchKey".into());
        let region = head.headers.get("x-amz-bucket-region").and_then(|value| word(value.to_str().ok()?));
        let code = element("Code").or(implied).unwrap_or_default();
        Self::Refused { status: head.status, code, region: region.or_else(|| element("Region")) }
    }

    /// Extracts the transport's failure. The library's own messages are not used, since they may quote the response.
    pub fn of_library(error: &object_store::Error) -> Self {
        let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        causes.find_map(|cause| cause.downcast_ref::<Self>()).cloned().unwrap_or(Self::InvalidResponse)
    }

    fn answer(&self) -> (u16, &str) {
        match self {
            Self::Refused { status, code, .. } => (status.as_u16(), code),
            _ => (0, ""),
        }
    }

    /// Whether the object or the range does not exist. Other 404s are excluded, or they would be reported as damage.
    pub fn is_absent(&self) -> bool {
        matches!(self.answer(), (404, "NoSuchKey") | (416, _))
    }

    pub fn is_taken(&self) -> bool {
        matches!(self.answer(), (304 | 412, _))
    }

    pub fn is_not_implemented(&self) -> bool {
        self.answer().0 == 501
    }

    pub fn is_auth_error(&self) -> bool {
        matches!(self.answer(), (401 | 403, _) | (400, "" | "ExpiredToken" | "InvalidToken" | "InvalidTokenId"))
    }

    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::Role(inner) => inner.is_unreachable(),
            other => matches!(other, Self::Unreachable { .. }),
        }
    }

    /// A 409 is retried: it means that another write was under way, but not whether that succeeded.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Broken { .. } => true,
            Self::Role(inner) => inner.is_retryable(),
            _ => matches!(
                self.answer(),
                (408 | 409 | 429 | 499 | 500 | 502..=504, _)
                    | (400, "RequestTimeout" | "IncompleteBody" | "XAmzContentSHA256Mismatch")
            ),
        }
    }

    pub fn explain(&self, action: &str, url: &str, client: &Client) -> Error {
        let Client { endpoint, key_source, .. } = client;
        let error = |errno: Option<i32>, cause: String| {
            Error::new(ErrorKind::Storage { errno, path: url.into() }, format!("cannot {action} {url}: {cause}"))
        };
        let refusal = |errno: i32, cause: String| error(Some(errno), format!("{cause} ({self})"));
        match (self, self.answer()) {
            (Self::Unreachable { errno, .. }, _) => {
                error(*errno, format!("no route to {endpoint}: {self}")).hint("check the network and $AWS_ENDPOINT_URL")
            }
            (Self::Broken { errno, .. }, _) => error(*errno, format!("the connection to {endpoint} failed: {self}"))
                .hint("try again; $TENSORKEEP_S3_TIMEOUT sets how many seconds to wait"),
            (Self::Untrusted(_), _) => error(None, format!("no secure connection to {endpoint}: {self}"))
                .hint("name its certificate in $AWS_CA_BUNDLE, or write http:// if it has no TLS"),
            (Self::Role(_), _) => {
                error(None, self.to_string()).hint("check that this machine has a role, or give a key")
            }
            (_, (_, "NoSuchBucket" | "InvalidBucketName")) => {
                refusal(libc::ENOENT, format!("{endpoint} has no such bucket"))
                    .hint("check its name, or create it: tensorkeep makes no buckets")
            }
            (Self::Refused { region: Some(region), .. }, (301 | 307, _) | (400, "AuthorizationHeaderMalformed")) => {
                refusal(libc::EINVAL, "the bucket is in another region".into()).hint(format!("set AWS_REGION={region}"))
            }
            (_, (_, "InvalidAccessKeyId")) => {
                refusal(libc::EACCES, format!("{endpoint} does not know the access key from {key_source}"))
                    .hint("check the access key id, and that it is for this server")
            }
            (_, (_, "SignatureDoesNotMatch")) => {
                refusal(libc::EACCES, format!("the secret key from {key_source} is wrong")).hint("copy it again")
            }
            (_, (_, "ExpiredToken" | "InvalidToken" | "InvalidTokenId")) => {
                refusal(libc::EACCES, format!("the session token from {key_source} is not valid")).hint("get a new one")
            }
            (_, (_, "RequestTimeTooSkewed")) => {
                refusal(libc::EACCES, "this machine's clock is too far from the server's".into()).hint("set the clock")
            }
            (_, (401 | 403, _)) => refusal(libc::EACCES, format!("the key from {key_source} is not allowed to"))
                .hint("a store takes s3:ListBucket and s3:GetObject, and for writing s3:PutObject and s3:DeleteObject"),
            (_, (507, _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded")) => {
                refusal(libc::ENOSPC, "the bucket is full".into()).hint(
                    "raise its quota or delete another object: `tensorkeep rm` and `tensorkeep gc` need a little room",
                )
            }
            _ if self.is_retryable() => error(None, format!("{self}, again and again")).hint("try again later"),
            _ => error(None, self.to_string()).hint(format!("check that {endpoint} is the S3 endpoint")),
        }
    }
}

fn text_of_element(xml: &[u8], name: &str) -> Option<String> {
    let mut reader = quick_xml::Reader::from_reader(xml);
    loop {
        match reader.read_event().ok()? {
            Event::Start(start) if start.name().as_ref() == name.as_bytes() => {
                return Some(reader.read_text(start.name()).ok()?.decode().ok()?.into_owned());
            }
            Event::Eof => return None,
            _ => {}
        }
    }
}

fn is_unreachable(cause: &io::Error) -> bool {
    // The standard library gives a failed name lookup no kind of its own.
    matches!(cause.kind(), Cause::ConnectionRefused | Cause::HostUnreachable | Cause::NetworkUnreachable)
        || cause.to_string().starts_with("failed to lookup address")
}
