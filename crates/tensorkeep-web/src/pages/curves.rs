//! Many runs on the same plots, and the settings in which they differ.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use maud::{Markup, html};
use tensorkeep::{Result, RunFilter, RunRow, display};

use super::plot::{self, Curves};
use super::{columns, runs};
use crate::frame::Page;
use crate::parts::{self, count, number};
use crate::query::{Query, to_run};
use crate::routes::App;
use crate::search::{self, Search};

/// How many runs are plotted at once.
const PLOTTED: usize = 200;

/// As many as the style sheet has.
const COLORS: usize = 12;

/// How many runs stand side by side in the config diff, and how many settings it lists.
const COMPARED: usize = 24;
const SETTINGS: usize = 500;

struct Entry<'a> {
    run: &'a RunRow,
    name: &'a str,
    color: usize,
    is_plotted: bool,
}

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let mut all = app.store.find_runs(&RunFilter::default())?;
    all.sort_by_key(|run| run.created);
    let search = Search::of(query, &all);
    let (ticked, hidden): (HashSet<_>, HashSet<_>) = (query.all("run").collect(), query.all("hide").collect());
    // Otherwise every run that matches is plotted, also one that starts later.
    let is_by_ticks = !ticked.is_empty() || query.get("only").is_some();
    let mut entries: Vec<_> = (all.iter().enumerate().rev())
        .filter_map(|(age, run)| {
            let name = &*run.overview.name;
            let is_plotted = if is_by_ticks { ticked.contains(name) } else { !hidden.contains(name) };
            let is_listed = ticked.contains(name) || (search.finds(run) && runs::has_status(query, run));
            is_listed.then_some(Entry { run, name, color: age % COLORS, is_plotted })
        })
        .collect();
    let found = entries.len();
    entries.sort_by_key(|entry| Reverse(ticked.contains(entry.name)));
    entries.truncate(PLOTTED);
    spread_colors(&mut entries);
    entries.sort_by(|a, b| display::natural_order(a.name, b.name));

    let plotted: Vec<_> = entries.iter().filter(|entry| entry.is_plotted).collect();
    let curves: Vec<_> =
        plotted.iter().map(|entry| Curves::of(&entry.run.overview, &entry.run.metrics, entry.color)).collect();
    let is_known = |name: &&str| all.iter().any(|run| run.overview.name == *name);
    let unknown: Vec<_> = query.all("run").filter(|name| !is_known(name)).collect();
    let body = html! {
        .curves {
            aside.picker id="picker" {
                .heading { h1 { "Curves" } }
                div role="search" { (search::input(query)) }
                (picker(query, &entries, is_by_ticks))
                @if found > entries.len() { p.muted { "These are the newest " (PLOTTED) " of " (number(found as u64)) ". Search for others." } }
            }
            div id="curves" {
                @if !unknown.is_empty() { .problem { p.message { "The store has no run called " (unknown.join(", ")) "." } } }
                @if all.is_empty() {
                    (parts::empty("No runs yet", "What a training loop logs is plotted here.", plot::EXAMPLE))
                } @else if entries.is_empty() {
                    .empty { h2 { "No run matches" } (search.advice()) }
                } @else if plotted.is_empty() {
                    (parts::empty("No run is ticked", "Tick the runs to compare.", ""))
                } @else {
                    (plot::section(query, &curves, None, legend(&plotted)))
                    (config_diff(query, &plotted))
                }
            }
        }
    };
    Ok(Page::new("Curves", "Curves", body).with_scripts(plot::SCRIPTS).wide())
}

/// A run keeps the colour of its age, unless an older one that is plotted has it and another is free.
fn spread_colors(newest_first: &mut [Entry]) {
    let mut owners = HashMap::new();
    for entry in newest_first.iter().filter(|entry| entry.is_plotted) {
        owners.insert(entry.color, entry.name);
    }
    let mut free = (0..COLORS).filter(|color| !owners.contains_key(color));
    for entry in newest_first.iter_mut().rev().filter(|entry| entry.is_plotted) {
        if owners[&entry.color] != entry.name {
            entry.color = free.next().unwrap_or(entry.color);
        }
    }
}

fn picker(query: &Query, entries: &[Entry], is_by_ticks: bool) -> Markup {
    let plain = query.without("run").without("hide");
    let (name, address) = if is_by_ticks { ("run", "") } else { ("hide", "unticked") };
    html! {
        .toolbar.first {
            span.muted { (entries.iter().filter(|entry| entry.is_plotted).count()) " of " (count(entries.len(), "run")) }
            @for name in ["status", "tag"] {
                @if let Some(value) = query.get(name) { a.tag href=(query.with(name, "")) title={ "Any " (name) } { (value) " ×" } }
            }
            .actions { a href=(plain.with("only", "")) { "All" } a href=(plain.with("only", "1")) { "None" } }
        }
        ul.card.scrolls id="picker-runs" { @for entry in entries {
            @let (key, status) = (parts::encoded(entry.name), entry.run.overview.shown_status());
            li class={ "color" (entry.color) } id={ "run-" (key) } data-run=(key) {
                input type="checkbox" name=(name) value=(key) checked[entry.is_plotted] data-address=(address)
                    aria-label={ "Plot " (entry.name) };
                a.row.clipped href=(to_run(entry.name)) title=(entry.name) { (entry.name) }
                @if status != "finished" { small { (parts::status(&status)) } }
            }
        } }
    }
}

fn label(entry: &Entry) -> Markup {
    html! {
        a class={ "plain series color" (entry.color) } href=(to_run(entry.name)) title=(entry.name) data-run=(parts::encoded(entry.name)) {
            span.clipped { (entry.name) }
        }
    }
}

/// Beyond that many runs a colour no longer names one, and pointing at a line does.
fn legend(plotted: &[&Entry]) -> Markup {
    html! { @if plotted.len() <= COLORS { @for entry in plotted { li { (label(entry)) } } } }
}

fn config_diff(query: &Query, plotted: &[&Entry]) -> Markup {
    let shown = &plotted[..plotted.len().min(COMPARED)];
    let mut settings = columns::settings(&Vec::from_iter(shown.iter().map(|entry| entry.run)));
    let (all, differing) = (settings.len(), settings.iter().filter(|spread| spread.differs).count());
    settings.retain(|spread| spread.differs || query.get("config").is_some());
    let choices =
        [("", format!("{} that differ", number(differing as u64))), ("all", format!("all {}", number(all as u64)))];
    html! { @if all > 0 {
        section id="config-diff" {
            .toolbar {
                h2 { "Config" }
                (parts::tabs(query, "config", &choices))
                @if shown.len() < plotted.len() { span.muted { "of the first " (COMPARED) " runs" } }
                @if settings.len() > SETTINGS { span.muted { "the first " (SETTINGS) " are listed" } }
            }
            @if settings.is_empty() { p.muted { "No setting differs." } } @else {
                .card.scrolls id="config-table" { table {
                    thead { tr { th.stays { "Setting" } @for entry in shown { th { (label(entry)) } } } }
                    tbody { @for spread in settings.iter().take(SETTINGS) {
                        @let column = &spread.column;
                        tr {
                            td.stays.wraps.muted[!spread.differs] { (column.label()) }
                            @for entry in shown {
                                @let is_other = spread.differs && column.text(entry.run) != column.text(shown[0].run);
                                td { span.differs[is_other] { (column.cell(entry.run)) } }
                            }
                        }
                    } }
                } }
            }
        }
    } }
}
