use std::ffi::OsString;
use std::path::PathBuf;

use tensorkeep::{ExportOptions, Result};

use crate::args::{Global, SOURCES, source};
use crate::draw::display;

const DETAILS: &str = "\
The suffix of DEST chooses the format: `.safetensors`, `.pt` or `.npz`. With no such suffix, a Hugging Face model
becomes a folder that `from_pretrained` loads. Files that were imported or tracked come back byte for byte, unless
the suffix asks for another format.";

/// Write a checkpoint to an ordinary file or a model folder
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{SOURCES}"))]
pub struct Args {
    /// The checkpoint or file to export
    source: OsString,
    /// The file or folder to write
    dest: PathBuf,
    /// Export only the part of the checkpoint with this key, such as `model`
    #[arg(long)]
    key: Option<String>,
    /// Leave out optimizers, schedulers and random number generators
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
