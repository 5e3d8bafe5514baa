use std::net::IpAddr;
use std::sync::Arc;

use tensorkeep::{Result, Watcher};
use tensorkeep_web::{Options, Server};

use crate::args::Global;
use crate::terminal;

const DETAILS: &str = "\
The server runs until you press Ctrl-C. To open the page from another machine, forward the port with
`ssh -L 8357:127.0.0.1:8357 HOST`.";

/// Browse the store in a read-only web page
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// The port, or 0 for any free one [default: 8357 if it is free]
    #[arg(long)]
    port: Option<u16>,
    /// The address to listen on. If other machines can reach it, add --token [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<IpAddr>,
    /// Require a random access token, which is part of the printed link
    #[arg(long)]
    token: bool,
    /// Accept requests for this host name as well as localhost. May be repeated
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
