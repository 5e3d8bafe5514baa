//! Makes a client from the `AWS_*` variables and a profile. No message here quotes a key or a URL that may hold one.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use object_store::RetryConfig;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredentialProvider};
use ureq::http::Uri;

use super::address::Address;
use super::profile::Profile;
use super::transport::Transport;
use crate::util::environment::variable;
use crate::util::error::{Error, ErrorKind, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const ROLE_SWITCH: &str = "TENSORKEEP_AWS_INSTANCE_ROLE";

/// The variables that say how a machine or a container gets its role.
const ROLE_VARIABLES: [(&str, Key); 8] = [
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", Key::MetadataEndpoint),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", Key::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", Key::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", Key::ContainerAuthorizationTokenFile),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", Key::WebIdentityTokenFile),
    ("AWS_ROLE_ARN", Key::RoleArn),
    ("AWS_ROLE_SESSION_NAME", Key::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", Key::StsEndpoint),
];

/// Profile settings that select an identity other than the profile's keys or the machine's role. They are refused.
const INDIRECT: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "credential_process"];

/// The environment as it was when the store was opened. The profile is read anew for each client.
pub(super) struct Settings {
    variables: HashMap<String, String>,
    profile: Profile,
    /// Stays as it was first read, so that an edit of the profile cannot move an open store to another server.
    endpoint: OnceLock<Option<String>>,
    pub timeout: Duration,
}

