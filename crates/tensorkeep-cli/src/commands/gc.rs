use tensorkeep::Result;

use crate::args::Global;
use crate::draw::display;

const DETAILS: &str = "\
A training run does this by itself after a save, so you mostly need it after `tensorkeep rm` or `tensorkeep prune`.
You can run it while other processes save and load.";

/// Delete the data that no checkpoint needs
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// Estimate how much space would be freed, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.store()?;
    let collected = if args.dry_run { store.gc_dry_run() } else { store.gc() }?;
    global.print(&collected, |page| {
        page.line(match collected.freed {
            0 if args.dry_run => "Would free nothing.".into(),
            freed if args.dry_run => format!("Would free about {}.", display::size(freed)),
            0 => "Freed nothing.".into(),
            freed => format!("Freed {}.", display::size(freed)),
        });
        if collected.left > 0 {
            let files = display::count(collected.left, "file");
            page.line(format!("{files} could not be deleted; the next clean-up tries again."));
        }
        Ok(())
    })
}
