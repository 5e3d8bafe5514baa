use std::path::PathBuf;

use tensorkeep::{Result, Store};

use crate::args::{Global, REFS};

/// Copy a checkpoint from another store, fetching only what is missing here
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoint, as the other store knows it
    #[arg(value_name = "REF")]
    reference: String,
    /// The other store
    from: PathBuf,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.any_store()?;
    super::push::report(&store.pull(&args.reference, &Store::open(args.from)?)?, &store, global)
}
