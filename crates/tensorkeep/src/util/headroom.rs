//! Turns a lack of memory into an error. Rust aborts when an allocation fails, and most allocations cannot be guarded.
//!
//! Code that allocates a lot therefore checks here first. Under a limit (`ulimit -v`, `ulimit -d`) the check fails
//! unless a margin remains for the small allocations around it.

use std::cell::Cell;

use super::error::{Error, ErrorKind, Result};

const MARGIN: usize = 8 << 20;

/// Small allocations are added up to this size before the limit is checked.
const STEP: usize = 1 << 20;

/// The address space that a thread may take: its stack, its buffers, and its 64 MiB glibc arena.
const PER_THREAD: usize = 160 << 20;

/// The message of an out-of-memory error starts with this.
pub(crate) const NO_MEMORY: &str = "not enough memory";

thread_local! {
    static UNCHECKED: Cell<usize> = const { Cell::new(0) };
}

pub(crate) fn refusal() -> Error {
    Error::new(ErrorKind::OutOfMemory, NO_MEMORY)
        .hint("free some memory, or raise the limit (`ulimit -v`, `ulimit -d`)")
}

fn require(bytes: usize) -> Result<()> {
    if available().is_some_and(|available| available < bytes) { Err(refusal()) } else { Ok(()) }
}

/// Fails if even small allocations are unsafe. It needs less than the margin, so that failed work can still clean up.
pub fn check_any() -> Result<()> {
    require(STEP)
}

/// Fails unless `bytes` more can be allocated.
pub(crate) fn check(bytes: usize) -> Result<()> {
    require(bytes.saturating_add(MARGIN))
}

/// Like [`check`], but cheap enough to call for each of many small allocations.
pub fn count(bytes: usize) -> Result<()> {
    let unchecked = UNCHECKED.get().saturating_add(bytes);
    if unchecked < STEP {
        UNCHECKED.set(unchecked);
        return Ok(());
    }
    UNCHECKED.set(0);
    check(bytes)
}

/// [`Vec::reserve`] that fails instead of aborting.
pub fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    if more <= items.capacity() - items.len() {
        return Ok(());
    }
    let capacity = items.len().saturating_add(more).max(2 * items.capacity());
    count(capacity.saturating_mul(size_of::<T>()))?;
    items.try_reserve_exact(capacity - items.len()).map_err(|_| refusal())
}

/// How many of the `wanted` threads fit in memory. One is always allowed.
pub(crate) fn threads(wanted: usize) -> usize {
    available().map_or(wanted, |available| wanted.min((available / PER_THREAD).max(1)))
}

/// How many more bytes the process may map, if it has a limit. This allocates nothing.
#[cfg(target_os = "linux")]
fn available() -> Option<usize> {
    use std::io::Read;

    use rustix::process::{Resource, getrlimit};

    // Each limit, with the column of `statm` that counts against it.
    let limits = [(getrlimit(Resource::As).current, 0), (getrlimit(Resource::Data).current, 5)];
    if limits.iter().all(|(limit, _)| limit.is_none()) {
        return None;
    }
    let mut buffer = [0; 256];
    let length = std::fs::File::open("/proc/self/statm").ok()?.read(&mut buffer).ok()?;
    let columns = str::from_utf8(&buffer[..length]).ok()?;
    // SAFETY: `sysconf` takes no pointers, and only reports a constant.
    let page_size = u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    let left = |(limit, column): (Option<u64>, usize)| {
        let pages: u64 = columns.split_whitespace().nth(column)?.parse().ok()?;
        usize::try_from(limit?.saturating_sub(pages * page_size)).ok()
    };
    limits.into_iter().filter_map(left).min()
}

#[cfg(not(target_os = "linux"))]
fn available() -> Option<usize> {
    None
}
