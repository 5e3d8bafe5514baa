use tensorkeep::Result;

use crate::args::Global;
use crate::draw::display;

const DETAILS: &str = "\
The differences are lossless, and are used only where they are smaller. The newest checkpoint of each run is left
as it is. You can run this while other processes save and load.";

/// Save space by storing older checkpoints as differences from others
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// Show how much space would be saved, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let compacted = global.store()?.compact(args.dry_run)?;
    global.print(&compacted, |page| {
        let (saved, chunks) = (display::size(compacted.saved), display::count(compacted.chunks, "chunk"));
        page.line(match compacted.chunks {
            0 => "Nothing to compact.".into(),
            _ if args.dry_run => format!("Would save about {saved}, with differences for {chunks}."),
            _ => format!("Saved {saved}, with differences for {chunks}."),
        });
        if compacted.skipped > 0 {
            let packs = display::count(compacted.skipped, "pack");
            page.line(format!("Skipped {packs} as in use or damaged. The next compaction will try again."));
        }
        Ok(())
    })
}
