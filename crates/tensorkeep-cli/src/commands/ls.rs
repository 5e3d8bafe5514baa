use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use tensorkeep::{
    Checkpoint, Filter, MetricSummary, Result, RetentionStatus, Run, RunCondition, RunFilter, RunRow, Store,
};

use crate::args::Global;
use crate::draw::Column::{Left, Right};
use crate::draw::{self, Page, Table, display};
use crate::terminal;

const DETAILS: &str = "\
With no RUN, --tag or --framework, it lists the runs. A run whose process was killed shows as `lost`. With --tag or
--framework and no RUN, it lists the matching checkpoints of all runs.

In --where, --sort and --column, a name can be:
  val_loss      The last value of that metric
  min:val_loss  Its lowest value. `max:val_loss` is its highest
  optimizer.lr  A setting in the run's config. Dots join nested keys
  config.lr     The setting `lr`, even if a metric has the same name";

/// List the runs, or the checkpoints of a run
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("query").args(["run", "tags", "framework"]).multiple(true))]
#[command(after_help = DETAILS)]
pub struct Args {
    /// List this run's checkpoints, newest first
    run: Option<String>,
    /// Also list dropped checkpoints, whose data is deleted and whose record remains
    #[arg(long, requires = "query")]
    dropped: bool,
    /// List only checkpoints with this tag. If repeated, they must have every tag
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// List only checkpoints of this framework, such as `torch`
    #[arg(long)]
    framework: Option<String>,
    /// List only runs that meet a condition, such as 'lr<1e-3' or optimizer=adam. May be repeated
    #[arg(long = "where", value_name = "CONDITION", conflicts_with = "query")]
    conditions: Vec<String>,
    /// Sort the runs by this metric or setting, lowest first
    #[arg(long, value_name = "NAME", conflicts_with = "query")]
    sort: Option<String>,
    /// Sort highest first
    #[arg(long, conflicts_with = "query")]
    descending: bool,
    /// Add a column for this metric or setting. May be repeated
    #[arg(long = "column", value_name = "NAME", conflicts_with = "query")]
    columns: Vec<String>,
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
        return list_runs(args, global, &store);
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

#[derive(Serialize)]
struct ListedRun<'a> {
    #[serde(flatten)]
    run: Run,
    metrics: &'a BTreeMap<String, MetricSummary>,
}

fn list_runs(args: Args, global: &Global, store: &Store) -> Result<()> {
    let mut filter = RunFilter::default();
    filter.conditions = args.conditions.iter().map(|condition| condition.parse()).collect::<Result<_>>()?;
    (filter.sort, filter.descending, filter.columns) = (args.sort, args.descending, args.columns);
    let rows = store.find_runs(&filter)?;
    if global.json {
        let mut runs: HashMap<String, Run> = store.runs()?.into_iter().map(|run| (run.name.clone(), run)).collect();
        let listed = rows
            .iter()
            .filter_map(|row| Some(ListedRun { run: runs.remove(&row.overview.name)?, metrics: &row.metrics }));
        return terminal::print_json(&Vec::from_iter(listed));
    }
    let tested = filter.conditions.iter().map(RunCondition::column);
    let mut columns: Vec<&str> = filter.columns.iter().chain(&filter.sort).map(String::as_str).chain(tested).collect();
    let mut seen = BTreeSet::new();
    columns.retain(|column| seen.insert(*column));
    global.print(&(), |page| {
        draw_runs(page, &rows, &columns, !filter.conditions.is_empty());
        Ok(())
    })
}

fn draw_runs(page: &mut Page, rows: &[RunRow], columns: &[&str], is_filtered: bool) {
    if rows.is_empty() {
        return page.line(if is_filtered { "No run matches." } else { "No runs." });
    }
    let first =
        [Left("RUN"), Left("STATUS"), Right("CHECKPOINTS"), Right("LATEST STEP"), Right("SIZE"), Left("UPDATED")];
    let last = [Left("METRICS"), Left("TAGS"), Left("NOTE")];
    let mut table =
        Table::new([&first[..], &Vec::from_iter(columns.iter().map(|column| Right(column))), &last].concat());
    for row @ RunRow { overview: run, metrics, .. } in rows {
        let first = [
            run.name.clone(),
            run.shown_status(),
            run.checkpoints.to_string(),
            display::optional(run.latest.as_ref().and_then(|latest| latest.step)),
            display::size(run.size),
            display::time(run.updated),
        ];
        let chosen = columns.iter().map(|column| display::brief(&display::optional(row.value(column))));
        let latest = metrics.iter().filter(|_| columns.is_empty()).map(|(name, metric)| (name.clone(), metric.last));
        let last = [
            display::brief(&display::metrics(&latest.collect())),
            run.tags.join(", "),
            display::optional(run.note.as_deref().map(display::brief)),
        ];
        table.row(Vec::from_iter(first.into_iter().chain(chosen).chain(last).map(Into::into)));
    }
    table.draw(page);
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
