//! Why a request failed, and whether to send it again.
//!
//! Only the status, error code, region and topic of a response are kept, since the rest may echo a key or a token.

use std::io::{self, ErrorKind as Cause};

use quick_xml::events::Event;
use ureq::http::header::CONTENT_TYPE;
use ureq::http::{Response, StatusCode};

use super::provider::Cloud;
use crate::util::http::certificate_problem;
use crate::util::system::errno_of;

/// Codes that mean "later", whatever status they come with.
const TRANSIENT: [&str; 16] = [
    "BandwidthLimitExceeded",
    "IDPCommunicationError",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];

#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum Failure {
    /// Nothing was sent.
    #[error("{cause}")]
    Unreachable { cause: String, errno: Option<i32> },
    /// The proxy could not be reached, or passed nothing on.
    #[error("{0}")]
    Proxy(String),
    /// The request may have been carried out.
    #[error("{cause}")]
    Broken { cause: String, errno: Option<i32> },
    #[error("{cause}")]
    Untrusted { cause: String, hint: String },
    #[error("the server answered {}", [.status.as_str(), .code.as_str()].join(" ").trim_end())]
    Refused { status: StatusCode, code: String, region: Option<String>, topic: Option<Topic> },
    #[error("cannot get credentials from {origin}: {cause}")]
    Credentials { origin: String, hint: String, cause: Box<Failure> },
    /// Something on this machine is wrong.
    #[error("{0}")]
    Local(String),
    /// Nobody waits for the request any more.
    #[error("the request was cancelled")]
    Cancelled,
    #[error("the answer cannot be understood")]
    InvalidResponse,
}

/// What a refusal's message is about, where its code does not tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Topic {
    Kms,
    Checksum,
    ExplicitDeny,
    /// No storage server refuses with a web page, but proxies do.
    WebPage,
}

impl Failure {
    pub fn of_network(error: ureq::Error, cloud: &Cloud) -> Self {
        use ureq::Error::*;
        let timed_out = Some(libc::ETIMEDOUT);
        let unreachable = |cause: &str, errno| Self::Unreachable { cause: cause.into(), errno };
        match error {
            Io(cause) => match certificate_problem(&cause, cloud.bundle_variable) {
                Some((cause, hint)) => Self::Untrusted { cause, hint },
                None if is_unreachable(&cause) => unreachable(&cause.to_string(), errno_of(&cause)),
                None => Self::Broken { cause: cause.to_string(), errno: errno_of(&cause) },
            },
            Timeout(ureq::Timeout::Connect | ureq::Timeout::Resolve) => {
                unreachable("the attempt to connect timed out", timed_out)
            }
            Timeout(_) | BodyStalled => Self::Broken { cause: "the server stopped answering".into(), errno: timed_out },
            HostNotFound | ConnectionFailed => unreachable(&error.to_string(), None),
            ConnectProxyFailed(cause) => Self::Proxy(cause),
            Protocol(_) => Self::Broken { cause: Self::InvalidResponse.to_string(), errno: None },
            Tls(_) | Rustls(_) => {
                Self::Untrusted { cause: error.to_string(), hint: format!("check ${}", cloud.bundle_variable) }
            }
            Other(cause) => Self::Local(cause.to_string()),
            _ => Self::InvalidResponse,
        }
    }

    pub fn of_answer(answer: &Response<Vec<u8>>, is_head: bool) -> Self {
        let word = |text: &str| {
            let is_word = text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
            is_word.then(|| text.to_owned())
        };
        let header = |name: &str| word(answer.headers().get(name)?.to_str().ok()?);
        let element = |name: &str| word(&text_of_element(answer.body(), name)?);
        // A response to HEAD has no body, and so on S3 no error code.
        let implied = (is_head && answer.status() == StatusCode::NOT_FOUND).then(|| "NoSuchKey".into());
        let code = header("x-ms-error-code").or_else(|| element("Code")).or(implied).unwrap_or_default();
        let message = text_of_element(answer.body(), "Message").unwrap_or_default().to_ascii_lowercase();
        let topics = [("kms:", Topic::Kms), ("content-md5", Topic::Checksum), ("explicit deny", Topic::ExplicitDeny)];
        let topic = topics.into_iter().find(|(words, _)| message.contains(words)).map(|(_, topic)| topic);
        let topic = topic.or(is_web_page(answer).then_some(Topic::WebPage));
        let region = header("x-amz-bucket-region").or_else(|| element("Region")).filter(|name| is_region(name));
        Self::Refused { status: answer.status(), code, region, topic }
    }

