//! The tree of a state.

use maud::{Markup, html};
use tensorkeep::display::{self, Outline};
use tensorkeep::{Checkpoint, State};

use crate::parts::{count, number};
use crate::query::Query;

/// How many rows are made for each top-level part. The search reaches the rest.
const ROWS: usize = 1500;

pub fn section(query: &Query, checkpoint: &Checkpoint, state: &State) -> Markup {
    let mut root = display::outline(state);
    let wanted = query.get("q").map(str::to_lowercase);
    let is_found = wanted.as_ref().is_none_or(|wanted| prune(&mut root, "", wanted));
    let first = root.children.iter().position(|child| totals(child).0 > 0);
    html! {
        section {
            .toolbar {
                h2 { "Tensors and values" }
                form.filter.actions role="search" {
                    input type="hidden" name="ref" value=(checkpoint.id);
                    input type="search" name="q" value=[query.get("q")] placeholder="Search paths" aria-label="Search paths"
                        autocomplete="off";
                }
            }
            .card.tree {
                @if !is_found { p.entry.muted { "No path holds that text." } }
                @else if root.children.is_empty() { (node(&root, false, false, &mut 1)) }
                @else {
                    @for (position, child) in root.children.iter().take(ROWS).enumerate() {
                        @let mut budget = ROWS.min(10 * ROWS / root.children.len());
                        (node(child, Some(position) == first, wanted.is_some(), &mut budget))
                    }
                    (rest(root.left_out + root.children.len().saturating_sub(ROWS)))
                }
            }
        }
    }
}

/// Keeps what has `wanted` in its path, and says whether anything has.
fn prune(node: &mut Outline, path: &str, wanted: &str) -> bool {
    if path.contains(wanted) {
        return true;
    }
    node.left_out = 0;
    node.children.retain_mut(|child| {
        let path = format!("{path}/{}", child.name.to_lowercase());
        prune(child, &path, wanted)
    });
    !node.children.is_empty()
}

/// How many tensors are below it, and their bytes.
fn totals(node: &Outline) -> (usize, u64) {
    let own = node.tensor.map_or((0, 0), |tensor| (1, tensor.size()));
    node.children.iter().map(totals).fold(own, |sum, more| (sum.0 + more.0, sum.1.saturating_add(more.1)))
}

fn node(outline: &Outline, is_open: bool, all_open: bool, budget: &mut usize) -> Markup {
    // How a value is wrapped matters little beside what it is.
    let remarks = outline.remarks.iter().filter(|remark| remark.contains(' ') || remark.starts_with("torch_"));
    let name = html! { span.name { code { (outline.name) } @for remark in remarks { small { (remark) } } } };
    if outline.children.is_empty() {
        return html! {
            .entry {
                (name)
                @if let Some(tensor) = outline.tensor {
                    code.muted { (tensor.dtype().name()) }
                    code.shape { (format!("{:?}", tensor.shape())) }
                    span.size { (display::size(tensor.size())) }
                } @else { code.value { (outline.glimpse.as_deref().unwrap_or_default()) } }
            }
        };
    }
    let shown = outline.children.len().min(*budget);
    *budget -= shown;
    let (tensors, size) = totals(outline);
    html! {
        details open[is_open || all_open] {
            summary.entry { (name) @if tensors > 0 { span.muted.total { (count(tensors, "tensor")) } span.size { (display::size(size)) } } }
            div {
                @for child in &outline.children[..shown] { (node(child, false, all_open, budget)) }
                (rest(outline.left_out + outline.children.len() - shown))
            }
        }
    }
}

fn rest(amount: usize) -> Markup {
    html! { @if amount > 0 { p.entry.muted { "… " (number(amount as u64)) " more" } } }
}
