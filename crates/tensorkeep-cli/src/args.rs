//! The top of the command line: the options that every command takes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser};
use serde::Serialize;
use tensorkeep::{Result, SourceName, Store};

use crate::commands::Command;
use crate::draw::{Page, escape};
use crate::progress::Progress;
use crate::{examples, terminal};

pub const REFS: &str = "\
A REF names a checkpoint:
  gpt2, gpt2@latest  The checkpoint that the run gpt2 saved last, or was rewound to
  gpt2@1200          The run's newest checkpoint at step 1200
  gpt2@best          The run's best checkpoint, by the metric in its retention rules
  gpt2/final         The run's newest checkpoint named `final`, or else a tracked file such as `final.pt`
  chat:3, chat:prod  A version of the registered model chat, by number or by alias
  3fa9c1d2           A checkpoint's id, or its first 8 or more digits";

pub const SOURCES: &str = "\
A SOURCE is a ref such as gpt2@1200, a file, a directory, an http(s) URL, the URL of an object in a bucket, or
hf://org/model. For a directory of checkpoints, the newest intact one is used.";

const STORE: &str = "\
The store must exist, except for `doctor`, `import`, `pull`, `run`, `ui`, `watch` and commands on plain files.";

const ENVIRONMENT: &str = "\
Environment variables:
  TENSORKEEP_STORE       The store to use when --store is not given
  TENSORKEEP_CACHE       The directory for downloads and cached data [default: ~/.cache/tensorkeep]
  TENSORKEEP_CACHE_SIZE  The size limit of that cache [default: 20GB]
  NO_COLOR               Set it to 1 to turn colour off
  CLICOLOR_FORCE         Set it to 1 to keep colour in a pipe";

const STATUSES: &str = "\
Exit status:
  0  The command succeeded
  1  The command failed, for example because the store, run or checkpoint does not exist
  2  An argument or an option is invalid
  3  The command found damaged data
  4  `tensorkeep drill` found that the script does not resume exactly";

/// Inspect and manage a store of machine-learning checkpoints
#[derive(Parser)]
#[command(name = "tensorkeep", bin_name = "tensorkeep", version)]
#[command(after_help = format!("{STORE}\n\n{REFS}\n\n{SOURCES}\n\n{ENVIRONMENT}\n\n{STATUSES}"))]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(clap::Args)]
#[command(next_display_order = 100)]
pub struct Global {
    /// The store: a directory, or an s3://, gs:// or az:// URL [default: $TENSORKEEP_STORE, or else .tensorkeep]
    #[arg(long, global = true)]
    store: Option<PathBuf>,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    /// What was given as `--store`.
    pub fn store_argument(&self) -> Option<&Path> {
        self.store.as_deref()
    }

    /// The store, which must exist.
    pub fn store(&self) -> Result<Store> {
        let store = self.any_store()?;
        store.check_exists()?;
        Ok(store)
    }

    /// The store, which may be yet to be made.
    pub fn any_store(&self) -> Result<Store> {
        let location = self.store.clone().unwrap_or_else(Store::default_location);
        Ok(Store::open(location)?.watched(Arc::new(Progress::new())))
    }

    /// Prints a command's result: `record` with `--json`, and otherwise what `draw` makes.
    pub fn print(&self, record: &impl Serialize, draw: impl FnOnce(&mut Page) -> Result<()>) -> Result<()> {
        if self.json {
            return terminal::print_json(record);
        }
        let mut page = Page::default();
        let drawn = draw(&mut page);
        terminal::print(&page).and(drawn)
    }
}

/// What is not Unicode can only be a path.
pub fn source(word: OsString) -> SourceName {
    word.into_string().map_or_else(|word| SourceName::Path(word.into()), SourceName::Text)
}

pub fn command() -> clap::Command {
    examples::add_to(Args::command(), "")
}

pub fn parse(words: &[OsString]) -> Result<Args, clap::Error> {
    let matches = command().try_get_matches_from(words).map_err(|error| {
        // Clap quotes what was typed as it is, so take its complaint about the escaped words instead.
        let escaped = words.iter().map(|word| escape(&word.to_string_lossy()));
        command().try_get_matches_from(escaped).err().unwrap_or(error)
    })?;
    Args::from_arg_matches(&matches)
}
