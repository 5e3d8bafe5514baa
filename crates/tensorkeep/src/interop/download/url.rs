//! A URL, and the part of it that is fit to be shown.

use percent_encoding::percent_decode_str;
use ureq::http::Uri;

use crate::util::error::{Error, ErrorKind, Result};
use crate::util::file_names;
use crate::util::id::Digest;

/// It has no `Debug`, since its login and query may be secrets.
pub(crate) struct Url {
    pub request: Uri,
    /// The URL without login, query and fragment.
    pub shown: String,
    /// The name of the file.
    pub name: String,
    /// The expected hash, in lowercase.
    pub sha256: Option<String>,
    /// Whether what it leads to never changes, so that a cached copy needs no check.
    pub is_immutable: bool,
    /// A bearer token, which only this URL's host gets.
    pub token: Option<String>,
}

impl Url {
    /// `None` for text that does not begin like one. Errors do not quote the text.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let is_scheme = |scheme: &str| !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let Some((scheme, _)) = text.trim().split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
            return Ok(None);
        };
        let scheme = scheme.to_ascii_lowercase();
        if scheme != "http" && scheme != "https" {
            return Err(Error::new(ErrorKind::Unsupported, format!("cannot read from a {scheme}:// URL"))
                .hint("give a path, hf://org/model, or a URL that begins with http(s), s3, gs or az"));
        }
        let malformed = || {
            Error::invalid("the URL is malformed").hint("check its host, and percent-encode /, ? and # in a password")
        };
        let mut url = url::Url::parse(text.trim()).map_err(|_| malformed())?;
        let shown = format!("{}{}", url.origin().ascii_serialization(), url.path());
        let sha256 = sha256_in(url.fragment().unwrap_or_default(), &shown)?;
        url.set_fragment(None);
        let request = url.as_str().parse().map_err(|_| malformed())?;
        let name = percent_decode_str(url.path().rsplit('/').next().unwrap_or_default()).decode_utf8_lossy();
        let is_plain = !name.contains('/') && name.len() <= 255 && file_names::check_relative(&name).is_ok();
        let name = if is_plain { name.into_owned() } else { "download".into() };
        Ok(Some(Self { request, shown, name, is_immutable: sha256.is_some(), sha256, token: None }))
    }

    /// The cache key, which covers the whole URL without revealing it.
    pub fn key(&self) -> Digest {
        Digest::of(format!("{}#{}", self.request, self.sha256.as_deref().unwrap_or_default()).as_bytes())
    }
}

/// A hash that cannot be checked is refused, since the caller would believe that it was.
fn sha256_in(fragment: &str, shown: &str) -> Result<Option<String>> {
    let fragment = fragment.to_ascii_lowercase();
    let Some(given) = fragment.split('&').find(|part| part.starts_with("sha") || part.starts_with("md5")) else {
        return Ok(None);
    };
    match given.strip_prefix("sha256=") {
        Some(hash) if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) => Ok(Some(hash.into())),
        _ => Err(Error::invalid(format!("the hash after {shown} cannot be checked"))
            .hint("end the URL with #sha256= and 64 hexadecimal digits")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Url {
        Url::parse(text).unwrap().unwrap()
    }

    #[test]
    fn secrets_are_not_shown_but_tell_urls_apart() {
        let url = parse(" HTTPS://me:secret@host:8/a/my model.pt?token=secret#top\n");
        assert_eq!((url.shown.as_str(), url.name.as_str()), ("https://host:8/a/my%20model.pt", "my model.pt"));
        assert_ne!(parse("http://host/a?v=1").key(), parse("http://host/a?v=2").key());
        for text in ["https://me:secret/x@host/a", "https://me:secret#x@host/a", "ftp://me:secret@host/a", "http://"] {
            assert!(!Url::parse(text).err().unwrap().to_string().contains("secret"), "{text}");
        }
    }

    #[test]
    fn a_name_never_leads_elsewhere() {
        for text in ["http://host", "http://host/a/", "http://host/..%2Fx", "http://host/%2e%2e", "http://host/a%00"] {
            assert_eq!(parse(text).name, "download");
        }
    }
}
