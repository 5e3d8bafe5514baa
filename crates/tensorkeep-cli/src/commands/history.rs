use std::fmt::Write;

use serde::Serialize;
use tensorkeep::{MetricHistory, Result};

use crate::args::Global;
use crate::draw::escape;
use crate::terminal;

/// So many rows are printed at once.
const BATCH: usize = 4096;

const DETAILS: &str = "\
The columns are `run`, `name`, `step`, `value` and `time`. Times are in seconds since 1970.";

/// Print the metrics that runs have logged, as CSV
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// One or more runs
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
    /// Print only this metric. May be repeated
    #[arg(long = "name", value_name = "NAME")]
    names: Vec<String>,
    /// Also print the values from steps that a resume, a rewind or a restart has undone
    #[arg(long)]
    abandoned: bool,
}

#[derive(Default, Serialize)]
struct Columns<'a> {
    run: Vec<&'a str>,
    name: Vec<&'a str>,
    step: Vec<u64>,
    value: Vec<Number>,
    time: Vec<f64>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Number {
    Finite(f64),
    Other(&'static str),
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        match value {
            f64::INFINITY => Self::Other("Infinity"),
            f64::NEG_INFINITY => Self::Other("-Infinity"),
            _ if value.is_nan() => Self::Other("NaN"),
            _ => Self::Finite(value),
        }
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let names = Some(&args.names[..]).filter(|names| !names.is_empty());
    let found = global.store()?.history(&args.runs, names, args.abandoned)?;
    if global.json {
        let mut columns = Columns::default();
        for MetricHistory { run, name, steps, values, times, .. } in &found {
            columns.run.extend(steps.iter().map(|_| run.as_str()));
            columns.name.extend(steps.iter().map(|_| name.as_str()));
            columns.step.extend(steps);
            columns.value.extend(values.iter().copied().map(Number::from));
            columns.time.extend(times);
        }
        return terminal::print_json(&columns);
    }
    terminal::write_out("run,name,step,value,time\n")?;
    for MetricHistory { run, name, steps, values, times, .. } in &found {
        let (run, name) = (field(run), field(name));
        for ((steps, values), times) in steps.chunks(BATCH).zip(values.chunks(BATCH)).zip(times.chunks(BATCH)) {
            let mut rows = String::new();
            for ((step, value), time) in steps.iter().zip(values).zip(times) {
                let _ = writeln!(rows, "{run},{name},{step},{value:?},{time:.3}");
            }
            terminal::write_out(&rows)?;
        }
    }
    Ok(())
}

/// A spreadsheet would run text that begins like a formula, so that gets an apostrophe first.
fn field(text: &str) -> String {
    let text = format!("{}{}", if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" }, escape(text));
    if text.contains([',', '"', ';']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}
