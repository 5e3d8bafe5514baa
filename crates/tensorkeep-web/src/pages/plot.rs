//! The plots of some runs, empty, and their controls. `plot.js` fetches the points and draws them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use maud::{Markup, html};
use serde_json::json;
use tensorkeep::{MetricSummary, RunOverview, display};

use crate::parts::{self, number};
use crate::query::Query;

pub const SCRIPTS: &[&str] = &["vendor/uplot.js", "axes.js", "points.js", "paint.js", "words.js", "plot.js"];

pub const EXAMPLE: &str = "ckpt.tick(step, {\"loss\": loss})";

/// How many metrics are plotted until all are asked for.
const FIRST_PLOTS: usize = 48;

/// One run's part in the plots.
pub struct Curves<'a> {
    name: &'a str,
    color: usize,
    metrics: BTreeSet<&'a str>,
    summaries: &'a BTreeMap<String, MetricSummary>,
    is_by_save: bool,
    /// Changes when what is plotted of it does, so that only such runs are fetched again.
    version: u64,
}

impl<'a> Curves<'a> {
    pub fn of(run: &'a RunOverview, metrics: &'a BTreeMap<String, MetricSummary>, color: usize) -> Self {
        let mut hasher = DefaultHasher::new();
        let ends = [&run.latest, &run.best].map(|checkpoint| checkpoint.as_ref().map(|checkpoint| checkpoint.id));
        (run.updated, run.checkpoints, run.damaged, ends).hash(&mut hasher);
        for (name, metric) in metrics {
            (name, metric.count, metric.last_step, [metric.last, metric.min, metric.max].map(f64::to_bits))
                .hash(&mut hasher);
        }
        Self {
            name: &run.name,
            color,
            metrics: metrics.keys().map(String::as_str).collect(),
            summaries: metrics,
            is_by_save: false,
            version: hasher.finish(),
        }
    }

