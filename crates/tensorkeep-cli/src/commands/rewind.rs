use tensorkeep::Result;

use crate::args::{Global, REFS};

/// Make an earlier checkpoint the latest of its run, so that training resumes from it
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoint
    #[arg(value_name = "REF")]
    reference: String,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let checkpoint = global.store()?.rewind(&args.reference)?;
    global.print(&checkpoint, |page| {
        page.line(format!("{} is now the latest: its run resumes from it.", checkpoint.label()));
        Ok(())
    })
}
