//! Which proxy a URL goes through. The variables are read as Python's `urllib`, and so boto3, reads them.

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use crate::util::environment::Variables;

#[derive(Debug)]
pub(super) struct Proxies {
    http: Option<Setting>,
    https: Option<Setting>,
    /// The entries of `no_proxy`, in lower case.
    exceptions: Vec<String>,
}

/// A variable that names a proxy.
pub(super) struct Setting {
    name: String,
    url: String,
}

impl Proxies {
    pub fn new(variables: &Variables) -> Self {
        let setting = |lower: &str| {
            // The lower-case name comes first, even when it is empty.
            let name = if variables.has(lower) { lower.into() } else { lower.to_ascii_uppercase() };
            variables.get(&name).map(|url| Setting { url: url.into(), name })
        };
        let for_all = || setting("all_proxy").filter(|setting| setting.proxy().is_ok());
        let exceptions = setting("no_proxy").map(|setting| setting.url.to_ascii_lowercase()).unwrap_or_default();
        Self {
            http: setting("http_proxy").or_else(for_all),
            https: setting("https_proxy").or_else(for_all),
            exceptions: exceptions
                .split(',')
                .map(str::trim)
                .filter(|entry| !entry.is_empty())
                .map(Into::into)
                .collect(),
        }
    }

    pub fn choose(&self, uri: &Uri) -> Option<&Setting> {
        let host = uri.host()?.to_ascii_lowercase();
        let with_port = uri.port().map(|port| format!("{host}:{port}"));
        let names = [Some(host.as_str()), Some(host.trim_matches(['[', ']'])), with_port.as_deref()];
        if self.exceptions.iter().any(|entry| names.iter().flatten().any(|name| covers(entry, name))) {
            return None;
        }
        if uri.scheme_str() == Some("https") { self.https.as_ref() } else { self.http.as_ref() }
    }
}

/// A domain covers the names below it. A star may stand at either end.
fn covers(entry: &str, name: &str) -> bool {
    if let Some(start) = entry.strip_suffix('*') {
        return name.starts_with(start);
    }
    name.strip_suffix(entry.trim_start_matches(['*', '.'])).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Setting {
    pub fn proxy(&self) -> Result<Proxy, ureq::Error> {
        let is_http = |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        Proxy::new(&self.url).ok().filter(is_http).ok_or_else(|| self.failure("it is not an http:// or https:// URL"))
    }

    pub fn failure(&self, cause: &str) -> ureq::Error {
        ureq::Error::ConnectProxyFailed(format!("the proxy in ${} failed: {cause}", self.name))
    }
}

/// The URL is left out, since it may hold a password.
impl std::fmt::Debug for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let proxies = Proxies::new(&variables.iter().copied().collect());
        proxies.choose(&url.parse().unwrap()).map(|setting| setting.name.clone())
    }

    #[test]
    fn the_scheme_picks_the_variable() {
        let both = [("HTTPS_PROXY", "a:1"), ("https_proxy", "b:1"), ("ALL_PROXY", "socks5://c:1")];
        assert_eq!(chosen(&both, "https://s3.test").as_deref(), Some("https_proxy"));
        assert_eq!(chosen(&both, "http://s3.test"), None);
        assert_eq!(chosen(&[("HTTP_PROXY", "a:1"), ("http_proxy", "")], "http://s3.test"), None);
        assert_eq!(chosen(&[("ALL_PROXY", "http://a:1")], "http://s3.test").as_deref(), Some("ALL_PROXY"));
    }

    #[test]
    fn an_exception_covers_its_subdomains() {
        let is_exempt =
            |list| chosen(&[("https_proxy", "a:1"), ("NO_PROXY", list)], "https://S3.corp.test:9").is_none();
        for list in ["corp.test", "a, .CORP.test ", "*.corp.test", "s3.corp.test:9", "s3.*", "*"] {
            assert!(is_exempt(list), "{list}");
        }
        for list in ["orp.test", "corp", "s3.corp.test:8", ",", "."] {
            assert!(!is_exempt(list), "{list}");
        }
    }
}
