use tensorkeep::{Error, ErrorKind, Period, Result, Watched};

use crate::args::Global;
use crate::draw::{Page, escape_json};
use crate::terminal;

const DETAILS: &str = "\
It ends when the run has finished or failed. With --json, it prints one checkpoint's record on each line.";

/// Print the id of each checkpoint of a run as it is saved
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// The run. If it does not exist yet, the command waits for it
    run: String,
    /// Fail if no new checkpoint arrives for this long, such as 2h
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let timeout = args.timeout.as_deref().map(str::parse::<Period>).transpose()?;
    let mut watch = global.any_store()?.watch(&args.run)?;
    loop {
        let checkpoint = match (watch.wait(timeout.map(Period::duration))?, timeout) {
            (Watched::Checkpoint(checkpoint), _) => checkpoint,
            (Watched::TimedOut, Some(timeout)) => {
                let error =
                    Error::new(ErrorKind::NotFound, format!("run {:?} has saved nothing new for {timeout}", args.run));
                return Err(error.hint("`tensorkeep ls` shows whether it is alive"));
            }
            _ => return Ok(()),
        };
        let mut page = Page::default();
        match global.json {
            true => page.line(escape_json(&serde_json::to_string(&checkpoint).map_err(Error::internal)?)),
            false => page.line(checkpoint.id.to_string()),
        }
        terminal::print(&page)?;
    }
}