    /// Extracts the transport's failure. The library's own messages are not used, since they may quote the response.
    fn of_library(error: &object_store::Error) -> Self {
        let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        match causes.find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(failure) => failure.clone(),
            // The name is that of a directory, in an Azure account that has them.
            None if matches!(error, object_store::Error::NotFound { .. }) => {
                Self::Refused { status: StatusCode::NOT_FOUND, code: "BlobNotFound".into(), region: None, topic: None }
            }
            None => Self::InvalidResponse,
        }
    }

    /// The status and the code of a refusal.
    pub fn answer(&self) -> (u16, &str) {
        match self {
            Self::Refused { status, code, .. } => (status.as_u16(), code),
            _ => (0, ""),
        }
    }

    /// Whether the object or the range does not exist. Other 404s are excluded, or they would be reported as damage.
    pub fn is_absent(&self) -> bool {
        matches!(self.answer(), (404, "NoSuchKey" | "BlobNotFound") | (416, _))
    }

    pub fn is_taken(&self) -> bool {
        matches!(self.answer(), (304 | 412, _) | (409, "BlobAlreadyExists"))
    }

    pub fn is_not_implemented(&self) -> bool {
        matches!(self.answer(), (501, _) | (400, "NotImplemented"))
    }

    pub fn is_auth_error(&self) -> bool {
        let is_of_token = matches!(self.answer(), (400, "" | "ExpiredToken" | "InvalidToken" | "InvalidTokenId"));
        (is_of_token || matches!(self.answer().0, 401 | 403)) && !self.is_retryable()
    }

    pub fn is_about_region(&self) -> bool {
        matches!(self.answer(), (301, "" | "PermanentRedirect") | (307, "TemporaryRedirect"))
    }

    /// The bucket's region, if the refusal may be due to another one.
    pub fn right_region(&self) -> Option<&str> {
        match self {
            Self::Refused { region, .. } if matches!(self.answer().0, 301 | 307 | 400) => region.as_deref(),
            _ => None,
        }
    }

    /// Whether the bucket takes no upload without a checksum, as with Object Lock.
    pub fn wants_checksum(&self) -> bool {
        matches!(self, Self::Refused { status: StatusCode::BAD_REQUEST, topic: Some(Topic::Checksum), .. })
    }

    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::Credentials { cause, .. } => cause.is_unreachable(),
            other => matches!(other, Self::Unreachable { .. } | Self::Proxy(_)),
        }
    }

    pub fn is_retryable(&self) -> bool {
        match (self, self.answer()) {
            (Self::Unreachable { .. } | Self::Proxy(_) | Self::Broken { .. }, _) => true,
            (Self::Credentials { cause, .. }, _) => cause.is_retryable(),
            // On S3, a 409 means that another write was under way, but not whether that succeeded. Azure's are final.
            (_, (409, "PublicAccessNotPermitted" | "AccountIsDisabled" | "SnapshotsPresent")) => false,
            (_, (409, code)) => !code.starts_with("Blob") && !code.starts_with("Container"),
            (_, (408 | 429 | 499 | 500 | 502..=504, _) | (400, "XAmzContentSHA256Mismatch" | "BadDigest")) => true,
            (_, (_, code)) => TRANSIENT.contains(&code),
        }
    }
}

/// Runs a request of `object_store` to its end. Its transport blocks, so it needs no runtime.
pub(super) fn wait_for<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T, Failure> {
    futures_executor::block_on(request).map_err(|error| Failure::of_library(&error))
}

pub(super) fn is_web_page(answer: &Response<Vec<u8>>) -> bool {
    answer.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
}

/// A region becomes part of a host name.
pub(super) fn is_region(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

pub(super) fn text_of_element(xml: &[u8], name: &str) -> Option<String> {
    let mut reader = quick_xml::Reader::from_reader(xml);
    loop {
        match reader.read_event().ok()? {
            Event::Start(start) if start.name().as_ref() == name.as_bytes() => {
                let text = reader.read_text(start.name()).ok()?.decode().ok()?;
                return Some(quick_xml::escape::unescape(text.trim()).ok()?.into_owned());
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
