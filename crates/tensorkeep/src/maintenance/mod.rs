//! Work on a store as a whole: freeing space, storing differences, checking, and repairing.
//!
//! All of it is safe while other processes save and load, because the log orders it with their commits.

pub(crate) mod compact;
pub(crate) mod full_disk;
pub(crate) mod gc;
pub(crate) mod repair;
pub(crate) mod verify;
