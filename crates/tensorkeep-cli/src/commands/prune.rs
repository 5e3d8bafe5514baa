use tensorkeep::{Best, Keep, Period, Result, Retention};

use super::rm::draw_dropped;
use crate::args::Global;

const DETAILS: &str = "\
A checkpoint stays if any rule keeps it. The rules are also stored as the run's own.

Whatever the rules say, these stay: the newest checkpoint, the newest one without NaN, the newest one of each name,
and all that are pinned or registered.";

/// Apply new retention rules to a run, and drop the checkpoints that they do not keep
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").args(["last", "every", "every_steps", "best"]).multiple(true).required(true))]
#[command(after_help = DETAILS)]
pub struct Args {
    /// The run
    run: String,
    /// Keep the newest N checkpoints
    #[arg(long, value_name = "N")]
    last: Option<u64>,
    /// Keep the last checkpoint of each period of this length, such as 4h
    #[arg(long, value_name = "DURATION")]
    every: Option<String>,
    /// Keep one checkpoint for every N steps: the one with the highest step
    #[arg(long, value_name = "N")]
    every_steps: Option<u64>,
    /// Keep the best N checkpoints. This needs --by and --mode
    #[arg(long, value_name = "N", requires_all = ["by", "mode"])]
    best: Option<u64>,
    /// The metric that decides which are best
    #[arg(long, value_name = "METRIC", requires = "best")]
    by: Option<String>,
    /// `min` if a lower value is better, or `max` if a higher one is
    #[arg(long, requires = "best")]
    mode: Option<String>,
    /// Keep the newest N checkpoints that have no value for that metric yet
    #[arg(long, value_name = "N", requires = "best")]
    unscored: Option<u64>,
    /// Show what would be dropped, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let every = args.every.as_deref().map(str::parse::<Period>).transpose()?;
    let best = Best::from_parts(args.best, args.by, args.mode.as_deref())?;
    let keep = Retention::new(Keep { last: args.last, every, every_steps: args.every_steps, best }, args.unscored);
    let dropped = global.store()?.prune(&args.run, keep, args.dry_run)?;
    global.print(&dropped, |page| {
        if dropped.is_empty() {
            page.line("These rules keep every checkpoint.");
        }
        draw_dropped(page, &dropped, args.dry_run);
        Ok(())
    })
}
