//! The cloud, bucket and prefix of a URL such as `s3://bucket/prefix`.

use object_store::path::Path;

use super::provider::{CLOUDS, Cloud};
use crate::util::error::{Error, ErrorKind, Result};

pub(super) struct Address {
    pub cloud: &'static Cloud,
    pub bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

/// The cloud that a URL's scheme stands for.
pub(super) fn cloud_of(url: &str) -> Option<&'static Cloud> {
    let (scheme, _) = url.split_once(":/")?;
    CLOUDS.into_iter().find(|cloud| cloud.scheme.eq_ignore_ascii_case(scheme))
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once(":/").unwrap_or_default();
        // Only the scheme is quoted, since the rest may hold a password.
        let cloud = cloud_of(url).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("cannot open a store at a {scheme}:// URL"))
                .hint("give a directory, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX")
        })?;
        let start = format!("{}://{}", cloud.scheme, cloud.bucket.to_ascii_uppercase());
        let invalid = |message: String| Error::invalid(message).hint(format!("write {start} or {start}/PREFIX"));
        // A URL that went through a path type has lost a slash.
        let rest = rest.strip_prefix('/').unwrap_or(rest);
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // These messages must not quote the URL.
        if bucket.contains([':', '@']) || rest.contains('?') {
            return Err(Error::invalid(format!("the URL of a {} cannot hold a key, a port or a query", cloud.bucket))
                .hint(format!(
                    "to give a key, set {}; to name a server, set {}",
                    cloud.key_settings, cloud.endpoint_setting
                )));
        }
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(is_allowed) {
            return Err(invalid(format!("{bucket:?} is not a valid name for a {}", cloud.bucket)));
        }
        let prefix = match prefix.trim_end_matches('/') {
            "" => String::new(),
            prefix if !prefix.starts_with('/') && Path::parse(prefix).is_ok() => format!("{prefix}/"),
            _ => {
                return Err(invalid(format!(
                    "the prefix {prefix:?} has a control character, two slashes in a row, or `.` or `..` as a part"
                )));
            }
        };
        Ok(Self { cloud, bucket: bucket.into(), prefix })
    }

    /// The whole bucket, and the name in it that this address has.
    pub fn split(self) -> (Self, String) {
        let name = self.prefix.trim_end_matches('/').into();
        (Self { prefix: String::new(), ..self }, name)
    }

    /// The full object name for a key of the store.
    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn path(&self, key: &str) -> Result<Path> {
        Path::parse(self.name(key)).map_err(Error::internal)
    }

    pub fn url(&self, key: &str) -> String {
        format!("{}://{}/{}", self.cloud.scheme, self.bucket, self.name(key)).trim_end_matches('/').into()
    }
}
