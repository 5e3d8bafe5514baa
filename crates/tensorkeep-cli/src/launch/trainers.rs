//! The processes that train under `--resume`. Each holds a lock on a file of its own for as long as it lives.

use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::Path;

use libc::pid_t;

pub fn alive_in(directory: &Path) -> Vec<pid_t> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("process-"));
    files.filter_map(|entry| holder_of(&File::open(entry.path()).ok()?)).collect()
}

/// The kernel names the holder, so an id that another process has got since is never taken for a trainer's.
fn holder_of(file: &File) -> Option<pid_t> {
    // SAFETY: `flock` is a struct of integers, for which zeros are valid. They stand for the whole file.
    let mut lock = unsafe { MaybeUninit::<libc::flock>::zeroed().assume_init() };
    lock.l_type = libc::F_WRLCK as _;
    // SAFETY: The descriptor is open, and `lock` outlives the call.
    let outcome = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLK, &mut lock) };
    (outcome == 0 && lock.l_type != libc::F_UNLCK as libc::c_short && lock.l_pid > 0).then_some(lock.l_pid)
}
