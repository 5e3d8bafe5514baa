//! The `tensorkeep` program.

use std::process::ExitCode;

fn main() -> ExitCode {
    tensorkeep_cli::run(std::env::args_os()).into()
}
