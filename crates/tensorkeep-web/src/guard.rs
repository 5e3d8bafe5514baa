//! Decides who gets an answer, and tells browsers to trust nothing but this server.

use std::net::{IpAddr, SocketAddr};

use axum::extract::Request;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use tensorkeep::{Error, ErrorKind, Result};

use crate::query::Query;
use crate::server::Options;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

const FOREIGN_HOST: &str = "error: this server does not answer to that host name\n\
                            hint: open the link that `tensorkeep ui` printed, or start it with --allow-host NAME\n";

const NO_TOKEN: &str = "error: this server needs its token\nhint: open the whole link that `tensorkeep ui` printed\n";

/// Fails if the store would be open to other machines without a token.
pub fn check_exposure(is_loopback: bool, has_token: bool) -> Result<()> {
    if is_loopback || has_token {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Invalid, "with this --host, anyone on the network could read the whole store")
        .hint("add --token, or leave out --host and forward the port with `ssh -L`"))
}

pub struct Guard {
    address: SocketAddr,
    names: Vec<String>,
    token: Option<String>,
}

impl Guard {
    pub fn new(address: SocketAddr, options: Options) -> Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|cause| Error::internal(format!("no source of randomness: {cause}")))?;
        let token = options.token.then(|| format!("{:032x}", u128::from_le_bytes(random)));
        let name = |given: &String| {
            host_in(given).ok_or_else(|| {
                Error::new(ErrorKind::Invalid, format!("{given:?} is not a host name"))
                    .hint("give the name alone, as in --allow-host gpu-box")
            })
        };
        let names = options.allowed_hosts.iter().map(name).collect::<Result<_>>()?;
        Ok(Self { address, names, token })
    }

    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The answer to a request that may not pass.
    pub fn intercept(&self, request: &Request) -> Option<Response> {
        let headers = request.headers();
        if !values(headers, header::HOST).next().is_some_and(|host| self.answers_to(host)) {
            return Some((StatusCode::FORBIDDEN, FOREIGN_HOST).into_response());
        }
        let token = self.token()?;
        // Hashes compare in constant time.
        let is_right = |given: &str| blake3::hash(given.as_bytes()) == blake3::hash(token.as_bytes());
        // Servers on different ports of one host share their cookies.
        let cookie = format!("tensorkeep-{}=", self.address.port());
        if Query::of(request.uri()).get("token").is_some_and(is_right) {
            // With no path, a browser keeps it to the prefix that it sees, and so from a proxy's other users.
            let set = [(header::SET_COOKIE, format!("{cookie}{token}; HttpOnly; SameSite=Lax"))];
            return Some((set, Redirect::to(&without_token(request.uri()))).into_response());
        }
        let cookies = values(headers, header::COOKIE).flat_map(|line| line.split(';'));
        let in_cookies = cookies.filter_map(|pair| pair.trim().strip_prefix(&cookie));
        let as_bearer = values(headers, header::AUTHORIZATION).filter_map(|line| line.strip_prefix("Bearer "));
        let refusal = (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], NO_TOKEN);
        (!in_cookies.chain(as_bearer).any(is_right)).then(|| refusal.into_response())
    }

    /// A site can point its own name at this machine, and would then be allowed to read what is served. Any port will
    /// do, since a forwarded one differs.
    fn answers_to(&self, authority: &str) -> bool {
        host_in(authority).is_some_and(|host| {
            let address = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
            host == "localhost"
                || self.names.contains(&host)
                || address.is_ok_and(|address| address.is_loopback() || !self.address.ip().is_loopback())
        })
    }
}

fn host_in(authority: &str) -> Option<String> {
    let parsed = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@'))?;
    Some(parsed.host().to_ascii_lowercase())
}

fn values(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

/// So that a link copied from the address bar does not give the token away.
fn without_token(uri: &Uri) -> String {
    format!("./{}{}", uri.path().rsplit('/').next().unwrap_or_default(), Query::of(uri).without("token").spelled())
}

pub fn restrict(headers: &mut HeaderMap) {
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "no-referrer"),
        ("x-content-type-options", "nosniff"),
        ("cache-control", "no-store"),
    ] {
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_a_token() {
        assert!(check_exposure(true, false).is_ok() && check_exposure(false, true).is_ok());
        assert_eq!(*check_exposure(false, false).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
