//! The settings that all HTTP clients share: trusted certificates and the user agent.

use std::sync::Arc;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

use super::environment::variable;
use super::error::{Result, file_error};

/// Trusts the bundle named by the first of these variables that is set, or else the system's and the built-in roots.
pub(crate) fn client(bundle_variables: &[&str]) -> Result<ConfigBuilder<AgentScope>> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(roots(bundle_variables)?);
    Ok(Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("tensorkeep/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false))
}

fn roots(bundle_variables: &[&str]) -> Result<RootCerts> {
    let Some((name, path)) = bundle_variables.iter().find_map(|name| Some((name, variable(name)?))) else {
        // A container may have no roots of its own, or old ones.
        let system = rustls_native_certs::load_native_certs().certs;
        let all = system.iter().chain(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
        return Ok(all.map(|root| Certificate::from_der(root).to_owned()).into());
    };
    let pem = std::fs::read(&path)
        .map_err(|cause| file_error("read", path.as_ref(), &cause).hint(format!("check ${name}")))?;
    let certificates = ureq::tls::parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    Ok(certificates.into())
}
