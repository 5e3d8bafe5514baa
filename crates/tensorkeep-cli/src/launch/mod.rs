//! Starts the command of `tensorkeep run`.

mod bootstrap;
#[cfg_attr(windows, path = "child_on_windows.rs")]
mod child;

pub use bootstrap::{Bootstrap, Joined};
pub use child::{Supervisor, pass_on};
