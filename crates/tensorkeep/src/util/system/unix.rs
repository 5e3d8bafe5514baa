//! Linux and macOS.

use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind as Cause};
use std::os::fd::IntoRawFd;
pub(crate) use std::os::unix::fs::FileExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, test_kill_process};

pub(crate) const NO_ROOM: &[i32] = &[libc::ENOSPC, libc::EDQUOT];

pub(crate) fn errno_of(cause: &io::Error) -> Option<i32> {
    cause.raw_os_error()
}

pub(crate) fn not_a_directory() -> io::Error {
    Errno::NOTDIR.into()
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns `false` if it cannot tell.
pub(crate) fn has_exited(pid: u32) -> bool {
    i32::try_from(pid).ok().and_then(Pid::from_raw).is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

/// How many files this process may have open.
pub(crate) fn open_file_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The bytes that this user may still write on the file system of `path`.
pub(crate) fn free_space(path: &Path) -> Option<u64> {
    let system = rustix::fs::statvfs(path).ok().filter(|system| system.f_blocks > 0)?;
    Some(system.f_bavail.saturating_mul(system.f_frsize))
}

/// Whether `path` is on a tmpfs.
pub(crate) fn is_in_memory(path: &Path) -> bool {
    cfg!(target_os = "linux") && rustix::fs::statfs(path).is_ok_and(|system| i128::from(system.f_type) == 0x0102_1994)
}

/// Identifies a file, even after it is renamed or written to.
pub(crate) fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

/// The modification time and the status change time, in seconds and nanoseconds.
pub(crate) fn times(file: &Metadata) -> [(i64, i64); 2] {
    [(file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec())]
}

pub(crate) fn has_other_names(file: &Metadata) -> bool {
    file.nlink() > 1
}

pub(crate) fn is_executable(file: &Metadata) -> bool {
    file.mode() & 0o100 != 0
}

pub(crate) fn make_executable(options: &mut OpenOptions) {
    options.mode(0o777);
}

/// If the directory `root` is shared, gives the users who share it the same access to `file`, whatever the umask.
///
/// Failures are ignored: only the owner may do this, and some file systems have no permissions.
pub(crate) fn share_like(root: &Path, file: &File) {
    const SETGID: u32 = 0o2000;
    const STICKY: u32 = 0o1000;
    let Ok(root) = root.metadata() else { return };
    // A sticky directory such as /tmp is writable by all, but that does not make it shared.
    let is_writable_by = |class: u32| root.mode() & class & 0o222 != 0 && root.mode() & STICKY == 0;
    if root.mode() & SETGID == 0 && !is_writable_by(0o077) {
        return;
    }
    let Ok(own) = file.metadata() else { return };
    let has_its_group = own.gid() == root.gid() || fchown(file, None, Some(root.gid())).is_ok();
    let classes = match (is_writable_by(0o007), has_its_group) {
        (true, _) => 0o077,
        (false, true) => 0o070,
        (false, false) => return,
    };
    let wanted = root.mode() & if own.is_dir() { classes | SETGID } else { classes & 0o666 };
    if own.mode() & wanted != wanted {
        let _ = file.set_permissions(Permissions::from_mode((own.mode() | wanted) & 0o7777));
    }
}

/// On macOS `sync_all` also flushes the drive's cache, which network mounts refuse to do.
pub(crate) fn sync_file(file: &File) -> io::Result<()> {
    let is_refused = |cause: &io::Error| matches!(Errno::from_io_error(cause), Some(Errno::NOTSUP | Errno::NOTTY));
    match file.sync_all() {
        Err(cause) if cfg!(target_vendor = "apple") && is_refused(&cause) => Ok(rustix::fs::fsync(file)?),
        synced => synced,
    }
}

pub(crate) fn sync_directory(path: &Path) -> io::Result<()> {
    match sync_file(&File::open(path)?) {
        // Some network and FUSE file systems have no such operation.
        Err(cause) if matches!(cause.kind(), Cause::InvalidInput | Cause::Unsupported) => Ok(()),
        synced => synced,
    }
}

/// Closes a file and checks the result, since NFS may report a failed write only then.
pub(crate) fn close(file: File) -> io::Result<()> {
    // SAFETY: `into_raw_fd` gives up the descriptor, so it is open and is closed only here.
    Ok(unsafe { rustix::io::try_close(file.into_raw_fd()) }?)
}

/// Whether the error means that the file system does not support this kind of link or rename.
pub(crate) fn is_unsupported(cause: &io::Error) -> bool {
    let unsupported = [Errno::PERM, Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOSYS, Errno::INVAL];
    Errno::from_io_error(cause).is_some_and(|errno| unsupported.contains(&errno))
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
pub(crate) fn rename_unless_taken(from: &Path, to: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
pub(crate) fn rename_unless_taken(_: &Path, _: &Path) -> io::Result<()> {
    Err(Errno::NOSYS.into())
}

/// Swaps two files or directories atomically.
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
pub(crate) fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}

/// Sets an extended attribute.
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
pub(crate) fn set_attribute(path: &Path, name: &str, value: &[u8]) -> io::Result<()> {
    Ok(rustix::fs::setxattr(path, name, value, rustix::fs::XattrFlags::empty())?)
}

/// Reads a short extended attribute.
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
pub(crate) fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    let length = rustix::fs::getxattr(path, name, &mut value).ok()?;
    Some(value[..length].into())
}

/// Lets the owner write, or nobody.
pub(crate) fn with_write_access(permissions: Permissions, may_write: bool) -> Permissions {
    Permissions::from_mode(if may_write { permissions.mode() | 0o200 } else { permissions.mode() & !0o222 })
}

/// This process's id. A tick and a logged point each check it, and the system call would be a fifth of their cost.
pub(crate) fn process_id() -> u32 {
    const UNASKED: u32 = 0;
    const UNKNOWN: u32 = u32::MAX;
    static ID: AtomicU32 = AtomicU32::new(UNASKED);

    extern "C" fn forget() {
        ID.store(UNKNOWN, Relaxed);
    }

    let known = ID.load(Acquire);
    if known != UNASKED && known != UNKNOWN {
        return known;
    }
    let id = std::process::id();
    // Threads that race here each add the handler, which does no harm. A lock could be inherited while it is held.
    // SAFETY: `forget` only stores to an atomic, which the child of a fork may do.
    if known == UNKNOWN || unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0 {
        ID.store(id, Release);
    }
    id
}
