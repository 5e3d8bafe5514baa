use std::ffi::OsString;

use tensorkeep::{Error, ErrorKind, Result};

use crate::args::{Global, SOURCES, source};
use crate::draw;

const DETAILS: &str = "\
It also names the runs that loaded it. A file is recognized by its content, so it may have been renamed or copied.";

/// Show what a checkpoint or file was made from, and what was made from it
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{SOURCES}"))]
pub struct Args {
    /// The checkpoint or file
    source: OsString,
    /// Print the whole graph in the DOT language of Graphviz
    #[arg(long)]
    dot: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    // Clap would miss a `--json` that comes before the command.
    if args.dot && global.json {
        return Err(Error::new(ErrorKind::Invalid, "cannot print both DOT and JSON").hint("leave out --dot or --json"));
    }
    let lineage = global.store()?.lineage(source(args.source))?;
    global.print(&lineage, |page| {
        let draw = if args.dot { draw::dot } else { draw::lineage };
        draw(page, &lineage);
        Ok(())
    })
}
