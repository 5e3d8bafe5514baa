use std::ffi::OsString;

use serde_json::json;
use tensorkeep::{ExportOptions, Result};

use crate::args::{Global, SOURCES, source};
use crate::draw::display;

const DETAILS: &str = "\
The checkpoint is exported into the cache directory the first time. Later calls print the same path. The copy stays
until you delete it with --clear.";

/// Print the path of a read-only copy of a checkpoint, for a model server to load
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{SOURCES}"))]
pub struct Args {
    /// The checkpoint or file to export
    #[arg(required_unless_present = "clear")]
    source: Option<OsString>,
    /// Export only the part of the checkpoint with this key, such as `model`
    #[arg(long, conflicts_with = "clear")]
    key: Option<String>,
    /// Include optimizers, schedulers and random number generators
    #[arg(long, conflicts_with = "clear")]
    whole: bool,
    /// Leave those out. This is the default
    #[arg(long, conflicts_with_all = ["whole", "clear"])]
    weights_only: bool,
    /// Delete the copies of SOURCE, or all copies. First stop any server that reads them
    #[arg(long)]
    clear: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (store, source) = (global.any_store()?, args.source.map(source));
    let Some(source) = source.clone().filter(|_| !args.clear) else {
        let freed = store.clear_paths(source)?;
        return global.print(&json!({"freed": freed}), |page| {
            page.line(format!("Freed {}.", display::size(freed)));
            Ok(())
        });
    };
    let mut options = ExportOptions::default();
    (options.key, options.weights_only) = (args.key, args.weights_only || !args.whole);
    let path = store.path(source, &options)?;
    let path = path.to_string_lossy();
    global.print(&json!({"path": path}), |page| {
        page.line(&*path);
        Ok(())
    })
}
