use std::net::IpAddr;
use std::sync::Arc;

use tensorkeep::{Result, Watcher};
use tensorkeep_web::{Options, Server};

use crate::args::Global;
use crate::terminal;

/// Serve the store as a read-only web page, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "From another machine, forward the port: ssh -L 8357:127.0.0.1:8357 HOST")]
pub struct Args {
    /// The port, or 0 for any free one [default: 8357 if it is free]
    #[arg(long)]
    port: Option<u16>,
    /// The address to listen on. One that other machines can reach needs --token [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<IpAddr>,
    /// Answer only those who have a random token, which is printed as part of the link
    #[arg(long)]
    token: bool,
    /// Answer to this host name too, besides localhost; repeat it for several
    #[arg(long = "allow-host", value_name = "NAME")]
    allowed_hosts: Vec<String>,
}

/// The progress of a download is the browser's to show.
struct OnlyWarnings;

impl Watcher for OnlyWarnings {
    fn warning(&self, message: &str) {
        terminal::warning(message);
    }
}

pub fn run(Args { port, host, token, allowed_hosts }: Args, global: &Global) -> Result<()> {
    let store = global.any_store()?.watched(Arc::new(OnlyWarnings));
    let location = store.location();
    let server = Server::bind(store, Options { host, port, token, allowed_hosts })?;
    global.print(&serde_json::json!({"url": server.url()}), |page| {
        page.line(format!("Serving {} at {}", location.display(), server.url()));
        page.line("Ctrl-C stops it.");
        Ok(())
    })?;
    server.run()
}
