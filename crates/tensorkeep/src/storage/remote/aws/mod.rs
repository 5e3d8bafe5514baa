//! Makes an S3 client from the `AWS_*` variables and a profile. No message quotes a key, or a URL that may hold one.

mod chain;
mod library;
mod profile;

use std::sync::OnceLock;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, Checksum};
use reqsign_aws_core::SSOCredentialProvider;

use self::chain::Chain;
use self::profile::{Files, Profile};
use super::credentials::{LastKey, Life, Renewing};
use super::failure::is_region;
use super::provider::{Client, Cloud, Learned, Provider, Settings, checked_endpoint, no_retries};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::http::{Bundle, address_in};
use crate::util::process::PerProcess;

pub(super) const CLOUD: Cloud = Cloud {
    scheme: "s3",
    server: "an S3 server",
    bucket: "bucket",
    key_settings: "$AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY, or $AWS_PROFILE",
    endpoint_setting: "$AWS_ENDPOINT_URL or the profile's endpoint_url",
    bundle_variable: "AWS_CA_BUNDLE",
    unsigned_variable: "AWS_NO_SIGN_REQUEST",
    permissions: "the key needs s3:ListBucket and s3:GetObject to read, and also s3:PutObject and s3:DeleteObject to \
                  write; for a requester-pays bucket, set AWS_REQUEST_PAYER=requester",
    provider: || Box::<Aws>::default(),
};

/// The profile is read anew for each client, since tools that hand out short-lived keys rewrite it.
#[derive(Default)]
struct Aws {
    /// Stays as it was first read, so that an edit of the profile cannot move an open store to another server.
    endpoint: OnceLock<Option<String>>,
    last_key: LastKey<AwsCredential>,
    /// It holds the newest refresh token, which is not written back to the disk.
    sso: PerProcess<SSOCredentialProvider>,
}

/// The variables and the chosen profile. A variable comes first.
struct Config<'a> {
    settings: &'a Settings,
    files: Files,
    profile: Profile,
}

impl Provider for Aws {
    fn client(&self, settings: &Settings, learned: &Learned) -> Result<Client> {
        let (config, bucket) = (Config::read(settings)?, &settings.address.bucket);
        if bucket.ends_with("--x-s3") {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("{bucket} is an S3 Express directory bucket, which is not supported"),
            )
            .hint("use a general purpose bucket"));
        }
        let region = learned.region.as_deref().map_or_else(|| config.region(), Ok)?;
        let configured = config.endpoint("s3")?;
        let own = self.endpoint.get_or_init(|| configured).as_deref();
        let is_virtual = config.is_virtual_hosted(own)?;
        let mut endpoint = own.map_or_else(|| usual_endpoint("s3", region), Into::into);
        if is_virtual {
            endpoint = endpoint.replacen("://", &format!("://{bucket}."), 1);
        }
        let transports = settings.transports(config.bundle());
        let chain = Chain { config: &config, transports: &transports, sso: self.sso.get() };
        let source = chain.source(learned.key_was_refused)?;
        let is_unsigned = source.life() == Life::NoKey;
        let credentials = Renewing::new(source, &self.last_key);
        // With credentials of ours, the library has no cause to look for a role by itself.
        let mut builder = AmazonS3Builder::new()
            .with_credentials(credentials.clone())
            .with_skip_signature(is_unsigned)
            .with_http_connector(transports.to_bucket())
            .with_retry(no_retries())
            .with_bucket_name(bucket)
            .with_region(region)
            .with_endpoint(&endpoint)
            .with_virtual_hosted_style_request(is_virtual)
            .with_request_payer(config.is_paying()?)
            .with_disable_bulk_delete(true);
        // Some servers refuse this header, so it is sent only to one that has asked for it.
        if learned.needs_checksum {
            builder = builder.with_checksum_algorithm(Checksum::SHA256);
        }
        let api = Box::new(config.add_encryption(builder)?.build().map_err(Error::internal)?);
        Ok(Client { api, credentials, endpoint, region: Some(region.into()) })
    }
}

