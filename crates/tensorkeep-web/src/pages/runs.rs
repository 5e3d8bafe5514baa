//! The table of runs.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use maud::{Markup, html};
use tensorkeep::{Cell, Checkpoint, MetricSummary, Result, RunFilter, RunOverview, RunRow, display};

use super::columns::{self, Column};
use crate::frame::Page;
use crate::parts::{self, Sorting, count, number};
use crate::query::{Query, to_checkpoint, to_run};
use crate::routes::App;
use crate::search::{self, Search};

const STATUSES: [&str; 5] = ["running", "lost", "finished", "preempted", "failed"];

/// The columns that every table has. The engine sorts by all others.
const OWN_COLUMNS: [&str; 6] = ["", "name", "status", "step", "checkpoints", "size"];

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let (sorting, mut filter) = (Sorting::of(query), RunFilter::default());
    if !OWN_COLUMNS.contains(&sorting.by) {
        (filter.sort, filter.descending) = (Some(sorting.by.into()), sorting.is_descending);
    }
    let runs = app.store.find_runs(&filter)?;
    if runs.is_empty() {
        let store = parts::python_text(app.store.location());
        let code = format!(
            "with tensorkeep.Checkpointer({store}, \"my-run\", state={{\"model\": model}}, every=100) as ckpt:\n    \
             ckpt.restore()\n    for step in range(ckpt.step + 1, 10_001):\n        train()\n        ckpt.tick(step)"
        );
        let advice = "Save from a training loop, or bring in files with `tensorkeep import`. They appear here at once.";
        let body = html! { .heading { h1 { "Runs" } } (parts::empty("No runs yet", advice, &code)) };
        return Ok(Page::new("Runs", "Runs", body).wide());
    }

    let search = Search::of(query, &runs);
    let mut runs: Vec<_> = runs.iter().filter(|run| search.finds(run)).collect();
    let mut choices = vec![("", format!("all {}", number(runs.len() as u64)))];
    for name in STATUSES {
        let amount = runs.iter().filter(|run| run.overview.shown_status() == name).count() as u64;
        let is_offered = amount > 0 || query.get("status") == Some(name);
        choices.extend(is_offered.then(|| (name, format!("{name} {}", number(amount)))));
    }
    runs.retain(|run| has_status(query, run));
    if filter.sort.is_none() {
        runs.sort_by(|a, b| sorting.direct(order(sorting.by, a, b)));
    }
    let (columns, menu) = columns::chosen(query, &runs);
    let ticked = query.all("run").count();
    let plotted = query.only(if ticked > 0 { &["run"] } else { &["q", "status", "tag"] });
    let body = html! {
        .heading { h1 { "Runs" } .filter role="search" { (search::input(query)) } }
        .toolbar.first id="runs-toolbar" {
            (parts::tabs(query, "status", &choices))
            @if let Some(tag) = query.get("tag") { a.tag href=(query.with("tag", "")) title="Show all tags" { (tag) " ×" } }
            .actions {
                @if ticked > 0 { a href=(query.with("run", "")) { "Untick all" } }
                (menu)
                a.button.primary id="plot-runs" href={ "curves" (plotted.spelled()) } {
                    "Plot " (count(if ticked > 0 { ticked } else { runs.len() }, "run"))
                }
            }
        }
        @if runs.is_empty() {
            .empty { h2 { "No run matches" } (search.advice()) a.button href="./" { "All runs" } }
        } @else {
            (table(query, &sorting, &columns, &runs))
        }
    };
    Ok(Page::new("Runs", "Runs", body).wide())
}

pub fn has_status(query: &Query, run: &RunRow) -> bool {
    query.get("status").is_none_or(|status| status == run.overview.shown_status())
}

fn order(by: &str, a: &RunRow, b: &RunRow) -> Ordering {
    // Runs that are alive would trade places at every save.
    let recency =
        |run: &RunRow| (run.overview.alive, if run.overview.alive { run.created } else { run.overview.updated });
    let (one, other) = (&a.overview, &b.overview);
    match by {
        "name" => display::natural_order(&one.name, &other.name),
        "status" => one.shown_status().cmp(&other.shown_status()),
        "step" => step_of(a).cmp(&step_of(b)),
        "checkpoints" => one.checkpoints.cmp(&other.checkpoints),
        "size" => one.size.cmp(&other.size),
        _ => recency(a).cmp(&recency(b)),
    }
}

