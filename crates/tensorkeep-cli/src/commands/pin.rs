use tensorkeep::Result;

use crate::args::{Global, REFS};

/// Exempt a checkpoint from retention and from `rm`
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoint
    #[arg(value_name = "REF")]
    reference: String,
    /// Unpin it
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
