//! Two checkpoints, and what moved between them.

use maud::{Markup, html};
use tensorkeep::{Checkpoint, Diff, Result, SourceName, Store, TensorDiff, ValueDiff, Verdict, display};

use super::heatmap::{self, Scale, moved};
use crate::frame::{Follow, Page};
use crate::parts::{self, count, figure, number, percent};
use crate::query::{self, Query};
use crate::routes::App;
use crate::slow::Outcome;

/// How many parts get a tab, and how many plain values are listed.
const PARTS: usize = 8;
const VALUES: usize = 50;

pub fn page(app: &App, query: &Query) -> Result<Page> {
    // Ticks in a run's list come newest first.
    let (a, b) = (query.get("a").or(query.all("pick").skip(1).last()), query.get("b").or(query.get("pick")));
    let found = [a, b].map(|reference| reference.map(|reference| app.store.get_held(reference.trim())));
    let head = html! {
        .heading {
            h1 { "Compare" }
            form.pair.actions {
                input name="a" value=[a] placeholder="gpt2@best" aria-label="The ref to compare from" required;
                span.muted aria-hidden="true" { "→" }
                input name="b" value=[b] placeholder="gpt2@latest" aria-label="The ref to compare with it" required;
                button.primary { "Compare" }
            }
        }
    };
    let page = |body| Page::new("Compare", "Compare", body).following(Follow::Never);
    let (a, b) = match found {
        [Some(Ok(a)), Some(Ok(b))] => (a, b),
        [Some(Err(error)), _] | [_, Some(Err(error))] => return Ok(Page::of_error(&error).headed(head)),
        _ => {
            let advice = "Give two refs, such as `gpt2@1200` or `chat:prod`, or tick two checkpoints on a run's page.";
            return Ok(page(parts::empty("See which layers moved, and how far", advice, "")).headed(head));
        }
    };
    let ids = (a.id, b.id);
    let work = move |store: &Store| {
        let open = |id: tensorkeep::Id| store.open_source(SourceName::Ref(id.to_string()));
        open(ids.0)?.diff(&open(ids.1)?)
    };
    let page = match app.comparisons.get(ids, &app.store, |_| true, work) {
        Ok(Outcome::Done(diff)) => page(comparison(query, &a, &b, &diff)),
        Ok(Outcome::Working(done)) => Page::working("Compare", "Reading the tensors that differ", done),
        Err(error) => Page::of_error(&error),
    };
    Ok(page.headed(head))
}

/// Such as `model` or `optimizer`, whose numbers have little to do with each other.
fn part_of(tensor: &TensorDiff) -> &str {
    tensor.path.split_once('/').map_or("", |(part, _)| part)
}

fn comparison(query: &Query, a: &Checkpoint, b: &Checkpoint, diff: &Diff) -> Markup {
    let mut names: Vec<&str> = Vec::new();
    for name in diff.tensors.iter().map(part_of) {
        if names.len() <= PARTS && !names.contains(&name) {
            names.push(name);
        }
    }
    let is_split = (2..=PARTS).contains(&names.len()) && !names.contains(&"");
    let part = query.get("part").filter(|part| names.contains(part)).or(names.first().copied()).filter(|_| is_split);
    let tensors: Vec<_> =
        diff.tensors.iter().filter(|tensor| part.is_none_or(|part| part == part_of(tensor))).collect();
    let with = |verdicts: &[Verdict]| tensors.iter().filter(|tensor| verdicts.contains(&tensor.verdict)).count();
    let side = |label, checkpoint: &Checkpoint| {
        figure(label, parts::checkpoint_link(checkpoint), display::metrics(&checkpoint.metrics))
    };
    let within = display::optional(part.map(|part| format!(" in {}", display::brief(part))));
    let scale = Scale::of(&tensors);
    html! {
        dl.figures {
            (side("From", a))
            (side("To", b))
            (figure(&format!("Changed tensors{within}"), number(with(&[Verdict::Changed]) as u64), format!(
                "{} identical, {} added, removed or reshaped",
                number(with(&[Verdict::Identical]) as u64),
                number(with(&[Verdict::Added, Verdict::Removed, Verdict::Reshaped]) as u64),
            )))
        }
        .toolbar {
            h2 { "What moved" }
            @if is_split { (parts::tabs(query, "part", &Vec::from_iter(names.iter().map(|name| (*name, display::brief(name)))))) }
            .actions { a.button href=(query::to_comparison(b.id, a.id)) { "Swap" } }
        }
        @if tensors.is_empty() { (parts::empty("No tensors", "Neither checkpoint holds one.", "")) }
        @else { (heatmap::picture(&tensors, &scale)) (table(query, tensors, &scale)) }
        @if !diff.values.is_empty() { (values("Other values that differ", &diff.values)) }
        @if !diff.config.is_empty() { (values("Settings that differ", &diff.config)) }
    }
}

fn table(query: &Query, mut tensors: Vec<&TensorDiff>, scale: &Scale) -> Markup {
    tensors.retain(|tensor| tensor.verdict != Verdict::Identical);
    if query.get("order").is_none() {
        tensors.sort_by(|a, b| heatmap::weight(b).total_cmp(&heatmap::weight(a)));
    }
    let furthest = tensors.iter().filter_map(|tensor| moved(tensor)).fold(0.0, f64::max);
    let (rows, pager) = parts::paged(query, &tensors);
    html! { @if !rows.is_empty() {
        section {
            .toolbar {
                h2 { (count(tensors.len(), "tensor")) }
                (parts::tabs(query, "order", &[("", "furthest first".into()), ("tree", "in order".into())]))
            }
            .card.scrolls { table {
                thead { tr { th { "Tensor" } th { "Type" } th.number { "Max abs" } th.number { "Relative" } th.lane {} } }
                tbody { @for tensor in rows { tr {
                    td.wraps {
                        (parts::path(&tensor.path))
                        @if tensor.verdict != Verdict::Changed { span.badge.warm { (tensor.verdict) } }
                        @if let Some(distance) = tensor.distance.as_ref().filter(|distance| distance.non_finite > 0) {
                            span.badge.bad { (number(distance.non_finite)) " NaN or infinite" }
                        }
                    }
                    td.muted { code { (tensor.types()) } }
                    td.number { (display::optional(tensor.distance.as_ref().map(|distance| display::rounded(distance.max_abs)))) }
                    td.number { (display::optional(moved(tensor).map(display::rounded))) }
                    td.lane { @if let Some(relative) = moved(tensor) {
                        svg width="100%" height="8" aria-hidden="true" {
                            rect.(scale.class(tensor)) width=(percent(relative, furthest)) height="8" rx="2" {}
                        }
                    } }
                } } }
            } }
            (pager)
        }
    } }
}

fn values(heading: &str, values: &[ValueDiff]) -> Markup {
    let cell = |value: &Option<String>| {
        html! { td.wraps { @if let Some(value) = value { code { (display::brief(value)) } } @else { span.muted { "absent" } } } }
    };
    html! {
        section {
            .toolbar {
                h2 { (heading) }
                @if values.len() > VALUES { span.muted { "the first " (VALUES) " of " (number(values.len() as u64)) } }
            }
            .card.scrolls { table {
                thead { tr { th { "Value" } th { "From" } th { "To" } } }
                tbody { @for value in values.iter().take(VALUES) {
                    tr { td.wraps { code { (value.path) } } (cell(&value.before)) (cell(&value.after)) }
                } }
            } }
        }
    }
}
