use std::path::PathBuf;

use tensorkeep::{Result, Store};

use crate::args::{Global, REFS};

const DETAILS: &str = "\
Only the data that this store lacks is transferred.";

/// Copy a checkpoint from another store
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{REFS}"))]
pub struct Args {
    /// The checkpoint in the other store
    #[arg(value_name = "REF")]
    reference: String,
    /// The other store: a directory or a bucket's URL
    from: PathBuf,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.any_store()?;
    super::push::report(&store.pull(&args.reference, &Store::open(args.from)?)?, &store, global)
}
