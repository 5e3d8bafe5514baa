use tensorkeep::{Best, Keep, Period, Result, Retention};

use super::rm::draw_dropped;
use crate::args::Global;

/// Drop the checkpoints of a run that none of these rules keeps, and make them the run's rules
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").args(["last", "every", "every_steps", "best"]).multiple(true).required(true))]
#[command(
    after_help = "The newest, the newest without NaN, the newest of each name, and pinned or registered ones always stay."
)]
pub struct Args {
    /// The run
    run: String,
    /// Keep the newest N
    #[arg(long, value_name = "N")]
    last: Option<u64>,
    /// Keep the last one of each period, such as 4h
    #[arg(long, value_name = "DURATION")]
    every: Option<String>,
    /// Keep the furthest one of each N steps
    #[arg(long, value_name = "N")]
    every_steps: Option<u64>,
    /// Keep the best N
    #[arg(long, value_name = "N", requires_all = ["by", "mode"])]
    best: Option<u64>,
    /// The metric that they are ranked by
    #[arg(long, value_name = "METRIC", requires = "best")]
    by: Option<String>,
    /// Whether its min or its max is best
    #[arg(long, requires = "best")]
    mode: Option<String>,
    /// Keep the newest N that have no value of that metric yet
    #[arg(long, value_name = "N", requires = "best")]
    unscored: Option<u64>,
    /// Say what would be dropped, and change nothing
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
