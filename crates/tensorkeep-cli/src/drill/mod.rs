//! Runs a script without a break and then twice from one of its checkpoints, and compares the three.
//!
//! The package `python/tensorkeep/drill` is the other end. Inside the script, it saves each step, reports, and stops.

mod compare;
mod report;
mod trial;

use std::ffi::OsString;
use std::path::Path;

pub use report::{Report, Verdict};
use tensorkeep::Result;
use trial::Scratch;

use crate::terminal;

pub fn run(command: &[OsString], default_store: Option<&Path>, at: u32, steps: u32) -> Result<Report> {
    terminal::note("the script's stores and output directories are temporary; any other file is really written");
    let mut scratch = Scratch::new(command, default_store, at, steps)?;
    terminal::note(&format!("1 of 3: training to step {at}, saving, and going on"));
    let unbroken = scratch.run_unbroken()?;
    terminal::note(&format!("2 of 3: resuming from step {}", unbroken.base));
    let resumed = scratch.run_resumed("resumed", &unbroken)?;
    terminal::note(&format!("3 of 3: resuming from step {} again", unbroken.base));
    let again = scratch.run_resumed("again", &unbroken)?;
    Report::of(&unbroken, &resumed, &again)
}
