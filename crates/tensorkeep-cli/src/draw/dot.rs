//! A lineage in Graphviz's language, with nothing left out.

use std::collections::HashSet;

use tensorkeep::{Checkpoint, Id, Lineage};

use super::{Page, escape};

/// Arrows lead from a parent to what was made from it.
pub fn dot(page: &mut Page, lineage: &Lineage) {
    let Lineage { checkpoints: subjects, ancestors, descendants, .. } = lineage;
    let mut drawn: HashSet<Id> = HashSet::new();
    let all = ancestors.iter().rev().chain(subjects).chain(descendants);
    let all: Vec<_> = all.filter(|checkpoint| drawn.insert(checkpoint.id)).collect();

    page.line("digraph lineage {");
    page.line("  node [shape=box];");
    for checkpoint in &all {
        let dropped = if checkpoint.held { "" } else { ", style=dashed" };
        let asked_about = if subjects.iter().any(|subject| subject.id == checkpoint.id) { ", penwidth=3" } else { "" };
        page.line(format!("  \"{}\" [label=\"{}\"{dropped}{asked_about}];", checkpoint.id, label(checkpoint)));
    }
    for parent in subjects.iter().chain(ancestors).flat_map(|checkpoint| &checkpoint.parents) {
        if drawn.insert(*parent) {
            page.line(format!("  \"{parent}\" [label=\"{}\\nnot in this store\", style=dotted];", parent.short()));
        }
    }
    for checkpoint in &all {
        for parent in checkpoint.parents.iter().filter(|parent| drawn.contains(parent)) {
            page.line(format!("  \"{parent}\" -> \"{}\";", checkpoint.id));
        }
    }
    page.line("}");
}

fn label(checkpoint: &Checkpoint) -> String {
    let lines = [checkpoint.label()].into_iter().chain(checkpoint.versions.clone()).chain(checkpoint.path.clone());
    // Graphviz reads `\N` and `&lt;` in a label as something else.
    let quote = |line: String| escape(&line).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    lines.map(quote).collect::<Vec<_>>().join("\\n")
}
