use tensorkeep::Result;

use crate::args::{Global, REFS};

/// Drop checkpoints: all of those named, or none. Their records stay
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoints. A run's name alone means its latest, not the whole run
    #[arg(value_name = "REF", required = true)]
    references: Vec<String>,
    /// Say what would be dropped, and drop nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (store, references) = (global.store()?, &args.references);
    let removed = if args.dry_run { store.remove_dry_run(references) } else { store.remove(references) }?;
    global.print(&removed, |page| {
        for checkpoint in &removed {
            page.line(format!("{} {}.", if args.dry_run { "Would drop" } else { "Dropped" }, checkpoint.label()));
        }
        if !args.dry_run {
            page.line("`tensorkeep gc` or a training run's next save frees the space.");
        }
        Ok(())
    })
}
