use tensorkeep::{Checkpoint, Result};

use crate::args::{Global, REFS};
use crate::draw::Page;

const DETAILS: &str = "\
If one of the checkpoints is pinned or registered, nothing is dropped. A dropped checkpoint can no longer be loaded,
but its record stays. To free the space, run `tensorkeep gc`, or wait for the next save of a training run.";

/// Drop checkpoints or whole runs
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{REFS}"))]
pub struct Args {
    /// The checkpoints. Without --run, a run's name means only its latest checkpoint
    #[arg(value_name = "REF", required = true)]
    references: Vec<String>,
    /// Remove whole runs. Each REF is then the name of a run
    #[arg(long)]
    run: bool,
    /// Show what would be dropped, and change nothing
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
