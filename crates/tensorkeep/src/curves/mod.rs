//! The points that runs log: writing them, and reading the line that leads to a run's present state.
//!
//! Nothing here touches a checkpoint, and no checkpoint needs anything here.

mod branches;
mod buffer;
pub(crate) mod check;
pub(crate) mod copy;
mod curve;
pub(crate) mod import;
mod line;
mod merge;
pub(crate) mod query;
mod recorder;
pub(crate) mod removal;

pub(crate) use branches::origin_of;
pub use recorder::Recorder;

use crate::util::error::{ErrorKind, Result};

/// How often work starts over because a merge has replaced a segment under it.
const TRIES: usize = 8;

fn despite_merges<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        match work() {
            Err(error) if *error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome,
        }
    }
    work()
}
