//! The settings and metrics of several runs, and which of them tell the runs apart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use maud::{Markup, Render, html};
use tensorkeep::{Cell, RunRow, display};

use crate::parts::{self, number};
use crate::query::Query;

/// How many settings, and how many metrics, get a column until some are chosen.
const FIRST_SETTINGS: usize = 8;
const FIRST_METRICS: usize = 6;

/// How many of each kind can be ticked. The address can name any.
const OFFERED: usize = 500;

const SETTING: &str = "config.";
const METRIC: &str = "metrics.";

/// A setting or a metric, by the name that [`RunRow::value`] takes.
#[derive(Clone, PartialEq)]
pub struct Column(pub String);

impl Column {
    pub fn is_setting(&self) -> bool {
        self.0.starts_with(SETTING)
    }

    pub fn label(&self) -> &str {
        self.0.strip_prefix(SETTING).or(self.0.strip_prefix(METRIC)).unwrap_or(&self.0)
    }

    /// A setting is exact, and a metric is rounded.
    pub fn text(&self, run: &RunRow) -> Option<String> {
        let setting = run.config.get(self.label()).filter(|_| self.is_setting());
        match (setting.and_then(|value| value.as_number()), run.value(&self.0)?) {
            (Some(exact), _) => Some(exact.to_string()),
            (None, Cell::Number(value)) => Some(display::rounded(value)),
            (None, text) => Some(text.to_string()),
        }
    }

    pub fn cell(&self, run: &RunRow) -> Markup {
        match self.text(run) {
            Some(text) if text.chars().count() > 24 => html! { span.clipped title=(text) { (text) } },
            Some(text) => text.render(),
            None => html! { span.muted { "–" } },
        }
    }
}

/// How one column varies among some runs.
pub struct Spread {
    pub column: Column,
    /// How many runs have it, and how many different values they have.
    present: usize,
    distinct: usize,
    /// Also if some runs lack it.
    pub differs: bool,
}

pub fn settings(runs: &[&RunRow]) -> Vec<Spread> {
    let values = runs.iter().flat_map(|run| &run.config).map(|(name, value)| {
        // 1 and 1.0 are one value, but whole numbers beyond a float's precision are not.
        let text = value.to_string();
        (name, text.strip_suffix(".0").map_or(text.clone(), String::from))
    });
    spreads(SETTING, runs.len(), values)
}

fn metrics(runs: &[&RunRow]) -> Vec<Spread> {
    let values = runs.iter().flat_map(|run| &run.metrics).map(|(name, summary)| (name, summary.last.to_bits()));
    spreads(METRIC, runs.len(), values)
}

fn spreads<'a, T: Eq + std::hash::Hash>(
    kind: &str,
    runs: usize,
    values: impl Iterator<Item = (&'a String, T)>,
) -> Vec<Spread> {
    let mut seen: BTreeMap<_, (usize, HashSet<T>)> = BTreeMap::new();
    for (name, value) in values {
        let (present, distinct) = seen.entry(name).or_default();
        *present += 1;
        distinct.insert(value);
    }
    let spread = |(name, (present, values)): (_, (usize, HashSet<T>))| {
        let (column, distinct) = (Column(format!("{kind}{name}")), values.len());
        Spread { column, present, distinct, differs: distinct > 1 || present < runs }
    };
    let mut spreads: Vec<_> = seen.into_iter().map(spread).collect();
    spreads.sort_by(|a, b| display::natural_order(&a.column.0, &b.column.0));
    spreads
}

/// The columns of a table of runs, and the menu that chooses others.
pub fn chosen(query: &Query, runs: &[&RunRow]) -> (Vec<Column>, Markup) {
    let (settings, metrics) = (settings(runs), metrics(runs));
    let mut columns: Vec<_> = query.all("column").map(|name| Column(name.into())).collect();
    if columns.is_empty() {
        // A filter that leaves one run should not take its results away.
        let is_telling = |spread: &&Spread| spread.differs || runs.len() == 1;
        columns = most_telling(settings.iter().filter(|spread| spread.differs), FIRST_SETTINGS);
        columns.extend(most_telling(metrics.iter().filter(is_telling), FIRST_METRICS));
        let sorted = settings.iter().chain(&metrics).find(|spread| Some(&*spread.column.0) == query.get("sort"));
        columns.extend(sorted.map(|spread| spread.column.clone()).filter(|sorted| !columns.contains(sorted)));
    }
    columns.retain(|column| column.0 != "none");
    let offered = || settings.iter().take(OFFERED).chain(metrics.iter().take(OFFERED));
    let others: Vec<_> = columns.iter().filter(|column| offered().all(|spread| spread.column != **column)).collect();
    let choice = |column: &Column, remark: &str| {
        html! { label id={ "column-" (parts::encoded(&column.0)) } {
            input type="checkbox" name="column" value=(parts::encoded(&column.0)) checked[columns.contains(column)] data-address="all";
            span.clipped { (column.label()) } small { (remark) }
        } }
    };
    let menu = html! {
        details.menu id="columns" {
            summary.button { "Columns" span.muted { (columns.len()) " of " (number((settings.len() + metrics.len() + others.len()) as u64)) } }
            .card {
                a href=(query.with("column", "")) { "Those that differ" }
                @for (title, spreads) in [("Config", &settings), ("Metrics, last value", &metrics)] {
                    @if !spreads.is_empty() { h2 { (title) } }
                    @for spread in spreads.iter().take(OFFERED) { (choice(&spread.column, if spread.differs { "" } else { "same" })) }
                }
                @if !others.is_empty() { h2 { "Others" } @for column in &others { (choice(column, "")) } }
            }
        }
    };
    (columns, menu)
}

/// Prefers those with several values, then those that most runs have, and keeps their order.
fn most_telling<'a>(spreads: impl Iterator<Item = &'a Spread>, most: usize) -> Vec<Column> {
    let mut ranked: Vec<_> = spreads.enumerate().collect();
    ranked.sort_by_key(|(_, spread)| Reverse((spread.distinct > 1, spread.present)));
    ranked.truncate(most);
    ranked.sort_by_key(|(position, _)| *position);
    ranked.into_iter().map(|(_, spread)| spread.column.clone()).collect()
}
