//! Finds and sorts runs by their metrics and their config.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde_json::Value;

use super::Store;
use super::display::{self, natural_order};
use super::overview::RunOverview;
use super::version_filter::{OPERATORS, parse_number};
use crate::catalog::did_you_mean;
use crate::curves::or_warn;
use crate::curves::query::{self, MetricSummary};
use crate::schema::record::Config;
use crate::util::error::{Error, ErrorKind, Result};

/// Which runs to list, and in which order.
///
/// A *column* is a metric, for its last value, or a key of the config, with `.` between nested keys. A name that is
/// both means the setting if that is a number.
/// `metrics.NAME` and `config.NAME` choose one of the two, and `min:NAME` and `max:NAME` are a metric's extremes.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RunFilter {
    /// Only those that meet all of these.
    pub conditions: Vec<RunCondition>,
    /// The column to sort by, in place of the name. Runs without a value there come last.
    pub sort: Option<String>,
    /// Whether the greatest comes first.
    pub descending: bool,
    /// More columns that the caller will show. They only get the same check of their names.
    pub columns: Vec<String>,
}

/// A test of one column, written like `lr<1e-3` or `optimizer=adam`. A name alone asks only for a value.
#[derive(Debug, Clone, PartialEq)]
pub struct RunCondition {
    column: String,
    comparison: Option<(&'static [Ordering], String)>,
}

/// A run, with what a table of runs can show of it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RunRow {
    /// Its name, status and checkpoints.
    pub overview: RunOverview,
    /// When it began.
    pub created: Timestamp,
    /// Its settings, with `.` between nested keys.
    pub config: BTreeMap<String, Value>,
    /// Its metrics.
    pub metrics: BTreeMap<String, MetricSummary>,
}

/// A run's value in one column.
#[derive(Debug, Clone, PartialEq)]
pub enum Cell {
    /// A metric, or a number in the config.
    Number(f64),
    /// Text, or the JSON of anything else.
    Text(String),
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) if number.fract() == 0.0 && number.abs() < 1e15 => write!(f, "{number:.0}"),
            Self::Number(number) => f.write_str(&display::rounded(*number)),
            Self::Text(text) => f.write_str(text),
        }
    }
}

impl Cell {
    /// A command line or a YAML file often leaves a number such as `1e-3` as text.
    fn number(&self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(text) => parse_number(text),
        }
    }

    fn order(&self, other: &Self) -> Ordering {
        match (self.number(), other.number()) {
            (Some(one), Some(other)) => one.total_cmp(&other),
            (None, None) => natural_order(&self.to_string(), &other.to_string()),
            (one, other) => one.is_none().cmp(&other.is_none()),
        }
    }
}

impl RunRow {
    /// Its value in a [column](RunFilter).
    pub fn value(&self, column: &str) -> Option<Cell> {
        let metric = |name, pick: fn(&MetricSummary) -> f64| self.metrics.get(name).map(pick).map(Cell::Number);
        let setting = |name| {
            self.config.get(name).map(|value| match (value, value.as_f64()) {
                (_, Some(number)) => Cell::Number(number),
                (Value::String(text), _) => Cell::Text(text.clone()),
                _ => Cell::Text(value.to_string()),
            })
        };
        let chosen = setting(column.strip_prefix("config.").unwrap_or_default())
            .or_else(|| metric(column.strip_prefix("metrics.")?, |it| it.last))
            .or_else(|| metric(column.strip_prefix("min:")?, |it| it.min))
            .or_else(|| metric(column.strip_prefix("max:")?, |it| it.max));
        // A logged `lr` decays towards zero, and a `loss` in the config names a function.
        let numeric = || setting(column).filter(|cell| cell.number().is_some());
        chosen.or_else(numeric).or_else(|| metric(column, |it| it.last)).or_else(|| setting(column))
    }
}

impl FromStr for RunCondition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = || {
            Error::invalid(format!("{text:?} is not a condition on a metric or a setting"))
                .hint("write it like lr<1e-3 or optimizer=adam, one condition at a time; in a shell, put it in quotes")
        };
        let split_at = |(at, _)| {
            let (column, rest) = text.split_at(at);
            OPERATORS.iter().find_map(|(sign, allowed)| Some((column, *allowed, rest.strip_prefix(sign)?.trim())))
        };
        let (column, comparison) = match text.char_indices().find_map(split_at) {
            None => (text.trim(), None),
            Some((column, allowed, value)) => {
                let is_equality = allowed == [Equal] || allowed == [Less, Greater];
                if value.is_empty()
                    || value.starts_with(['<', '>', '='])
                    || !(is_equality || parse_number(value).is_some())
                {
                    return Err(refusal());
                }
                let unquoted = ['"', '\''].iter().find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
                (column.trim(), Some((allowed, unquoted.unwrap_or(value).into())))
            }
        };
        if column.is_empty() { Err(refusal()) } else { Ok(Self { column: column.into(), comparison }) }
    }
}

