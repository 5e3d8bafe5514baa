//! The tree of a state as people read it: every tensor, and a glimpse of everything else.

use std::collections::HashMap;

use super::{BRIEF, brief, count};
use crate::formats::UNKNOWN;
use crate::tree::{State, Tensor, Value};

/// How many entries to show of a container that holds no tensor: it may be a vocabulary.
const PLAIN_ENTRIES: usize = 20;

/// One line of the tree, with those below it.
#[derive(Debug, Default)]
pub struct Outline<'a> {
    /// The last part of its path.
    pub name: String,
    /// Its tensor, if it is one.
    pub tensor: Option<&'a Tensor>,
    /// Its value as text, perhaps cut short.
    pub glimpse: Option<String>,
    /// Its tags, what it is tied to, or how long a value that was cut short is.
    pub remarks: Vec<String>,
    /// What it holds.
    pub children: Vec<Self>,
    /// How many more children there are.
    pub left_out: usize,
}

/// Returns the root of the outline, whose name is `.`.
pub fn outline(state: &State) -> Outline<'_> {
    Walk { state, path: Vec::new(), first_paths: HashMap::new() }.node(".".into(), &state.tree)
}

struct Walk<'a> {
    state: &'a State,
    /// The path of the current node.
    path: Vec<String>,
    /// The path at which each tensor first occurred. A second occurrence is a tied tensor.
    first_paths: HashMap<usize, String>,
}

impl<'a> Walk<'a> {
    fn node(&mut self, name: String, value: &Value) -> Outline<'a> {
        let mut node = Outline { name, remarks: tags(value), ..Outline::default() };
        if let Value::Tensor(index) = value.plain() {
            match self.first_paths.get(index) {
                Some(first) => node.remarks.push(format!("tied to {first}")),
                None => _ = self.first_paths.insert(*index, self.path.join("/")),
            }
            return Outline { tensor: self.state.tensors.get(*index), ..node };
        }
        let children = value.children();
        let has_tensors = !value.tensors().is_empty();
        if children.is_empty() && is_placeholder(value) {
            return node;
        }
        if children.is_empty() || (!has_tensors && !holds_placeholder(value) && suits_one_line(value, &children)) {
            let whole = value.to_string();
            let glimpse = brief(&whole);
            let length = (glimpse != whole && !children.is_empty()).then(|| count(children.len() as u64, "item"));
            return Outline { glimpse: Some(glimpse), remarks: Vec::from_iter(length), ..node };
        }
        let shown = if has_tensors { children.len() } else { children.len().min(PLAIN_ENTRIES) };
        node.left_out = children.len() - shown;
        for (step, child) in children.into_iter().take(shown) {
            self.path.push(step.clone());
            node.children.push(self.node(step, child));
            self.path.pop();
        }
        node
    }
}

/// The value's tags, outermost first.
fn tags(mut value: &Value) -> Vec<String> {
    let mut tags = Vec::new();
    while let Value::Tagged(tagged) = value {
        tags.push(match tagged.attrs.get("class") {
            Some(Value::Str(class)) if tagged.tag == UNKNOWN => format!("placeholder for {}", brief(class)),
            _ => tagged.tag.clone(),
        });
        value = &tagged.value;
    }
    tags
}

fn is_placeholder(value: &Value) -> bool {
    matches!(value, Value::Tagged(tagged) if tagged.tag == UNKNOWN || is_placeholder(&tagged.value))
}

fn holds_placeholder(value: &Value) -> bool {
    is_placeholder(value) || value.children().into_iter().any(|(_, child)| holds_placeholder(child))
}

/// Whether it is short, or a flat list, whose start says enough.
fn suits_one_line(value: &Value, children: &[(String, &Value)]) -> bool {
    let is_flat = || children.iter().all(|(_, child)| child.children().is_empty());
    (!matches!(value.plain(), Value::Dict(_)) && is_flat()) || value.to_string().chars().count() <= BRIEF
}
