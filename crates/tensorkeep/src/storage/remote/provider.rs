//! What differs between S3, Azure and Google: the words for messages, and how a client is made.

use std::sync::Arc;
use std::time::Duration;

use object_store::list::PaginatedListStore;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use ureq::http::Uri;

use super::address::Address;
use super::credentials::Credentials;
use super::failure::{Failure, wait_for};
use super::transport::{Seen, Transports};
use super::{aws, azure, google};
use crate::util::environment::Variables;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::http::{Bundle, Network};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) const CLOUDS: [&Cloud; 3] = [&aws::CLOUD, &google::CLOUD, &azure::CLOUD];

/// The facts about one kind of URL.
pub(super) struct Cloud {
    pub scheme: &'static str,
    /// As in "that of an S3 server".
    pub server: &'static str,
    /// What it calls a bucket.
    pub bucket: &'static str,
    /// The settings for the key, the server and the trusted certificates.
    pub key_settings: &'static str,
    pub endpoint_setting: &'static str,
    pub bundle_variable: &'static str,
    /// The variable that turns signing off, to read a public bucket.
    pub unsigned_variable: &'static str,
    /// The hint for a key that is not allowed to do something.
    pub permissions: &'static str,
    pub provider: fn() -> Box<dyn Provider>,
}

/// Makes clients, and holds what must outlast one.
pub(super) trait Provider: Send + Sync {
    /// Checks the settings, and sends nothing.
    fn client(&self, settings: &Settings, learned: &Learned) -> Result<Client>;
}

/// What was known when the store was opened.
pub(super) struct Settings {
    pub address: Address,
    pub variables: Variables,
    pub timeout: Duration,
    pub seen: Arc<Seen>,
}

/// What refusals have shown since.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Learned {
    pub key_was_refused: bool,
    pub region: Option<String>,
    pub needs_checksum: bool,
}

pub(super) struct Client {
    pub api: Box<dyn Api>,
    pub credentials: Arc<dyn Credentials>,
    /// The server, for messages.
    pub endpoint: String,
    /// The region that requests are signed for, where there is such a thing.
    pub region: Option<String>,
}

/// The requests that a store needs.
pub(super) trait Api: Send + Sync {
    fn objects(&self) -> &dyn ObjectStore;

    fn listings(&self) -> &dyn PaginatedListStore;

    fn delete(&self, path: &Path) -> Result<(), Failure> {
        wait_for(self.objects().delete(path))
    }
}

impl<T: ObjectStore + PaginatedListStore> Api for T {
    fn objects(&self) -> &dyn ObjectStore {
        self
    }

    fn listings(&self) -> &dyn PaginatedListStore {
        self
    }
}

impl Settings {
    pub fn new(address: Address) -> Result<Self> {
        let variables = Variables::current();
        let timeout = variables.get("TENSORKEEP_S3_TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT), |text| {
            let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
            seconds.map(Duration::from_secs_f64).ok_or_else(|| {
                Error::invalid(format!("$TENSORKEEP_S3_TIMEOUT is {text:?}, which is not a valid timeout"))
                    .hint("give seconds, from 0.001 to 86400")
            })
        })?;
        Ok(Self { address, variables, timeout, seen: Arc::default() })
    }

    pub fn transports(&self, bundle: Option<Bundle>) -> Transports {
        let network = Network::new(&self.variables, bundle);
        Transports { network, timeout: self.timeout, cloud: self.address.cloud, seen: self.seen.clone() }
    }

    pub fn is_unsigned(&self) -> bool {
        self.variables.is_true(self.address.cloud.unsigned_variable)
    }

    /// An error for settings that give no way in.
    pub fn unusable(&self, cause: &str) -> Error {
        let url = self.address.url("");
        Error::new(ErrorKind::Storage { errno: None, path: url.clone().into() }, format!("cannot open {url}: {cause}"))
    }
}

/// The library's retries are off: they need an async runtime, and give up on a conditional PUT that timed out.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// The URL without a slash at its end. The error names the `setting`, and does not quote what may hold a password.
pub(super) fn checked_endpoint(text: &str, setting: &str) -> Result<String> {
    let is_plain = |uri: Uri| {
        let has_valid_port = uri.port().is_some() || uri.authority().map(|all| all.as_str()) == uri.host();
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
            && has_valid_port
    };
    if text.contains(['@', '?', '#']) || !text.parse().is_ok_and(is_plain) || url::Url::parse(text).is_err() {
        return Err(Error::invalid("the endpoint is not a plain http:// or https:// URL")
            .hint(format!("set {setting} to a URL such as https://storage.example.com:9000")));
    }
    Ok(text.trim_end_matches('/').into())
}
