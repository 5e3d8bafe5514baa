use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use tensorkeep::{Checkpoint, Filter, Result, RetentionStatus, Store};

use crate::args::Global;
use crate::draw::Column::{Left, Right};
use crate::draw::{self, Page, Table, display};

/// List the runs, or checkpoints by run, tag and framework
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("query").args(["run", "tags", "framework"]).multiple(true))]
pub struct Args {
    /// List this run's checkpoints, newest first
    run: Option<String>,
    /// Include the checkpoints of which only the record is left
    #[arg(long, requires = "query")]
    dropped: bool,
    /// Only the checkpoints with this tag; repeat it to ask for several
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// Only the checkpoints of this framework, such as torch
    #[arg(long)]
    framework: Option<String>,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    checkpoint: Checkpoint,
    #[serde(flatten)]
    standing: RetentionStatus,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.store()?;
    if args.run.is_none() && args.tags.is_empty() && args.framework.is_none() {
        return global.print(&store.runs()?, |page| draw_runs(page, &store));
    }
    let filter = Filter { run: args.run, tags: args.tags, framework: args.framework, dropped: args.dropped };
    let checkpoints = store.checkpoints(&filter)?;
    let mut standings = HashMap::new();
    for run in checkpoints.iter().map(|checkpoint| &checkpoint.run).chain(&filter.run).collect::<BTreeSet<_>>() {
        // Unlike the listing, this fails for an unknown run.
        standings.extend(store.standings(run)?);
    }
    let listed: Vec<_> = checkpoints
        .into_iter()
        .map(|checkpoint| Listed { standing: standings.remove(&checkpoint.id).unwrap_or_default(), checkpoint })
        .collect();
    global.print(&listed, |page| {
        draw_checkpoints(page, &listed, filter.run.is_none());
        Ok(())
    })
}

fn draw_runs(page: &mut Page, store: &Store) -> Result<()> {
    let runs = store.overview()?;
    if runs.is_empty() {
        page.line("No runs.");
        return Ok(());
    }
    let mut table = Table::new([
        Left("RUN"),
        Left("STATUS"),
        Right("CHECKPOINTS"),
        Right("LATEST STEP"),
        Right("SIZE"),
        Left("UPDATED"),
        Left("TAGS"),
        Left("NOTE"),
    ]);
    for run in runs {
        table.row([
            run.name.as_str().into(),
            run.shown_status().into(),
            run.checkpoints.to_string().into(),
            display::optional(run.latest.and_then(|latest| latest.step)).into(),
            display::size(run.size).into(),
            display::time(run.updated).into(),
            run.tags.join(", ").into(),
            display::optional(run.note.as_deref().map(display::brief)).into(),
        ]);
    }
    table.draw(page);
    Ok(())
}

fn draw_checkpoints(page: &mut Page, listed: &[Listed], across_runs: bool) {
    if listed.is_empty() {
        return page.line("No checkpoints.");
    }
    let mut table = Table::new([
        Left("ID"),
        Left("RUN"),
        Right("STEP"),
        Left("NAME"),
        Left("CREATED"),
        Right("SIZE"),
        Right("ADDED"),
        Left("MARKS"),
        Left("VERSIONS"),
        Left("KEPT"),
        Left("METRICS"),
    ]);
    for Listed { checkpoint, standing } in listed {
        table.row([
            checkpoint.id.short().into(),
            display::optional(across_runs.then_some(&checkpoint.run)).into(),
            display::optional(checkpoint.step).into(),
            display::optional(checkpoint.name.as_ref()).into(),
            display::time(checkpoint.created).into(),
            display::size(checkpoint.size).into(),
            display::size(checkpoint.added).into(),
            draw::marks(checkpoint, Some(standing)),
            checkpoint.versions.join(", ").into(),
            display::kept(checkpoint, Some(standing)).into(),
            display::metrics(&checkpoint.metrics).into(),
        ]);
    }
    table.draw(page);
}
