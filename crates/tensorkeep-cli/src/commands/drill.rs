use std::ffi::OsString;

use tensorkeep::Result;

use crate::args::Global;
use crate::drill::{self, Verdict};

const ABOUT: &str = "\
The command runs three times, and is stopped each time: once without a break, and twice from the checkpoint of step N.
Its stores, its mirror and its trainer's directories are replaced by scratch ones under $TMPDIR, and the trainer's
loggers and hub pushes are turned off. Everything else that it writes is real.

Exit status: 0 if it resumes exactly, 4 if it does not.";

/// Prove that a training script resumes exactly, or name what it forgets
#[derive(clap::Args)]
#[command(after_help = ABOUT)]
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
