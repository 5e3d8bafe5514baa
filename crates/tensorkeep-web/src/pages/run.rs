//! One run.

use std::collections::{BTreeSet, HashMap};

use maud::{Markup, html};
use tensorkeep::{Checkpoint, Filter, Id, Mode, Result, RetentionStatus, Run, RunOverview, display};

use super::marks::Point;
use super::plot::{self, Curves};
use super::{attempts, runs};
use crate::frame::Page;
use crate::parts::{self, count, figure, number};
use crate::query::{self, Query, to_checkpoint};
use crate::routes::App;

/// How many metrics get a column.
const COLUMNS: usize = 4;

/// How many inputs and outputs are named.
const NAMED: usize = 8;

type Standings = HashMap<Id, RetentionStatus>;

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let (store, name) = (&app.store, query.need("name")?);
    let (overview, run, standings) = (store.overview_of(name)?, store.run(name)?, store.standings(name)?);
    let checkpoints = store.checkpoints(&Filter { run: Some(name.into()), dropped: true, ..Filter::default() })?;
    let (axis, points) = Point::of(&checkpoints, &standings);
    let starts = attempts::starts(&run, &checkpoints);
    let logged = store.metrics(name)?;

    let leading = overview.keep.as_ref().and_then(|keep| keep.best.as_ref()).map(|best| best.by.as_str());
    let mut metrics = BTreeSet::new();
    checkpoints.iter().for_each(|checkpoint| metrics.extend(checkpoint.metrics.keys().map(String::as_str)));
    let mut metrics = Vec::from_iter(metrics);
    metrics.sort_by_key(|metric| Some(*metric) != leading);
    let mut curves = Curves::of(&overview, &logged, 0);
    if axis == "save" {
        curves.add_by_save(&metrics);
    }

    let body = html! {
        .heading {
            h1 { (name) }
            (parts::status(&overview.shown_status()))
            span { @for tag in &run.tags { a.tag href=(query::link("./", &[("tag", tag)])) { (tag) } } }
            .actions { @if let Some(latest) = &overview.latest {
                @if let Some(best) = overview.best.as_ref().filter(|best| best.id != latest.id) {
                    a.button href=(query::to_comparison(best.id, latest.id)) { "Compare best with latest" }
                }
            }
            a.button href=(query::link("curves", &[("run", name)])) { "Compare with other runs" }
            a.button href=(query::to_lineage_of_run(name)) { "Lineage" } }
        }
        @if let Some(note) = &run.note { p.wraps { (note) } }
        (figures(&overview, runs::reached(&overview, &logged), &checkpoints))
        (plot::section(query, &[curves], leading, html! {}))
        (attempts::section(&starts, run.alive, axis, &points))
        .columns {
            section.card.padded {
                h2 { "Config" }
                @if run.config.is_empty() { p.muted { (parts::sentence("None was given. Pass `config=` to record it.")) } }
                @else { (parts::settings(&run.config)) }
            }
            (inputs_and_outputs(&run, &standings))
        }
        (listing(query, &checkpoints, &standings, &metrics[..metrics.len().min(COLUMNS)], &overview))
    };
    Ok(Page::new("Runs", name, body).with_scripts(plot::SCRIPTS))
}

fn figures(run: &RunOverview, step: Option<u64>, checkpoints: &[Checkpoint]) -> Markup {
    let dropped = checkpoints.iter().filter(|checkpoint| !checkpoint.held && checkpoint.is_copied()).count();
    html! {
        dl.figures {
            (figure("Step", step.map_or("–".into(), number), html! { "updated " (parts::time(run.updated)) }))
            @if let Some((metric, value, best)) = runs::best_of(run) {
                (figure(&format!("Best {metric}"), value, parts::checkpoint_link(best)))
            }
            (figure("Checkpoints kept", number(run.checkpoints), html! {
                (number(dropped as u64)) " dropped"
                @if run.damaged > 0 { span.badge.bad { (number(run.damaged)) " damaged" } }
            }))
            (figure("Logical size", display::size(run.size), "before deduplication and compression"))
        }
    }
}