impl RunCondition {
    /// The column that it tests.
    pub fn column(&self) -> &str {
        &self.column
    }

    /// A run without a value fails every comparison, and so does NaN.
    pub fn holds_for(&self, row: &RunRow) -> bool {
        let Some(cell) = row.value(&self.column) else { return false };
        let Some((allowed, wanted)) = &self.comparison else { return true };
        if let Some((value, bound)) = cell.number().zip(parse_number(wanted)) {
            return value.partial_cmp(&bound).is_some_and(|order| allowed.contains(&order));
        }
        let text = cell.to_string();
        let in_python = [("true", "True"), ("false", "False"), ("null", "None")];
        let is_same = text == *wanted || in_python.contains(&(&text, wanted));
        if is_same { *allowed == [Equal] } else { *allowed == [Less, Greater] }
    }
}

impl Store {
    /// The runs that pass `filter`. A column that no run has gets a warning.
    pub fn find_runs(&self, filter: &RunFilter) -> Result<Vec<RunRow>> {
        let overviews = self.overview()?;
        let names = Vec::from_iter(overviews.iter().map(|run| &*run.name));
        let metrics = match query::summaries(&self.context, &names) {
            Err(error) if *error.kind() != ErrorKind::Interrupted => {
                names.iter().map(|run| self.metrics_or_warn(run)).collect::<Result<_>>()?
            }
            all => all?,
        };
        let mut rows: Vec<RunRow> = self.context.peek(|catalog| {
            let row = |(overview, metrics): (RunOverview, _)| {
                let (run, mut config) = (catalog.runs.get(&overview.name), BTreeMap::new());
                if let Some(attempt) = run.and_then(|run| run.listed_attempts().last()) {
                    flatten("", &attempt.config, &mut config);
                }
                RunRow { created: run.and_then(|run| run.created).unwrap_or_default(), overview, config, metrics }
            };
            overviews.into_iter().zip(metrics).map(row).collect()
        });
        for column in filter.conditions.iter().map(|it| &it.column).chain(&filter.sort).chain(&filter.columns) {
            self.warn_if_unknown(&rows, column);
        }
        rows.retain(|row| filter.conditions.iter().all(|condition| condition.holds_for(row)));
        rows.sort_by(|one, other| natural_order(&one.overview.name, &other.overview.name));
        let Some(column) = &filter.sort else {
            return Ok(if filter.descending { rows.into_iter().rev().collect() } else { rows });
        };
        let key = |row: &RunRow| row.value(column).filter(|cell| !cell.number().is_some_and(f64::is_nan));
        let mut keyed: Vec<_> = rows.into_iter().map(|row| (key(&row), row)).collect();
        keyed.sort_by(|(one, _), (other, _)| match (one, other) {
            (Some(one), Some(other)) if filter.descending => other.order(one),
            (Some(one), Some(other)) => one.order(other),
            _ => one.is_none().cmp(&other.is_none()),
        });
        Ok(keyed.into_iter().map(|(_, row)| row).collect())
    }

    /// Points that cannot be read must not hide a run's checkpoints.
    pub(super) fn metrics_or_warn(&self, run: &str) -> Result<BTreeMap<String, MetricSummary>> {
        let found = query::summaries(&self.context, &[run]).map(|mut found| found.pop().unwrap_or_default());
        or_warn(&self.context, found, &format!("the metrics of run {run:?} are left out"))
    }

    fn warn_if_unknown(&self, rows: &[RunRow], column: &str) {
        if !rows.is_empty() && rows.iter().all(|row| row.value(column).is_none()) {
            let names = rows.iter().flat_map(|row| row.metrics.keys().chain(row.config.keys())).map(String::as_str);
            let hint =
                did_you_mean(column, names, str::to_owned).unwrap_or("`tensorkeep ls --json` has all names".into());
            self.context.watcher.warning(&format!("no run has a metric or a setting {column:?}\nhint: {hint}"));
        }
    }
}

fn flatten(prefix: &str, config: &Config, flat: &mut BTreeMap<String, Value>) {
    for (key, value) in config {
        match value {
            Value::Object(inner) if !inner.is_empty() => flatten(&format!("{prefix}{key}."), inner, flat),
            _ => _ = flat.insert(format!("{prefix}{key}"), value.clone()),
        }
    }
}
