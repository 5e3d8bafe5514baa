use std::ffi::OsString;
use std::path::PathBuf;

use tensorkeep::Result;

use crate::args::{Global, SOURCES, source};
use crate::draw::display;

/// Write a checkpoint out: its files byte for byte, or its state as .safetensors, .pt or .npz
#[derive(clap::Args)]
#[command(after_help = SOURCES)]
pub struct Args {
    /// What to export
    source: OsString,
    /// Where to write it. Its suffix chooses the format
    dest: PathBuf,
    /// Only the part at this path, such as model
    #[arg(long)]
    key: Option<String>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let exported = global.any_store()?.open_source(source(args.source))?.export(&args.dest, args.key.as_deref())?;
    global.print(&exported, |page| {
        page.line(format!("Wrote {} to {}.", display::size(exported.size), exported.path.display()));
        Ok(())
    })
}
