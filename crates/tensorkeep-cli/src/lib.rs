//! The `tensorkeep` command line. It parses, calls the engine and draws.
//!
//! `docs/reference/cli.md` is generated from its help, so run `make docs` after changing that.

mod args;
mod commands;
mod draw;
mod drill;
mod examples;
mod launch;
mod progress;
mod terminal;

use std::ffi::OsString;

use tensorkeep::{ErrorKind, Result, catch_panic};

const DONE: u8 = 0;
const FAILED: u8 = 1;
const USAGE: u8 = 2;
const DAMAGE: u8 = 3;
const INEXACT: u8 = 4;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
///
/// It never panics, so another program may host it. Only `run`, `drill` and `doctor` take over signals, and may end the process by one.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    catch_panic(|| execute(args.into_iter().collect())).unwrap_or_else(|error| {
        terminal::error(&error);
        match error.kind() {
            ErrorKind::Invalid => USAGE,
            ErrorKind::Damaged => DAMAGE,
            _ => FAILED,
        }
    })
}

fn execute(words: Vec<OsString>) -> Result<u8> {
    match args::parse(&words) {
        Ok(args) => args.command.run(&args.global),
        // `--help` and `--version` arrive here too.
        Err(message) => {
            let _ = message.print();
            Ok(if message.use_stderr() { USAGE } else { DONE })
        }
    }
}
