//! Plain HTTP through a proxy. The request names its whole URL, since many proxies open tunnels only to port 443.
//!
//! ureq can only open tunnels, so this rewrites the first line of a request on its way out.

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::Proxy;
use ureq::http::Uri;
use ureq::unversioned::transport::{Buffers, NextTimeout, Transport};

/// A connection to a proxy, for one request.
pub(super) struct Forwarding {
    socket: Box<dyn Transport>,
    /// What goes before the path, as in `http://host:9000`. It is taken when the request begins.
    origin: Option<String>,
    /// The header with the proxy's login, if it has one.
    login: String,
    /// The error for a proxy that refuses the login. It is taken when the answer begins.
    refusal: Option<ureq::Error>,
}

impl Forwarding {
    pub fn new(socket: Box<dyn Transport>, proxy: &Proxy, server: &Uri, refusal: ureq::Error) -> Self {
        let port = server.port().map(|port| format!(":{port}")).unwrap_or_default();
        let origin = format!("http://{}{port}", server.host().unwrap_or_default());
        let login = match (proxy.username(), proxy.password()) {
            (None, None) => String::new(),
            (user, password) => {
                let login = format!("{}:{}", user.unwrap_or_default(), password.unwrap_or_default());
                format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login))
            }
        };
        Self { socket, origin: Some(origin), login, refusal: Some(refusal) }
    }
}

/// Puts the `origin` before the path, and our headers after the first line.
fn rewritten(head: &[u8], origin: &str, login: &str) -> Option<Vec<u8>> {
    let after = |end: u8| Some(head.iter().position(|&byte| byte == end)? + 1);
    let (line, headers) = head.split_at(after(b'\n')?);
    let (method, path) = line.split_at_checked(after(b' ')?)?;
    // An answer from the proxy's cache could hide a save. On a write, the server would store this header.
    let no_cache = if matches!(method, b"GET " | b"HEAD ") { "Cache-Control: no-cache\r\n" } else { "" };
    Some([method, origin.as_bytes(), path, login.as_bytes(), no_cache.as_bytes(), headers].concat())
}

impl Transport for Forwarding {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.socket.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let Some(origin) = self.origin.take() else { return self.socket.transmit_output(amount, timeout) };
        let output = self.socket.buffers().output();
        let head = rewritten(&output[..amount], &origin, &self.login).ok_or(ureq::Error::ConnectionFailed)?;
        for piece in head.chunks(output.len()) {
            self.socket.buffers().output()[..piece.len()].copy_from_slice(piece);
            self.socket.transmit_output(piece.len(), timeout)?;
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        let has_more = self.socket.await_input(timeout)?;
        // The status follows "HTTP/1.1".
        if let Some(status) = self.socket.buffers().input().get(8..12)
            && let Some(refusal) = self.refusal.take()
            && status == b" 407"
        {
            return Err(refusal);
        }
        Ok(has_more)
    }

    /// It is never used again, since nothing here can tell where a second request begins.
    fn is_open(&mut self) -> bool {
        false
    }
}

/// The login is left out.
impl std::fmt::Debug for Forwarding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Forwarding")
    }
}
