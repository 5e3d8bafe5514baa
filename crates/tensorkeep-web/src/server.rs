//! Listens, and serves until Ctrl-C.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tensorkeep::{Error, ErrorKind, Result, Store};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC as Signal, ctrl_c};

use crate::guard::{self, Guard};
use crate::routes;

const USUAL_PORT: u16 = 8357;

/// How many pages and downloads are worked on at once. More wait their turn.
const WORKERS: usize = 32;

/// Where to listen, and whom to answer.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// 127.0.0.1 unless given. One that is not loopback needs `token`.
    pub host: Option<IpAddr>,
    /// 0 takes any free one. So does `None`, if the usual one is taken.
    pub port: Option<u16>,
    /// Whether to answer only those who have a random token, which is part of [`Server::url`].
    pub token: bool,
    /// The names that it may be reached by, besides `localhost`.
    pub allowed_hosts: Vec<String>,
}

/// A server that listens, and answers once it is [run](Self::run).
pub struct Server {
    store: Store,
    guard: Guard,
    address: SocketAddr,
    listener: TcpListener,
    interrupt: Signal,
    runtime: Runtime,
}

impl Server {
    /// Reads the store's records, which may be yet to be made, and takes the port.
    pub fn bind(store: Store, options: Options) -> Result<Self> {
        let host = options.host.unwrap_or(Ipv4Addr::LOCALHOST.into());
        guard::check_exposure(host.is_loopback(), options.token)?;
        store.overview()?;
        let no_runtime = |cause| Error::new(ErrorKind::OutOfMemory, format!("cannot start the server: {cause}"));
        let runtime =
            Builder::new_current_thread().enable_all().max_blocking_threads(WORKERS).build().map_err(no_runtime)?;
        let listen = |port| {
            let listener = runtime.block_on(TcpListener::bind(SocketAddr::new(host, port)))?;
            Ok::<_, io::Error>((listener.local_addr()?, listener))
        };
        let port = options.port.unwrap_or(USUAL_PORT);
        let (address, listener) = listen(port)
            .or_else(|cause| if options.port.is_none() { listen(0) } else { Err(cause) })
            .map_err(|cause| cannot_listen(SocketAddr::new(host, port), &cause))?;
        // Before the caller tells anyone of the address, so that no Ctrl-C comes too early.
        let interrupt = runtime.block_on(async { ctrl_c() }).map_err(no_runtime)?;
        Ok(Self { store, guard: Guard::new(address, options)?, address, listener, interrupt, runtime })
    }

    /// The link that opens it, with the token if there is one.
    pub fn url(&self) -> String {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        format!("http://{address}/{}", self.guard.token().map(|token| format!("?token={token}")).unwrap_or_default())
    }

    /// Returns at Ctrl-C. Nothing is ever written, so what is under way is simply left.
    pub fn run(self) -> Result<()> {
        let Self { store, guard, address, listener, mut interrupt, runtime } = self;
        let served = runtime.block_on(async {
            tokio::select! {
                served = axum::serve(listener, routes::router(store, guard)) => served,
                _ = interrupt.recv() => Ok(()),
            }
        });
        runtime.shutdown_background();
        served.map_err(|cause| cannot_listen(address, &cause))
    }
}

#[cfg(unix)]
fn ctrl_c() -> io::Result<Signal> {
    signal(SignalKind::interrupt())
}

fn cannot_listen(address: SocketAddr, cause: &io::Error) -> Error {
    Error::new(ErrorKind::Conflict, format!("cannot listen on {address}: {cause}")).hint(match cause.kind() {
        io::ErrorKind::AddrNotAvailable => "give --host an address of this machine",
        _ => "choose another --port, or 0 for any free one",
    })
}