    /// Adds the metrics of checkpoints that have no steps.
    pub fn add_by_save(&mut self, metrics: &[&'a str]) {
        self.metrics.extend(metrics);
        self.is_by_save = true;
    }
}

/// The metric that is `leading` comes first, and `legend` holds list items that name the runs.
pub fn section(query: &Query, runs: &[Curves], leading: Option<&str>, legend: Markup) -> Markup {
    let all: BTreeSet<&str> = runs.iter().flat_map(|run| run.metrics.iter().copied()).collect();
    let words = query.get("metrics").unwrap_or_default().to_lowercase();
    let is_found = |name: &&str| {
        words.trim().is_empty() || words.split_whitespace().any(|word| name.to_lowercase().contains(word))
    };
    let mut metrics: Vec<_> = all.iter().copied().filter(is_found).collect();
    metrics.sort_by(|a, b| {
        let first = |name| Some(name) != leading;
        let by_group = display::natural_order(group_of(a), group_of(b));
        by_group.then(first(*a).cmp(&first(*b))).then(display::natural_order(a, b))
    });
    let shown = if query.get("plots").is_some() { metrics.len() } else { metrics.len().min(FIRST_PLOTS) };
    let data = runs.iter().map(|run| {
        json!({"name": run.name, "label": display::escape(run.name), "color": run.color, "isBySave": run.is_by_save, "version": format!("{:x}", run.version)})
    });
    html! {
        section id="plots" data-runs=(display::escape_json(&json!(Vec::from_iter(data)).to_string())) {
            @if all.is_empty() {
                .toolbar { h2 { "Metrics" } }
                (parts::empty("No metrics", "What a training loop logs is plotted here.", EXAMPLE))
            } @else {
                (controls(query))
                .legends {
                    ul.legend { (legend) }
                    ul.legend.keys { @for (class, meaning) in KEYS { li { i.key.(class) {} (meaning) } } }
                }
                @if metrics.is_empty() { (parts::empty("No metric matches", "A metric is plotted if its name holds one of the words.", "")) }
            }
            @for group in metrics[..shown].chunk_by(|one, next| group_of(one) == group_of(next)) {
                @let title = group_of(group[0]);
                div id={ "group-" (parts::encoded(title)) } {
                    @if !title.is_empty() { h2.group { (title) } }
                    .plots { @for metric in group { (plot(query, metric, runs)) } }
                }
            }
            @if shown < metrics.len() { p.pager { a.button href=(query.with("plots", "all")) { "Show all " (number(metrics.len() as u64)) " metrics" } } }
        }
    }
}

const KEYS: [(&str, &str); 5] = [
    ("kept", "checkpoint"),
    ("best", "best"),
    ("damaged", "damaged"),
    ("resumed", "resumed"),
    ("inexact", "replay differs"),
];

/// Such as `train` of `train/loss`.
fn group_of(metric: &str) -> &str {
    metric.split_once('/').map_or("", |(group, _)| group)
}

fn controls(query: &Query) -> Markup {
    let whole = query.without("from").without("to");
    let switch = |name: &'static str, value: &str, label: &str, meaning: &str| {
        html! { label title=(meaning) {
            input type="checkbox" name=(name) value=(value) checked[query.get(name).is_some()] data-address; (label)
        } }
    };
    let smoothing = query.get("smooth").and_then(|text| text.parse().ok()).filter(|weight| (0.0..1.0).contains(weight));
    html! {
        .toolbar.controls id="controls" {
            input type="search" id="metrics" name="metrics" value=[query.get("metrics")] data-address placeholder="Search metrics"
                aria-label="Search metrics" autocomplete="off" autocapitalize="off" spellcheck="false";
            (parts::tabs(&whole, "x", &[("", "step".into()), ("elapsed", "elapsed".into()), ("time", "clock".into())]))
            label {
                "Smoothing"
                input type="range" id="smooth" name="smooth" min="0" max="0.99" step="0.01" value=(smoothing.unwrap_or(0.0f64)) data-address;
                span id="weight" data-drawn aria-hidden="true" {}
            }
            (switch("outliers", "clip", "Clip outliers", "Fit the vertical axis to the bulk of each line"))
            (switch("abandoned", "1", "Abandoned", "Also draw what was logged beyond the step that a run went back to"))
            @let is_zoomed = query.get("from").or(query.get("to")).is_some();
            a.button id="zoom-out" href=[is_zoomed.then(|| whole.here())] title="Drag across a plot to zoom in" { "Zoom out" }
        }
    }
}

fn plot(query: &Query, metric: &str, runs: &[Curves]) -> Markup {
    let summary = runs.first().filter(|_| runs.len() == 1).and_then(|run| run.summaries.get(metric));
    let last = summary.map(|summary| format!("{} {:e}", summary.last_step, summary.last).replace("inf", "Infinity"));
    let key = parts::encoded(metric);
    let is = |name| query.all(name).any(|named| named == metric);
    let toggle = |name: &'static str, meaning: &str, label: Markup| {
        html! { a.toggle href=(query.toggling(name, metric)) aria-current=[is(name).then_some("true")] title=(meaning)
        aria-label={ (meaning) " for " (metric) } { (label) } }
    };
    html! {
        figure.card.plot.large[is("large")] id={ "plot-" (key) } data-metric=(key) data-last=[last] {
            figcaption {
                strong title=(metric) { (metric) }
                span.remarks data-drawn {}
                output data-drawn {}
                (toggle("log", "Log scale", html! { "log" }))
                (toggle("large", "Large plot", html! {
                    svg viewBox="0 0 12 12" width="12" height="12" aria-hidden="true" {
                        path d="M7 1h4v4M5 11H1V7M11 1 7 5M1 11l4-4" fill="none" stroke="currentColor" stroke-width="1.3" {}
                    }
                }))
            }
            .canvas id={ "canvas-" (key) } data-drawn tabindex="0" role="group"
                aria-label={ (metric) ". Arrow keys move, plus and minus zoom, and Enter opens a checkpoint." } {}
        }
    }
}
