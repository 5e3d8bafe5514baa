use tensorkeep::Result;

use crate::args::{Global, REFS};

const DETAILS: &str = "\
Neither the run's retention rules nor `tensorkeep rm` can drop a pinned checkpoint.";

/// Protect a checkpoint from deletion
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{REFS}"))]
pub struct Args {
    /// The checkpoint
    #[arg(value_name = "REF")]
    reference: String,
    /// Remove the pin
    #[arg(long)]
    off: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let checkpoint = global.store()?.pin(&args.reference, !args.off)?;
    global.print(&checkpoint, |page| {
        page.line(format!("{} {}.", if args.off { "Unpinned" } else { "Pinned" }, checkpoint.label()));
        Ok(())
    })
}
