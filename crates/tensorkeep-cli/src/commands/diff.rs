use std::ffi::OsString;

use tensorkeep::Result;

use crate::args::{Global, SOURCES, source};
use crate::draw;

/// Compare the tensors, values and configs of two checkpoints or files
#[derive(clap::Args)]
#[command(after_help = SOURCES)]
pub struct Args {
    /// The source to compare from
    a: OsString,
    /// The source to compare with it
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
