use tensorkeep::{Checkpoint, Result};

use crate::args::{Global, REFS};
use crate::draw::Page;

/// Drop checkpoints or whole runs: all of those named, or none. Their records stay
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoints. A run's name alone means its latest, not the whole run
    #[arg(value_name = "REF", required = true)]
    references: Vec<String>,
    /// Take each REF for a run's name, and drop all its checkpoints and take it out of the listings
    #[arg(long)]
    run: bool,
    /// Say what would be dropped, and drop nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (store, references) = (global.store()?, &args.references);
    let removed = match (args.run, args.dry_run) {
        (true, dry_run) => store.remove_runs(references, dry_run),
        (false, true) => store.remove_dry_run(references),
        (false, false) => store.remove(references),
    }?;
    global.print(&removed, |page| {
        for run in references.iter().filter(|_| args.run) {
            page.line(format!("{} the run {run:?}.", if args.dry_run { "Would remove" } else { "Removed" }));
        }
        draw_dropped(page, &removed, args.dry_run);
        Ok(())
    })
}

pub fn draw_dropped(page: &mut Page, dropped: &[Checkpoint], dry_run: bool) {
    for checkpoint in dropped {
        page.line(format!("{} {}.", if dry_run { "Would drop" } else { "Dropped" }, checkpoint.label()));
    }
    if !dry_run && !dropped.is_empty() {
        page.line("`tensorkeep gc` or a training run's next save frees the space.");
    }
}
