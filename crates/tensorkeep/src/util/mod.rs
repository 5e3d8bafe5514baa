//! Helpers that do not depend on the store: errors, ids, the operating system, threads, and interruptible waits.

pub(crate) mod environment;
pub(crate) mod error;
pub(crate) mod fail_point;
pub(crate) mod file_names;
pub mod headroom;
pub(crate) mod http;
pub(crate) mod id;
pub(crate) mod parallel;
pub(crate) mod period;
pub(crate) mod process;
pub(crate) mod retry;
pub(crate) mod system;
pub(crate) mod waiting;
pub(crate) mod watch;
