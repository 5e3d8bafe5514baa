use std::path::PathBuf;

use tensorkeep::{Checkpoint, Result, Store, Transferred};

use crate::args::{Global, REFS};
use crate::draw::display;

const DETAILS: &str = "\
Only the data that the other store lacks is transferred.";

/// Copy a checkpoint to another store
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{REFS}"))]
pub struct Args {
    /// The checkpoint
    #[arg(value_name = "REF")]
    reference: String,
    /// The other store: a directory or a bucket's URL. It is created if it does not exist
    to: PathBuf,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (store, to) = (global.store()?, Store::open(args.to)?);
    let pushed = store.push(&args.reference, &to)?;
    report(&pushed, &to, global)
}

pub fn report(transferred: &Transferred, to: &Store, global: &Global) -> Result<()> {
    global.print(transferred, |page| {
        let (label, location) = (transferred.checkpoint.label(), PathBuf::from(to.location()));
        page.line(match transferred.sent {
            0 => format!("{label} is already in {}.", location.display()),
            sent => format!("Copied {label} to {}, adding {}.", location.display(), display::size(sent)),
        });
        let Checkpoint { pinned, versions, .. } = &transferred.checkpoint;
        if !versions.is_empty() {
            page.line(format!("There it is registered as {}.", versions.join(" and ")));
        }
        if *pinned {
            page.line("There it is pinned.");
        }
        Ok(())
    })
}
