use std::ffi::OsString;

use tensorkeep::Result;

use crate::args::{Global, SOURCES, source};
use crate::draw;

const DETAILS: &str = "\
It lists the tensors that were changed, reshaped, added or removed, and says how far the changed ones moved. It also
lists the other values and the config settings that differ. The exit status is 0 whether or not anything differs.";

/// Compare two checkpoints or files
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{SOURCES}"))]
pub struct Args {
    /// The first SOURCE, usually the older one
    a: OsString,
    /// The second SOURCE
    b: OsString,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.any_store()?;
    let diff = store.open_source(source(args.a))?.diff(&store.open_source(source(args.b))?)?;
    global.print(&diff, |page| {
        draw::diff(page, &diff);
        Ok(())
    })
}
