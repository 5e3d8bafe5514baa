use std::ffi::OsString;

use tensorkeep::Result;

use crate::args::Global;
use crate::drill::{self, Verdict};

const DETAILS: &str = "\
The script runs three times, and is stopped early each time. The first time, it saves at step N and trains K more
steps. The other two times, it resumes from that checkpoint, and the results are compared.

Temporary directories under $TMPDIR replace the script's stores, its mirror and its trainer's output directories.
The trainer's loggers and its pushes to the Hugging Face Hub are turned off. Any other file that the script writes
is really written.

The exit status is 0 if the script resumes exactly, and 4 if it does not.";

/// Test whether a training script resumes exactly, and name what it forgets to save
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// The step to save at and resume from
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    at: u32,
    /// How many steps to compare after it
    #[arg(long, value_name = "K", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// The command and its arguments, such as: python train.py
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let report = drill::run(&args.command, global.store_argument(), args.at, args.steps)?;
    global.print(&report, |page| {
        report.draw(page);
        Ok(())
    })?;
    Ok(if report.verdict == Verdict::Exact { crate::DONE } else { crate::INEXACT })
}
