use std::ffi::OsString;
use std::path::PathBuf;

use tensorkeep::{ExportOptions, Result};

use crate::args::{Global, SOURCES, source};
use crate::draw::display;

/// Write a checkpoint out: its files byte for byte, its state as .safetensors, .pt or .npz, or a model's folder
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
    /// Leave out what only training needs: optimizers, schedulers and random streams
    #[arg(long)]
    weights_only: bool,
    /// Replace a directory that an earlier export made
    #[arg(long)]
    overwrite: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let mut options = ExportOptions::default();
    (options.key, options.weights_only, options.overwrite) = (args.key, args.weights_only, args.overwrite);
    let exported = global.any_store()?.export(source(args.source), &args.dest, &options)?;
    global.print(&exported, |page| {
        page.line(format!("Wrote {} to {}.", display::size(exported.size), exported.path.display()));
        Ok(())
    })
}
