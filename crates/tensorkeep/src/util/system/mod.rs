//! The code that differs between operating systems, except for direct I/O.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub(crate) use unix::*;
#[cfg(windows)]
pub(crate) use windows::*;

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
pub(crate) use lacking::*;

/// What only Linux and macOS can do.
#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
mod lacking {
    use std::io;
    use std::path::Path;

    pub(crate) fn exchange(_: &Path, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn set_attribute(_: &Path, _: &str, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn attribute(_: &Path, _: &str) -> Option<Vec<u8>> {
        None
    }
}
