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

use crate::chunks::Context;
use crate::util::error::{ErrorKind, Result};

/// How often work starts over because a merge has replaced a segment under it.
const TRIES: usize = 8;

/// Points that cannot be read must not get in the way of checkpoints. `outcome` says what is left undone.
pub(crate) fn or_warn<T: Default>(context: &Context, result: Result<T>, outcome: &str) -> Result<T> {
    result.or_else(|error| {
        if *error.kind() == ErrorKind::Interrupted {
            return Err(error);
        }
        context.watcher.warning(&error.context(outcome).to_string());
        Ok(T::default())
    })
}

fn despite_merges<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        match work() {
            Err(error) if *error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome,
        }
    }
    work()
}
