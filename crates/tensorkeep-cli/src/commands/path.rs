use std::ffi::OsString;

use serde_json::json;
use tensorkeep::{ExportOptions, Result};

use crate::args::{Global, SOURCES, source};
use crate::draw::display;

/// Print the path of a read-only export, which is made once in the cache directory
#[derive(clap::Args)]
#[command(after_help = SOURCES)]
pub struct Args {
    /// What to export
    #[arg(required_unless_present = "clear")]
    source: Option<OsString>,
    /// Only the part at this path, such as model
    #[arg(long, conflicts_with = "clear")]
    key: Option<String>,
    /// Keep what only training needs too
    #[arg(long, conflicts_with = "clear")]
    whole: bool,
    /// Leave out what only training needs, which is the default
    #[arg(long, conflicts_with_all = ["whole", "clear"])]
    weights_only: bool,
    /// Delete the exports of SOURCE instead, or all of them. No server may be reading them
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
