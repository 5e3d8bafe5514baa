use tensorkeep::Result;

use crate::args::Global;
use crate::draw::spell;

/// Free the space that no checkpoint needs. Safe while others save and load
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, global: &Global) -> Result<()> {
    let collected = global.store()?.gc()?;
    global.print(&collected, |page| {
        page.line(match collected.freed {
            0 => "Freed nothing.".into(),
            freed => format!("Freed {}.", spell::size(freed)),
        });
        if collected.left > 0 {
            let files = spell::count(collected.left, "file");
            page.line(format!("{files} could not be deleted; the next clean-up tries again."));
        }
        Ok(())
    })
}
