//! What was made from what: around one checkpoint, or in the whole store.

use std::cmp::Reverse;
use std::collections::HashSet;

use maud::{Markup, html};
use tensorkeep::{Result, SourceName, Store};

use super::graph::Graph;
use crate::frame::{Follow, Page};
use crate::parts::{self, count};
use crate::query::Query;
use crate::routes::App;

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let body =
        query.get("ref").map_or_else(|| of_store(&app.store), |reference| of_checkpoint(&app.store, reference))?;
    // A graph that rearranges itself while it is read helps nobody.
    Ok(Page::new("Lineage", "Lineage", body).with_scripts(&["vendor/dagre.js", "graph.js"]).following(Follow::Never))
}

fn of_checkpoint(store: &Store, reference: &str) -> Result<Markup> {
    let lineage = store.lineage(SourceName::Ref(reference.into()))?;
    let upwards = || lineage.checkpoints.iter().chain(&lineage.ancestors);
    let mut graph = Graph::of(upwards().chain(&lineage.descendants));
    graph.add_unknown_parents(upwards());
    for subject in &lineage.checkpoints {
        lineage.loaded_by.iter().for_each(|run| graph.add_load(subject.id, run));
    }
    Ok(html! {
        .heading {
            h1 { "Lineage of " @for subject in &lineage.checkpoints { (parts::checkpoint_link(subject)) } }
            span.muted { (count(lineage.ancestors.len(), "ancestor")) ", " (count(lineage.descendants.len(), "descendant")) }
            .actions { a.button href="/lineage" { "The whole store" } }
        }
        (graph.draw(&lineage.checkpoints))
    })
}

fn of_store(store: &Store) -> Result<Markup> {
    let mut runs = store.runs()?;
    let sources: HashSet<_> = runs.iter().flat_map(|run| &run.inputs).map(|input| input.run.clone()).collect();
    runs.retain(|run| !run.inputs.is_empty() || sources.contains(&run.name));
    runs.sort_by_key(|run| Reverse(run.updated));
    let mut graph = Graph::of(runs.iter().flat_map(|run| run.inputs.iter().chain(&run.outputs)));
    for run in &runs {
        run.inputs.iter().for_each(|input| graph.add_load(input.id, &run.name));
    }
    let advice = "When a run starts from another's checkpoint, or loads a tracked file, an arrow joins them here.";
    Ok(html! {
        .heading { h1 { "Lineage" } span.muted { "An arrow leads from a checkpoint to a run that used it." } }
        @if runs.is_empty() { (parts::empty("No run builds on another yet", advice, "ckpt.restore(start_from=\"gpt2@best\")")) }
        @else { (graph.draw(&[])) }
    })
}