impl<'a> Config<'a> {
    fn read(settings: &'a Settings) -> Result<Self> {
        let files = Files::new(&settings.variables);
        let name = settings.variables.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).unwrap_or("default");
        let profile = match files.profile(name)? {
            None if name != "default" => {
                return Err(settings
                    .unusable(&format!("there is no AWS profile {name:?}"))
                    .hint("check $AWS_PROFILE, ~/.aws/config and ~/.aws/credentials"));
            }
            found => found.unwrap_or_else(|| Profile::empty(name)),
        };
        Ok(Self { settings, files, profile })
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.settings.variables.get(name)
    }

    fn get(&self, variable: &str, in_profile: &str) -> Option<&str> {
        self.variable(variable).or(self.profile.get(in_profile))
    }

    fn region(&self) -> Result<&str> {
        let region = self.variable("AWS_REGION").or(self.get("AWS_DEFAULT_REGION", "region")).unwrap_or("us-east-1");
        if !is_region(region) {
            return Err(
                Error::invalid(format!("{region:?} is not a valid region")).hint("check $AWS_REGION and the profile")
            );
        }
        Ok(region)
    }

    /// The server that the user has named for a `service` such as `s3` or `sts`.
    fn endpoint(&self, service: &str) -> Result<Option<String>> {
        let ignore = self.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls");
        if ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        let own_variable = format!("AWS_ENDPOINT_URL_{}", service.to_ascii_uppercase());
        let endpoint = match self.settings.variables.first(&[&own_variable, "AWS_ENDPOINT_URL"]) {
            Some(endpoint) => Some(endpoint.into()),
            None => self.files.endpoint(&self.profile, service)?,
        };
        let setting = format!("${own_variable}, {}", CLOUD.endpoint_setting);
        endpoint.map(|endpoint| checked_endpoint(&endpoint, &setting)).transpose()
    }

    /// Whether the bucket goes into the host name, and not into the path.
    fn is_virtual_hosted(&self, own_endpoint: Option<&str>) -> Result<bool> {
        let bucket = &self.settings.address.bucket;
        // A certificate for the usual host names does not cover one with further dots.
        let fits_host = bucket.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
        let own_host = own_endpoint.and_then(|endpoint| Some(url::Url::parse(endpoint).ok()?.host_str()?.to_owned()));
        let style = self.get("AWS_S3_ADDRESSING_STYLE", "s3.addressing_style").unwrap_or("auto");
        match style.to_ascii_lowercase().as_str() {
            "auto" => Ok(fits_host && own_endpoint.is_none()),
            "virtual" => Ok(fits_host && own_host.is_none_or(|host| address_in(&host).is_none())),
            "path" => Ok(false),
            _ => Err(Error::invalid(format!("{style:?} is not a valid addressing style"))
                .hint("set $AWS_S3_ADDRESSING_STYLE, or the profile's addressing_style, to auto, virtual or path")),
        }
    }

    fn bundle(&self) -> Option<Bundle> {
        Bundle::in_variable(&self.settings.variables, CLOUD.bundle_variable).or_else(|| {
            Some(Bundle { setting: "the profile's ca_bundle".into(), path: self.profile.get("ca_bundle")?.into() })
        })
    }

    fn is_paying(&self) -> Result<bool> {
        match self.variable("AWS_REQUEST_PAYER").map(str::to_ascii_lowercase).as_deref() {
            None | Some("false") => Ok(false),
            Some("requester" | "true") => Ok(true),
            Some(other) => Err(Error::invalid(format!("$AWS_REQUEST_PAYER is {other:?}, which is not a valid value"))
                .hint("set it to requester, or unset it")),
        }
    }

    fn add_encryption(&self, builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
        let set = |builder: AmazonS3Builder, name: &str, value: &str| {
            Ok(builder.with_config(name.parse::<AmazonS3ConfigKey>().map_err(Error::internal)?, value))
        };
        let key = self.variable("AWS_SSE_KMS_KEY_ID");
        match (self.variable("AWS_SERVER_SIDE_ENCRYPTION").or(key.map(|_| "aws:kms")), key) {
            (None, _) => Ok(builder),
            (Some(kind @ ("AES256" | "aws:kms" | "aws:kms:dsse")), None) => {
                set(builder, "aws_server_side_encryption", kind)
            }
            (Some(kind @ ("aws:kms" | "aws:kms:dsse")), Some(key)) if super::credentials::is_printable(key) => {
                set(set(builder, "aws_server_side_encryption", kind)?, "aws_sse_kms_key_id", key)
            }
            _ => Err(Error::invalid(
                "$AWS_SERVER_SIDE_ENCRYPTION and $AWS_SSE_KMS_KEY_ID do not name a known kind of encryption",
            )
            .hint(
                "set $AWS_SERVER_SIDE_ENCRYPTION to AES256, aws:kms or aws:kms:dsse; only the last two take a key id",
            )),
        }
    }
}

fn usual_endpoint(service: &str, region: &str) -> String {
    let domain = match region.split('-').next() {
        Some("cn") => "amazonaws.com.cn",
        Some("eusc") => "amazonaws.eu",
        _ => "amazonaws.com",
    };
    format!("https://{service}.{region}.{domain}")
}
