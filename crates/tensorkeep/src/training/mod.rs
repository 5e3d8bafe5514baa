//! What runs beside a training script, with threads of its own.
//!
//! An [`Attempt`](attempt::Attempt) saves and resumes a loop. A [`Tracker`](track::Tracker) records the files that a script
//! saves by itself. Either can keep a mirror up to date.

pub(crate) mod attempt;
mod mirroring;
pub(crate) mod ranks;
pub(crate) mod track;
