//! What all HTTP clients share: proxies, trusted certificates, and the rule that metadata services need a permit.

mod forwarding;
mod proxy;
mod tls;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ureq::Agent;
use ureq::config::{Config, ConfigBuilder};
use ureq::http::Uri;
use ureq::typestate::AgentScope;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, TcpConnector, Transport,
};

use self::forwarding::Forwarding;
use self::proxy::Proxies;
use self::tls::Trust;
pub(crate) use self::tls::{Bundle, certificate_problem};
use super::environment::Variables;

/// Shows that the user has allowed the machine's metadata service to be asked. Nothing else can reach one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MetadataPermit(());

impl MetadataPermit {
    pub fn if_switched_on(variables: &Variables, switch: &str) -> Option<Self> {
        (variables.get(switch) == Some("1")).then_some(Self(()))
    }
}

/// How an agent gets to its servers.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Route {
    /// Through the proxy that the environment names, if any.
    Usual,
    /// Never through a proxy, which would answer with its own machine's identity.
    Direct,
    /// Like `Direct`, and a metadata address is allowed.
    Metadata(MetadataPermit),
}

/// The proxies and certificates of one environment.
#[derive(Debug, Clone)]
pub(crate) struct Network {
    proxies: Arc<Proxies>,
    trust: Arc<Trust>,
}

impl Network {
    /// A `bundle` takes the place of the certificates that would be trusted otherwise.
    pub fn new(variables: &Variables, bundle: Option<Bundle>) -> Self {
        Self { proxies: Arc::new(Proxies::new(variables)), trust: Arc::new(Trust::new(variables, bundle)) }
    }

    pub fn agent(&self, route: Route, config: ConfigBuilder<AgentScope>) -> Agent {
        let config = config
            .proxy(None)
            .user_agent(concat!("tensorkeep/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false);
        let router = Router { network: self.clone(), route };
        Agent::with_parts(config.build(), router.clone(), router)
    }
}

/// Decides for each connection, so that a redirect gets the proxy and the checks of its own URL.
#[derive(Debug, Clone)]
struct Router {
    network: Network,
    route: Route,
}

impl Router {
    fn proxy_for(&self, uri: &Uri) -> Option<&proxy::Setting> {
        self.network.proxies.choose(uri).filter(|_| matches!(self.route, Route::Usual))
    }

    fn connect_to(&self, details: &ConnectionDetails, proxy: &ureq::Proxy) -> Result<Box<dyn Transport>, ureq::Error> {
        let to_proxy = ConnectionDetails {
            uri: proxy.uri(),
            addrs: DefaultResolver::default().resolve(proxy.uri(), details.config, details.timeout)?,
            run_connector: details.run_connector.clone(),
            current_time: details.current_time.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        };
        self.network.trust.secure(&to_proxy, open_socket(&to_proxy)?)
    }

    fn tunnel(&self, details: &ConnectionDetails, proxy: ureq::Proxy) -> Result<Box<dyn Transport>, ureq::Error> {
        let trust = self.network.trust.clone();
        let through_proxy = ConnectionDetails {
            config: &Config::builder().proxy(Some(proxy)).build(),
            resolver: &DefaultResolver::default(),
            run_connector: Arc::new(move |to_proxy| trust.secure(to_proxy, open_socket(to_proxy)?)),
            addrs: self.empty(),
            current_time: details.current_time.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        };
        let tunnel = ConnectProxyConnector::default().connect(&through_proxy, None::<()>)?;
        Ok(Box::new(tunnel.ok_or(ureq::Error::ConnectionFailed)?))
    }
}

impl Resolver for Router {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let check = |host: &str| {
            if !matches!(self.route, Route::Metadata(_)) && is_metadata_host(host) {
                return Err(ureq::Error::Other(
                    "the address is that of a cloud's metadata service, so tensorkeep will not send this request there"
                        .into(),
                ));
            }
            Ok(())
        };
        check(uri.host().unwrap_or_default())?;
        // The proxy looks the name up. This machine may be unable to.
        if self.proxy_for(uri).is_some() {
            return Ok(self.empty());
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        addresses.iter().try_for_each(|address| check(&address.ip().to_string()))?;
        Ok(addresses)
    }
}

impl Connector for Router {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Self::Out>, ureq::Error> {
        let socket = match self.proxy_for(details.uri) {
            Some(setting) => {
                let proxy = setting.proxy()?;
                let failed = |cause| setting.failure(&cause_of(cause));
                if details.needs_tls() {
                    self.tunnel(details, proxy).map_err(failed)?
                } else {
                    let socket = self.connect_to(details, &proxy).map_err(failed)?;
                    let refusal = setting.failure("it answered 407, so its login is missing or wrong");
                    Box::new(Forwarding::new(socket, &proxy, details.uri, refusal))
                }
            }
            None => open_socket(details)?,
        };
        self.network.trust.secure(details, socket).map(Some)
    }
}

fn open_socket(details: &ConnectionDetails) -> Result<Box<dyn Transport>, ureq::Error> {
    let socket = TcpConnector::default().connect(details, None::<()>)?;
    Ok(Box::new(socket.ok_or(ureq::Error::ConnectionFailed)?))
}

fn cause_of(error: ureq::Error) -> String {
    match error {
        ureq::Error::ConnectProxyFailed(cause) => cause,
        ureq::Error::Io(cause) => cause.to_string(),
        other => other.to_string(),
    }
}

/// The address in a URL's host, unless that is a name.
pub(crate) fn address_in(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok().map(|address: IpAddr| address.to_canonical())
}

fn is_metadata_host(host: &str) -> bool {
    const ADDRESSES: [IpAddr; 3] = [
        IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
        IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
        IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
    ];
    address_in(host).is_some_and(|address| ADDRESSES.contains(&address))
        || host.trim_end_matches('.').eq_ignore_ascii_case("metadata.google.internal")
}
