use tensorkeep::Result;

use crate::args::{Global, REFS};

/// Drop checkpoints: all of those named, or none. Their records stay
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoints. A run's name alone means its latest, not the whole run
    #[arg(value_name = "REF", required = true)]
    references: Vec<String>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let removed = global.store()?.remove(&args.references)?;
    global.print(&removed, |page| {
        for checkpoint in &removed {
            page.line(format!("Dropped {}.", checkpoint.label()));
        }
        page.line("`tensorkeep gc` or a training run's next save frees the space.");
        Ok(())
    })
}
