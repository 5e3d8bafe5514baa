//! The list of runs.

use std::cmp::Reverse;

use maud::{Markup, html};
use tensorkeep::{Checkpoint, Result, RunOverview, display};

use crate::frame::Page;
use crate::parts::{self, number};
use crate::query::{Query, to_checkpoint, to_run};
use crate::routes::App;

const STATUSES: [&str; 5] = ["running", "lost", "finished", "preempted", "failed"];

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let mut runs = app.store.overview()?;
    let head = html! {
        .heading {
            h1 { "Runs" }
            form.filter role="search" {
                @for name in ["status", "tag", "sort"] {
                    @if let Some(value) = query.get(name) { input type="hidden" name=(name) value=(value); }
                }
                input type="search" name="q" value=[query.get("q")] placeholder="Search names and tags"
                    aria-label="Search names and tags" autocomplete="off";
            }
        }
    };
    if runs.is_empty() {
        let store = parts::python_text(app.store.location());
        let code = format!(
            "with tensorkeep.Checkpointer({store}, \"my-run\", state={{\"model\": model}}, every=100) as ckpt:\n    \
             ckpt.restore()\n    for step in range(ckpt.step + 1, 10_001):\n        train()\n        ckpt.tick(step)"
        );
        let advice = "Save from a training loop, or bring in files with `tensorkeep import`. They appear here at once.";
        return Ok(Page::new("Runs", "Runs", parts::empty("No runs yet", advice, &code)).headed(head));
    }

    let words = query.get("q").unwrap_or_default().to_lowercase();
    runs.retain(|run| {
        let texts = [&run.name].into_iter().chain(&run.tags).map(|text| text.to_lowercase()).collect::<Vec<_>>();
        words.split_whitespace().all(|word| texts.iter().any(|text| text.contains(word)))
            && query.get("tag").is_none_or(|wanted| run.tags.iter().any(|tag| tag == wanted))
    });
    let mut choices = vec![("", format!("all {}", number(runs.len() as u64)))];
    for name in STATUSES {
        let amount = runs.iter().filter(|run| run.shown_status() == name).count() as u64;
        let is_offered = amount > 0 || query.get("status") == Some(name);
        choices.extend(is_offered.then(|| (name, format!("{name} {}", number(amount)))));
    }
    runs.retain(|run| query.get("status").is_none_or(|status| status == run.shown_status()));
    match query.get("sort") {
        Some("name") => {}
        Some("size") => runs.sort_by_key(|run| Reverse(run.size)),
        _ => runs.sort_by_key(|run| Reverse(run.updated)),
    }
    let body = html! {
        .toolbar {
            (parts::tabs(query, "status", &choices))
            @if let Some(tag) = query.get("tag") { a.tag href=(query.with("tag", "")) title="Show all tags" { (tag) " ×" } }
        }
        @if runs.is_empty() {
            .empty { h2 { "No run matches" } p { "Every word must be in a run's name or tags." } a.button href="/" { "All runs" } }
        } @else {
            (table(query, &runs))
        }
    };
    Ok(Page::new("Runs", "Runs", body).headed(head))
}

fn table(query: &Query, runs: &[RunOverview]) -> Markup {
    let (runs, pager) = parts::paged(query, runs);
    let sorting = |label: &str, by: &str, class: &str| {
        let order = if by == "name" { "ascending" } else { "descending" };
        let is_current = query.get("sort").unwrap_or_default() == by;
        html! { th class=(class) aria-sort=[is_current.then_some(order)] { a href=(query.with("sort", by)) { (label) } } }
    };
    html! {
        .card.scrolls { table {
            thead { tr {
                (sorting("Run", "name", "")) th { "Status" } th.number { "Latest step" } th { "Best" }
                th.number { "Checkpoints" } (sorting("Size", "size", "number")) (sorting("Updated", "", "number"))
            } }
            tbody { @for run in runs { (row(query, run)) } }
        } }
        (pager)
    }
}

fn row(query: &Query, run: &RunOverview) -> Markup {
    html! {
        tr {
            td.wraps {
                a.row href=(to_run(&run.name)) { (run.name) }
                @for tag in &run.tags { a.tag href=(query.with("tag", tag)) { (tag) } }
            }
            td { (parts::status(&run.shown_status())) }
            td.number { (latest_step(run)) }
            td {
                @if let Some((metric, value, best)) = best_of(run) {
                    a.plain href=(to_checkpoint(best.id)) { (value) " " span.muted { (metric) } }
                } @else { span.muted { "–" } }
            }
            td.number {
                @if run.damaged > 0 { span.badge.bad { (number(run.damaged)) " damaged" } " " }
                (number(run.checkpoints))
            }
            td.number { (display::size(run.size)) }
            td.number.muted { (parts::time(run.updated)) }
        }
    }
}

pub fn latest_step(run: &RunOverview) -> String {
    run.latest.as_ref().and_then(|latest| latest.step).map_or("–".into(), number)
}

/// The metric that chooses its best, the value of that, and the checkpoint.
pub fn best_of(run: &RunOverview) -> Option<(&str, String, &Checkpoint)> {
    let (metric, best) = (&run.keep.as_ref()?.best.as_ref()?.by, run.best.as_ref()?);
    Some((metric, display::rounded(*best.metrics.get(metric)?), best))
}
