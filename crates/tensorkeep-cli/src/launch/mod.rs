//! Starts the command of `tensorkeep run` or `tensorkeep drill`.

mod bootstrap;
#[cfg_attr(windows, path = "child_on_windows.rs")]
mod child;
#[cfg(unix)]
mod trainers;

pub use bootstrap::{Bootstrap, Joined, import_at_start};
pub use child::{Supervisor, pass_on};
