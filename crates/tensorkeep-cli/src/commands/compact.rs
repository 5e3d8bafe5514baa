use tensorkeep::Result;

use crate::args::Global;
use crate::draw::display;

/// Store older checkpoints as lossless differences, where that is smaller. Safe while others save and load
#[derive(clap::Args)]
pub struct Args {
    /// Say how much would be saved, and write nothing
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
            page.line(format!("Passed over {packs}, in use or damaged; the next compaction tries again."));
        }
        Ok(())
    })
}
