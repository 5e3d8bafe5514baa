//! Gives a finished temporary file its final name unless that exists, as atomically as the file system allows.

use std::fs;
use std::io::{self, ErrorKind as Cause};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::temporary::ProcessId;
use crate::util::system::{self, is_unsupported};

/// How long to wait for another writer of the same name, which may have been killed on another machine.
const RIVAL_GRACE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);

/// Links or renames `temporary` to `target`. Returns `false` if the file system cannot do either atomically.
pub(super) fn name_atomically(temporary: &Path, target: &Path) -> io::Result<bool> {
    let Err(refusal) = fs::hard_link(temporary, target) else { return Ok(true) };
    let errno = system::errno_of(&refusal);
    // On tmpfs a link takes an inode, and a rename does not.
    let is_full = errno.is_some_and(|errno| system::NO_ROOM.contains(&errno));
    let has_no_links = is_unsupported(&refusal) || (errno == Some(libc::EIO) && cannot_link(temporary));
    if !is_full && !has_no_links {
        return Err(refusal);
    }
    match system::rename_unless_taken(temporary, target) {
        Err(cause) if is_unsupported(&cause) && has_no_links => Ok(false),
        Err(cause) if is_unsupported(&cause) => Err(refusal),
        renamed => renamed.map(|()| true),
    }
}

/// rclone fails every link with EIO. A second try tells that from a transient fault.
fn cannot_link(temporary: &Path) -> bool {
    let other = temporary.with_extension("link");
    let linked = fs::hard_link(temporary, &other);
    let _ = fs::remove_file(other);
    linked.is_err_and(|cause| system::errno_of(&cause) == Some(libc::EIO))
}

/// Renames once no other writer has a temporary file for the same target. Fails with `NotFound` if it had to give way.
///
/// Each writer lists the directory after making its own file, so of two writers at least one sees the other. That
/// holds only while listings are up to date, which the mounts of different machines do not promise.
pub(super) fn rename_when_alone(temporary: &Path, target: &Path, machine: u64) -> io::Result<()> {
    let started = Instant::now();
    loop {
        let rivals = rivals(temporary, target, machine)?;
        if rivals.is_empty() {
            return fs::rename(temporary, target);
        }
        if started.elapsed() > RIVAL_GRACE {
            // A rival that was only slow finds its file gone, and starts over.
            rivals.iter().try_for_each(|rival| remove(rival))?;
            if started.elapsed() > 4 * RIVAL_GRACE {
                return Err(io::Error::other("another writer keeps claiming this name"));
            }
        } else if rivals.iter().any(|rival| rival.as_path() < temporary) {
            remove(temporary)?;
        }
        std::thread::sleep(PAUSE);
    }
}

/// The temporary files for `target` of other writers that may be alive. Fails if the name is taken.
fn rivals(temporary: &Path, target: &Path, machine: u64) -> io::Result<Vec<PathBuf>> {
    let listing = fs::read_dir(target.parent().unwrap_or(target))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // A listing may miss a file that is being renamed, and a lookup may be answered from a cache.
    if paths.iter().any(|path| path == target) || target.try_exists()? {
        return Err(Cause::AlreadyExists.into());
    }
    paths.retain(|path| {
        let Some((name, writer)) = path.file_name().and_then(|name| ProcessId::parse(name.to_str()?)) else {
            return false;
        };
        path != temporary && target.ends_with(name) && !writer.has_exited(machine)
    });
    Ok(paths)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == Cause::NotFound => Ok(()),
        removed => removed,
    }
}