pub(super) struct Client {
    pub bucket: AmazonS3,
    /// The server, for messages.
    pub endpoint: String,
    /// Where the key is from, for messages.
    pub key_source: String,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.to_string_lossy().trim().to_owned())))
            .filter(|(name, value)| (name.starts_with("AWS_") || name == ROLE_SWITCH) && !value.is_empty());
        let timeout = variable("TENSORKEEP_S3_TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT), |text| {
            let seconds = text.to_string_lossy().parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
            seconds.map(Duration::from_secs_f64).ok_or_else(|| {
                Error::invalid(format!("$TENSORKEEP_S3_TIMEOUT is {text:?}")).hint("give seconds, from 0.001 to 86400")
            })
        })?;
        let (variables, profile) = (variables.collect(), Profile::from_environment());
        Ok(Self { variables, profile, endpoint: OnceLock::new(), timeout })
    }

    fn get(&self, name: &str) -> Option<&String> {
        self.variables.get(name)
    }

    /// Sends nothing.
    pub fn client(&self, address: &Address, has_seen_expiry: Arc<AtomicBool>) -> Result<Client> {
        let profile = match (self.profile.read()?, &self.profile.name) {
            (None, Some(name)) => {
                let cause = format!("there is no AWS profile {name:?}");
                return Err(unusable(address, &cause).hint("check $AWS_PROFILE, ~/.aws/config and ~/.aws/credentials"));
            }
            (found, _) => found.unwrap_or_default(),
        };
        let region = self.get("AWS_REGION").or(self.get("AWS_DEFAULT_REGION")).or(profile.get("region"));
        let region = region.map_or("us-east-1", String::as_str);
        if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(Error::invalid(format!("{region:?} is no region")).hint("check $AWS_REGION and the profile"));
        }
        let configured = self.configured_endpoint(&profile)?;
        let own = self.endpoint.get_or_init(|| configured);
        // A certificate for the usual host names does not cover one with further dots.
        let is_host_name = |bucket: &str| bucket.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
        let has_own_host = own.is_none() && is_host_name(&address.bucket);
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = match own {
            Some(endpoint) => checked_endpoint(endpoint)?,
            None if has_own_host => format!("https://{}.s3.{region}.{domain}", address.bucket),
            None => format!("https://s3.{region}.{domain}"),
        };
        // The library's retries are off: they need an async runtime, and give up on a conditional PUT that timed out.
        let builder = AmazonS3Builder::new()
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_bucket_name(&address.bucket)
            .with_region(region)
            .with_endpoint(&endpoint)
            .with_virtual_hosted_style_request(has_own_host)
            .with_disable_bulk_delete(true);
        let (builder, key_source) = self.add_credentials(builder, &profile, address)?;
        let bucket = builder.with_http_connector(Transport::to_bucket(self.timeout, has_seen_expiry)?).build();
        Ok(Client { bucket: bucket.map_err(Error::internal)?, endpoint, key_source })
    }

    fn configured_endpoint(&self, profile: &HashMap<String, String>) -> Result<Option<String>> {
        let switch = "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS";
        let ignore = self.get(switch).or(profile.get("ignore_configured_endpoint_urls"));
        if ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        match self.get("AWS_ENDPOINT_URL_S3").or(self.get("AWS_ENDPOINT_URL")) {
            Some(endpoint) => Ok(Some(endpoint.clone())),
            None => self.profile.endpoint(profile),
        }
    }

    /// Fails unless there is a key or the role was asked for. Otherwise the library would fall back to the role.
    fn add_credentials(
        &self,
        builder: AmazonS3Builder,
        profile: &HashMap<String, String>,
        address: &Address,
    ) -> Result<(AmazonS3Builder, String)> {
        let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        let (mut source, mut key) = ("the environment".to_owned(), names.map(|name| self.get(name)));
        if key[0].or(key[1]).is_none() {
            source = format!("the profile {:?}", self.profile.name.as_deref().unwrap_or("default"));
            key = names.map(|name| profile.get(&name.to_ascii_lowercase()));
            if let Some(setting) = INDIRECT.iter().find(|setting| profile.contains_key(**setting)) {
                return Err(unusable(address, &format!("{source} uses {setting}, which is not supported"))
                    .hint("put its key into the environment with `aws configure export-credentials --format env`"));
            }
        }
        let is_disabled = self.get("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        match key {
            _ if key.iter().flatten().any(|part| part.chars().any(|c| !matches!(c, ' '..='~'))) => {
                Err(unusable(address, &format!("the key from {source} has a stray character")).hint("copy it again"))
            }
            [Some(id), Some(secret), token] => {
                let builder = builder.with_access_key_id(id).with_secret_access_key(secret);
                Ok((if let Some(token) = token { builder.with_token(token) } else { builder }, source))
            }
            [None, None, _] if self.get(ROLE_SWITCH).is_some_and(|value| value == "1") && !is_disabled => {
                let role = self.role(builder.clone())?;
                Ok((builder.with_credentials(role), "the instance role".into()))
            }
            [None, None, _] => Err(unusable(address, "no credentials were found").hint(format!(
                "set $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY, or $AWS_PROFILE; the instance role is used only \
                 with {ROLE_SWITCH}=1{}",
                if is_disabled { ", and without $AWS_EC2_METADATA_DISABLED" } else { "" }
            ))),
            _ => Err(unusable(address, &format!("{source} has only half of a key"))
                .hint("give both the access key id and the secret access key")),
        }
    }

    fn role(&self, mut builder: AmazonS3Builder) -> Result<AwsCredentialProvider> {
        for (name, key) in ROLE_VARIABLES {
            if let Some(value) = self.get(name) {
                builder = builder.with_config(key, value.trim_end_matches('/'));
            }
        }
        let built = builder.with_http_connector(Transport::to_role_service(self.timeout)?).build();
        Ok(built.map_err(Error::internal)?.credentials().clone())
    }
}

fn checked_endpoint(text: &str) -> Result<String> {
    let is_plain = |uri: Uri| {
        let has_valid_port = uri.port().is_some() || uri.authority().map(|all| all.as_str()) == uri.host();
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
            && has_valid_port
    };
    if text.contains(['@', '?', '#']) || !text.parse().is_ok_and(is_plain) {
        return Err(Error::invalid("the S3 endpoint is not a plain http:// or https:// URL")
            .hint("set $AWS_ENDPOINT_URL, or the profile's endpoint_url, to one such as https://s3.example.com:9000"));
    }
    Ok(text.trim_end_matches('/').into())
}

fn unusable(address: &Address, cause: &str) -> Error {
    let url = address.url("");
    Error::new(ErrorKind::Storage { errno: None, path: url.clone().into() }, format!("cannot open {url}: {cause}"))
}
