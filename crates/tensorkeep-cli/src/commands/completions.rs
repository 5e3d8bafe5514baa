use clap_complete::Shell;
use tensorkeep::Result;

use crate::terminal;

const DETAILS: &str = "\
To use it in bash, add `source <(tensorkeep completions bash)` to `~/.bashrc`.";

/// Print a script that completes commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::args::command(), "tensorkeep", &mut script);
    terminal::write_out(&String::from_utf8_lossy(&script))
}
