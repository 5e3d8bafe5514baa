//! Keeps a mirror up to date with a run, in the background.

mod sync;
mod worker;

pub(crate) use sync::TrackedRules;
pub(crate) use worker::{MirrorWorker, WorkerState};
