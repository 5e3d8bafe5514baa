//! Starts the command of `tensorkeep run`.

mod bootstrap;
mod child;

pub use bootstrap::{Bootstrap, Joined};
pub use child::{Supervisor, pass_on};
