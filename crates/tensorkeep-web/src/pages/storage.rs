//! Where the space goes, and what was saved.

use maud::{Markup, html};
use tensorkeep::{Id, Result, Savings, Store, Usage, display};

use crate::frame::{Follow, Page};
use crate::parts::{self, Sorting, count, figure, number, percent};
use crate::query::{Query, to_run};
use crate::routes::App;
use crate::slow::Outcome;

/// A measurement, which reads something of every file in the store.
pub struct Space {
    revision: Option<Id>,
    usage: Usage,
    savings: Savings,
}

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let head = html! { .heading { h1 { "Storage" } } };
    let revision = app.store.revision()?;
    if revision.is_none() {
        let body = parts::empty("Nothing is stored yet", "The first save makes the store.", "");
        return Ok(Page::new("Storage", "Storage", body).headed(head));
    }
    let measure = move |store: &Store| Ok(Space { revision, usage: store.usage()?, savings: store.savings()? });
    let page = match app.space.get((), &app.store, |space| space.revision == revision, measure)? {
        Outcome::Working(done) => Page::working("Storage", "Measuring the store", done),
        Outcome::Done(space) => {
            let body = html! { (totals(&space)) (by_run(query, &space.usage)) };
            Page::new("Storage", "Storage", body).following(Follow::Never)
        }
    };
    Ok(page.headed(head))
}

fn totals(Space { usage, savings, .. }: &Space) -> Markup {
    let deduplicated = savings.size.saturating_sub(savings.distinct);
    let compressed = savings.distinct.saturating_sub(savings.compressed);
    let rest = usage.stored.saturating_sub(savings.compressed);
    let share = |bytes: u64| format!("{:.1}% of the logical size", 100.0 * bytes as f64 / savings.size.max(1) as f64);
    let widest = savings.size.max(usage.stored) as f64;
    let stage = |label: &str, meaning: &str, class: &str, from: u64, bytes: u64, sign: &str| {
        html! {
            tr {
                td { (label) small { (meaning) } }
                td.lane { svg width="100%" height="20" aria-hidden="true" {
                    rect.(class) x=(percent(from as f64, widest)) width=(percent(bytes as f64, widest)) height="20" rx="3" {}
                } }
                td.number { (sign) (display::size(bytes)) }
            }
        }
    };
    let checkpoints = usage.runs.iter().map(|run| run.checkpoints as usize).sum();
    html! {
        dl.figures {
            (figure("Logical", display::size(savings.size), count(checkpoints, "checkpoint")))
            (figure("Stored", display::size(usage.stored), if savings.size > 0 { share(usage.stored) } else { String::new() }))
            (figure("Deduplication saved", display::size(deduplicated), share(deduplicated)))
            (figure("Compression saved", display::size(compressed), share(compressed)))
        }
        @if savings.unreadable > 0 { .problem { p {
            (count(savings.unreadable as usize, "file")) " could not be read, so deduplication is overstated. "
            (parts::sentence("They are damaged, or were cleaned up meanwhile: `tensorkeep verify` tells."))
        } } }
        section {
            .toolbar { h2 { "From logical to stored" } }
            .card.scrolls { table.stages { tbody {
                (stage("Logical", "every kept checkpoint in full", "logical", 0, savings.size, ""))
                (stage("Deduplication", "equal chunks are stored once", "deduplicated", savings.distinct, deduplicated, "− "))
                (stage("Compression", "without loss", "compressed", savings.compressed, compressed, "− "))
                (stage("Everything else", "curves, records, indexes, and what awaits clean-up", "other", savings.compressed, rest, "+ "))
                (stage("Stored", "all files of the store", "stored", 0, usage.stored, ""))
            } } }
            @if usage.unused > 0 {
                p.muted { (parts::sentence(&format!("No checkpoint uses {}: `tensorkeep gc` frees it.", display::size(usage.unused)))) }
            }
        }
    }
}

fn by_run(query: &Query, usage: &Usage) -> Markup {
    let (sorting, mut runs) = (Sorting::of(query), Vec::from_iter(&usage.runs));
    runs.sort_by(|a, b| {
        let by_name = display::natural_order(&a.run, &b.run);
        let order = match sorting.by {
            "name" => by_name,
            "checkpoints" => a.checkpoints.cmp(&b.checkpoints),
            "stored" => a.stored.cmp(&b.stored),
            "shared" => a.shared.cmp(&b.shared),
            _ => a.size.cmp(&b.size),
        };
        sorting.direct(order).then(by_name)
    });
    let (runs, pager) = parts::paged(query, &runs);
    let widest = usage.runs.iter().map(|run| run.size.max(run.stored)).max().unwrap_or(0) as f64;
    html! { @if !runs.is_empty() {
        section {
            .toolbar {
                h2 { "By run" }
                ul.legend.actions { li { i.swatch.logical {} "logical" } li { i.swatch.stored {} "stored" } }
            }
            .card.scrolls { table {
                thead { tr {
                    (sorting.heading("Run", "name", "stays"))
                    @for (label, by) in [("Checkpoints", "checkpoints"), ("Logical size", ""), ("Stored", "stored"), ("Shared", "shared")] {
                        (sorting.heading(label, by, "number"))
                    }
                    th.lane {}
                } }
                tbody { @for run in runs { tr {
                    td.stays.wraps { a.row href=(to_run(&run.run)) { (run.run) } }
                    td.number { (number(run.checkpoints)) }
                    @for bytes in [run.size, run.stored, run.shared] { td.number { (display::size(bytes)) } }
                    td.lane { svg width="100%" height="14" aria-hidden="true" {
                        rect.logical width=(percent(run.size as f64, widest)) height="6" rx="2" {}
                        rect.stored y="8" width=(percent(run.stored as f64, widest)) height="6" rx="2" {}
                    } }
                } } }
            } }
            p.muted {
                "Stored counts in full each file that a run needs a part of, so it can exceed the logical size. "
                "Shared is how much of that other runs need too."
            }
            (pager)
        }
    } }
}