fn table(query: &Query, sorting: &Sorting, columns: &[Column], runs: &[&RunRow]) -> Markup {
    let has_best = runs.iter().any(|run| best_of(&run.overview).is_some());
    let class = |(position, column): (usize, &Column)| {
        let is_text = runs.iter().any(|run| matches!(run.value(&column.0), Some(Cell::Text(_))));
        let starts_group = position == 0 || columns[position - 1].is_setting() != column.is_setting();
        [if is_text { "" } else { "number" }, if starts_group { "group" } else { "" }].join(" ")
    };
    let classes: Vec<_> = columns.iter().enumerate().map(class).collect();
    let columns: Vec<_> = columns.iter().zip(&classes).collect();
    let (runs, pager) = parts::paged(query, runs);
    html! {
        .card.scrolls id="runs" { table.runs {
            thead { @if !columns.is_empty() { tr.kinds {
                th.stays {} th colspan="2" {}
                @for group in columns.chunk_by(|one, next| one.0.is_setting() == next.0.is_setting()) {
                    th.group colspan=(group.len()) { @if group[0].0.is_setting() { "Config" } @else { "Metrics" } }
                }
                th.group colspan=(3 + usize::from(has_best)) {}
            } } tr {
                (sorting.heading("Run", "name", "stays")) (sorting.heading("Status", "status", ""))
                (sorting.heading("Step", "step", "number"))
                @for (column, class) in &columns { (sorting.heading(column.label(), &column.0, class)) }
                @if has_best { th.group { "Best" } }
                (sorting.heading("Checkpoints", "checkpoints", if has_best { "number" } else { "number group" }))
                (sorting.heading("Logical size", "size", "number")) (sorting.heading("Updated", "", "number"))
            } }
            tbody { @for run in runs { (row(query, run, &columns, has_best)) } }
        } }
        (pager)
    }
}

fn row(query: &Query, row: &RunRow, columns: &[(&Column, &String)], has_best: bool) -> Markup {
    let (run, name) = (&row.overview, parts::encoded(&row.overview.name));
    html! {
        tr id={ "run-" (name) } {
            td.stays { .ticked {
                input type="checkbox" name="run" value=(name) checked[query.all("run").any(|ticked| ticked == run.name)]
                    data-address aria-label={ "Plot " (run.name) };
                div {
                    a.row href=(to_run(&run.name)) { (run.name) }
                    @for tag in &run.tags { a.tag href=(query.with("tag", tag)) { (tag) } }
                }
            } }
            td { (parts::status(&run.shown_status())) }
            td.number { (step_of(row).map_or("–".into(), number)) }
            @for (column, class) in columns { td class=(class) { (column.cell(row)) } }
            @if has_best { td.group {
                @if let Some((metric, value, best)) = best_of(run) {
                    a.plain href=(to_checkpoint(best.id)) { (value) " " span.muted { (metric) } }
                } @else { span.muted { "–" } }
            } }
            td.number.group[!has_best] {
                @if run.damaged > 0 { span.badge.bad { (number(run.damaged)) " damaged" } " " }
                (number(run.checkpoints))
            }
            td.number { (display::size(run.size)) }
            td.number.muted { (parts::time(run.updated)) }
        }
    }
}

/// How far it has got, saved or not.
fn step_of(run: &RunRow) -> Option<u64> {
    reached(&run.overview, &run.metrics)
}

pub fn reached(run: &RunOverview, metrics: &BTreeMap<String, MetricSummary>) -> Option<u64> {
    metrics.values().map(|metric| metric.last_step).chain(run.latest.as_ref().and_then(|latest| latest.step)).max()
}

/// The metric that chooses its best, the value of that, and the checkpoint.
pub fn best_of(run: &RunOverview) -> Option<(&str, String, &Checkpoint)> {
    let (metric, best) = (&run.keep.as_ref()?.best.as_ref()?.by, run.best.as_ref()?);
    Some((metric, display::rounded(*best.metrics.get(metric)?), best))
}
