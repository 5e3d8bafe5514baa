//! Which certificates are trusted, and TLS over a socket. ureq's own connector takes no verifier, so this replaces it.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
    StreamOwned,
};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, LazyBuffers, NextTimeout, Transport, TransportAdapter};

use crate::util::environment::{Variables, expand_home};
use crate::util::error::{Error, Result, file_error};

/// A file of certificates.
pub(crate) struct Bundle {
    /// The setting that names it, for messages.
    pub setting: String,
    pub path: PathBuf,
}

impl Bundle {
    pub fn in_variable(variables: &Variables, name: &str) -> Option<Self> {
        Some(Self { setting: format!("${name}"), path: variables.path(name)? })
    }

    fn read(&self) -> Result<Vec<CertificateDer<'static>>> {
        let pem = std::fs::read(expand_home(&self.path)).map_err(|cause| {
            file_error("read", &self.path, &cause).hint(format!("check {}, which names that file", self.setting))
        })?;
        Ok(CertificateDer::pem_slice_iter(&pem).flatten().collect())
    }
}

#[derive(Debug)]
pub(super) struct Trust {
    /// A bundle that cannot be read is an error only for a server that uses TLS.
    named: Result<Vec<CertificateDer<'static>>>,
    has_usual_roots: bool,
    /// Made at the first use, since reading the system's roots takes a while.
    config: OnceLock<Option<Arc<ClientConfig>>>,
}

impl Trust {
    pub fn new(variables: &Variables, own: Option<Bundle>) -> Self {
        // Many machines set this one for Python alone, so it only adds to the others, and may be unreadable.
        let added = Bundle::in_variable(variables, "REQUESTS_CA_BUNDLE").filter(|_| own.is_none());
        let bundle = own.or_else(|| Bundle::in_variable(variables, "SSL_CERT_FILE"));
        let added = added.and_then(|added| added.read().ok()).unwrap_or_default();
        let named = bundle.as_ref().map_or(Ok(Vec::new()), Bundle::read).map(|named| [named, added].concat());
        Self { named, has_usual_roots: bundle.is_none(), config: OnceLock::new() }
    }

    /// `None` if no certificate is usable.
    fn make_config(&self, mut named: Vec<CertificateDer<'static>>) -> Option<Arc<ClientConfig>> {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but the other one takes minutes to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        if self.has_usual_roots {
            named.extend(rustls_native_certs::load_native_certs().certs);
            // A container may have no roots of its own, or old ones.
            roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
        }
        roots.add_parsable_certificates(named.iter().cloned());
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().ok()?;
        let verifier = Arc::new(Verifier { usual, named });
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().ok()?;
        Some(Arc::new(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()))
    }

    /// Adds TLS to `socket` if the URL asks for it.
    pub fn secure(
        &self,
        details: &ConnectionDetails,
        socket: Box<dyn Transport>,
    ) -> Result<Box<dyn Transport>, ureq::Error> {
        if !details.needs_tls() {
            return Ok(socket);
        }
        let named = self.named.as_ref().map_err(|unreadable| io::Error::other(unreadable.clone()))?;
        let config = self.config.get_or_init(|| self.make_config(named.clone())).clone();
        let config = config.ok_or(ureq::Error::Tls("none of the trusted certificates can be read"))?;
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let name = ServerName::try_from(host).map_err(|_| ureq::Error::Tls("the host name is not valid"))?;
        let mut connection = ClientConnection::new(config, name)?;
        let mut socket = TransportAdapter::new(socket, details.current_time.clone());
        socket.set_timeout(details.timeout);
        connection.complete_io(&mut socket)?;
        let buffers = LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Box::new(Secured { buffers, stream: StreamOwned::new(connection, socket) }))
    }
}

/// Also accepts a server's certificate that is itself in the bundle, as `openssl req -x509` makes them.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    named: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The dates are checked before the issuer, and the name after it.
            Err(rustls::Error::InvalidCertificate(cause))
                if lacks_issuer(&cause) && self.named.contains(certificate) =>
            {
                rustls::client::verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

fn lacks_issuer(cause: &CertificateError) -> bool {
    match cause {
        CertificateError::Other(other) => matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)),
        other => *other == CertificateError::UnknownIssuer,
    }
}

/// If TLS is what failed, the cause and a hint. `variable` is where the user may name a bundle.
pub(crate) fn certificate_problem(error: &io::Error, variable: &str) -> Option<(String, String)> {
    use CertificateError::*;
    if let Some(unreadable) = error.get_ref()?.downcast_ref::<Error>() {
        return Some((unreadable.message().into(), unreadable.hint_text()?.into()));
    }
    let (cause, hint) = match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => (
            "its certificate is for another name".into(),
            "use a host name that the certificate lists as a subject alternative name".into(),
        ),
        rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        ) => (
            "its certificate has expired, or is not valid yet".into(),
            "renew the certificate, or correct this machine's clock".into(),
        ),
        rustls::Error::InvalidCertificate(cause) => (
            if lacks_issuer(cause) { "its certificate is not trusted".into() } else { error.to_string() },
            format!(
                "set ${variable} to a PEM file with that certificate, or with that of the authority that signed it"
            ),
        ),
        other => (other.to_string(), "if the server does not use TLS, begin its URL with http://".into()),
    };
    Some((cause, hint))
}

struct Secured {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl Transport for Secured {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for Secured {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TLS")
    }
}