fn inputs_and_outputs(run: &Run, standings: &Standings) -> Markup {
    let stands_out = |checkpoint: &&Checkpoint| {
        let is_marked = standings.get(&checkpoint.id).is_some_and(|standing| standing.latest || standing.best);
        is_marked || checkpoint.pinned || checkpoint.name.is_some() || !checkpoint.versions.is_empty()
    };
    let list = |title: &str, shown: Vec<&Checkpoint>, total: usize, if_none: &str| {
        html! {
            section.card.padded {
                h2 { (title) }
                @if total == 0 { p.muted { (if_none) } }
                ul.list { @for checkpoint in &shown {
                    li { (parts::checkpoint_link(checkpoint)) (parts::badges(checkpoint, standings.get(&checkpoint.id))) }
                } }
                @if total > shown.len() { p.muted { "and " (number((total - shown.len()) as u64)) " more" } }
            }
        }
    };
    let inputs = run.inputs.iter().rev().take(NAMED).collect();
    let outputs = run.outputs.iter().rev().filter(stands_out).take(NAMED).collect();
    html! {
        (list("Inputs", inputs, run.inputs.len(), "It loaded nothing from outside."))
        (list("Outputs", outputs, run.outputs.len(), "It holds no checkpoint."))
    }
}

fn listing(query: &Query, all: &[Checkpoint], standings: &Standings, metrics: &[&str], run: &RunOverview) -> Markup {
    let passes = |show: &str, checkpoint: &Checkpoint| match show {
        "all" => true,
        "damaged" => checkpoint.held && checkpoint.damaged,
        _ => checkpoint.held,
    };
    let choices = [("", "kept"), ("damaged", "damaged"), ("all", "all")].into_iter().filter_map(|(show, label)| {
        let amount = all.iter().filter(|checkpoint| passes(show, checkpoint)).count();
        (amount > 0 || show != "damaged").then(|| (show, format!("{label} {}", number(amount as u64))))
    });
    let show = query.get("show").unwrap_or_default();
    let shown: Vec<_> = all.iter().filter(|checkpoint| passes(show, checkpoint)).collect();
    let (rows, pager) = parts::paged(query, &shown);
    html! {
        form action="compare" id="checkpoints" {
            .toolbar {
                h2 { "Checkpoints" }
                (parts::tabs(query, "show", &Vec::from_iter(choices)))
                code.muted { (rule(run)) }
                .actions { button id="compare" title="Tick two checkpoints" { "Compare two" } }
            }
            @if rows.is_empty() {
                (parts::empty("None to show", &format!("The run has a record of {}.", count(all.len(), "checkpoint")), ""))
            } @else {
                .card.scrolls id="listing" { table {
                    thead { tr {
                        th.stays { "Checkpoint" } th.number { "Step" }
                        @for metric in metrics { th.number { (metric) } }
                        th { "Why it is kept" } th.number { "Size" } th.number { "Added" } th.number { "Saved" }
                    } }
                    tbody { @for checkpoint in rows { (row(checkpoint, standings.get(&checkpoint.id), metrics)) } }
                } }
            }
            (pager)
        }
    }
}

fn row(checkpoint: &Checkpoint, standing: Option<&RetentionStatus>, metrics: &[&str]) -> Markup {
    html! {
        tr.gone[!checkpoint.held] id={ "row-" (checkpoint.id) } {
            td.stays { .ticked {
                @if checkpoint.held {
                    input type="checkbox" name="pick" value=(checkpoint.id) aria-label={ "Compare " (checkpoint.label()) };
                }
                div {
                    a.row href=(to_checkpoint(checkpoint.id)) {
                        @if let Some(name) = &checkpoint.name { (display::brief(name)) } @else { code { (checkpoint.id.short()) } }
                    }
                    (parts::badges(checkpoint, standing))
                }
            } }
            td.number { (display::optional(checkpoint.step.map(number))) }
            @for metric in metrics { td.number { (display::optional(checkpoint.metrics.get(*metric).copied().map(display::rounded))) } }
            td.muted.wraps { (display::kept(checkpoint, standing)) }
            td.number { (display::size(checkpoint.size)) }
            td.number { (display::size(checkpoint.added)) }
            td.number.muted { (parts::time(checkpoint.created)) }
        }
    }
}

/// As it is written in Python.
fn rule(run: &RunOverview) -> String {
    let Some(keep) = &run.keep else { return String::new() };
    let rules = [
        keep.last.map(|last| format!("last={last}")),
        keep.every.map(|every| format!("every=\"{every}\"")),
        keep.every_steps.map(|steps| format!("every_steps={steps}")),
        keep.best.as_ref().map(|best| {
            let mode = if best.mode == Mode::Min { "min" } else { "max" };
            format!("best={}, by={}, mode=\"{mode}\"", best.count, parts::python_text(&best.by))
        }),
        run.unscored.map(|count| format!("unscored={count}")),
    ];
    format!("Keep({})", rules.into_iter().flatten().collect::<Vec<_>>().join(", "))
}
