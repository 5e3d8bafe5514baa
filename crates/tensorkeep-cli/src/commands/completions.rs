use clap_complete::Shell;
use tensorkeep::Result;

use crate::terminal;

/// Print a script that completes commands and options in a shell
#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::args::command(), "tensorkeep", &mut script);
    terminal::write_out(&String::from_utf8_lossy(&script))
}
