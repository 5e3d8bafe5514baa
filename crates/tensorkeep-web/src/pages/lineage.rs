//! What was made from what: around one checkpoint or run, or in the whole store.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use maud::{Markup, html};
use tensorkeep::{Result, Run, SourceName, Store};

use super::graph::{Graph, Subject};
use crate::frame::{Follow, Page};
use crate::parts::{self, count};
use crate::query::{Query, to_run};
use crate::routes::App;

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let body = match (query.get("ref"), query.get("run")) {
        (Some(reference), _) => of_checkpoint(&app.store, reference)?,
        (None, Some(run)) => of_run(&app.store, run)?,
        (None, None) => of_store(&app.store)?,
    };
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
            .actions { a.button href="lineage" { "The whole store" } }
        }
        (graph.draw(Subject::Checkpoints(&lineage.checkpoints), &store.versions(None, false)?))
    })
}

/// The runs that it builds on and those that build on it, from whichever checkpoint.
fn of_run(store: &Store, name: &str) -> Result<Markup> {
    store.overview_of(name)?;
    let runs = store.runs()?;
    let links = || runs.iter().flat_map(|run| run.inputs.iter().map(|input| (&*input.run, &*run.name)));
    let (ancestors, descendants) = (reach(name, links().map(|(from, to)| (to, from))), reach(name, links()));
    let by_name: HashMap<_, _> = runs.iter().map(|run| (&*run.name, run)).collect();
    let related =
        [&name].into_iter().chain(&ancestors).chain(&descendants).filter_map(|name| by_name.get(name).copied());
    let mut graph = graph_of(&Vec::from_iter(related));
    graph.add_run(name);
    Ok(html! {
        .heading {
            h1 { "Lineage of " a href=(to_run(name)) { (name) } }
            span.muted { (count(ancestors.len(), "ancestor run")) ", " (count(descendants.len(), "descendant run")) }
            .actions { a.button href="lineage" { "The whole store" } }
        }
        (graph.draw(Subject::Run(name), &store.versions(None, false)?))
    })
}

/// The other runs that `links` lead to, nearest first.
fn reach<'a>(start: &'a str, links: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<&'a str> {
    let mut next: HashMap<_, Vec<_>> = HashMap::new();
    links.for_each(|(from, to)| next.entry(from).or_default().push(to));
    let (mut seen, mut found, mut visited) = (HashSet::from([start]), vec![start], 0);
    while let Some(run) = found.get(visited) {
        found.extend(next.remove(run).into_iter().flatten().filter(|run| seen.insert(run)));
        visited += 1;
    }
    found.split_off(1)
}

fn graph_of<'a>(runs: &[&'a Run]) -> Graph<'a> {
    let mut graph = Graph::of(runs.iter().flat_map(|run| run.inputs.iter().chain(&run.outputs)));
    for run in runs {
        run.inputs.iter().for_each(|input| graph.add_load(input.id, &run.name));
    }
    graph
}

fn of_store(store: &Store) -> Result<Markup> {
    let mut runs = store.runs()?;
    let sources: HashSet<_> = runs.iter().flat_map(|run| &run.inputs).map(|input| input.run.clone()).collect();
    runs.retain(|run| !run.inputs.is_empty() || sources.contains(&run.name));
    runs.sort_by_key(|run| Reverse(run.updated));
    let advice = "When a run starts from another's checkpoint, or loads a tracked file, an arrow joins them here.";
    Ok(html! {
        .heading { h1 { "Lineage" } span.muted { "An arrow leads from a checkpoint to a run that used it." } }
        @if runs.is_empty() { (parts::empty("No run builds on another yet", advice, "ckpt.restore(start_from=\"gpt2@best\")")) }
        @else { (graph_of(&Vec::from_iter(&runs)).draw(Subject::Store, &store.versions(None, false)?)) }
    })
}
