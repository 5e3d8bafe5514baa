//! The bucket and prefix of an `s3://` URL.

use object_store::path::Path;

use crate::util::error::{Error, Result};

pub(super) struct Address {
    pub bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |message: String| Error::invalid(message).hint("write s3://BUCKET or s3://BUCKET/PREFIX");
        // A URL that went through a path type has lost a slash.
        let rest = url.split_once(":/").map_or("", |(_, rest)| rest.strip_prefix('/').unwrap_or(rest));
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // These messages must not quote the URL.
        if bucket.contains([':', '@']) || rest.contains('?') {
            return Err(Error::invalid("the URL of a store takes no key, port or query")
                .hint("set $AWS_ACCESS_KEY_ID, $AWS_SECRET_ACCESS_KEY and, for another server, $AWS_ENDPOINT_URL"));
        }
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(is_allowed) {
            return Err(invalid(format!("{bucket:?} is no name for a bucket")));
        }
        let prefix = match prefix.trim_end_matches('/') {
            "" => String::new(),
            prefix if !prefix.starts_with('/') && Path::parse(prefix).is_ok() => format!("{prefix}/"),
            _ => return Err(invalid(format!("{prefix:?} has a control character, or a part that is empty, . or .."))),
        };
        Ok(Self { bucket: bucket.into(), prefix })
    }

    /// The full object name for a key of the store.
    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn path(&self, key: &str) -> Result<Path> {
        Path::parse(self.name(key)).map_err(Error::internal)
    }

    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{}", self.bucket, self.name(key)).trim_end_matches('/').into()
    }
}
