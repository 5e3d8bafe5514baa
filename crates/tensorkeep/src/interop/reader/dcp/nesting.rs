//! Builds the nested state that DCP's flat values were taken from.

use std::collections::HashMap;

use crate::tree::Value;

/// How many items of lists may be absent in all. An empty dict leaves no trace, and its place holds `None`.
const MOST_GAPS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Nesting {
    root: Node,
    gaps: usize,
}

#[derive(Default)]
enum Node {
    #[default]
    Absent,
    Leaf(Value),
    List(Vec<Node>),
    /// The entries in order, and the position of each key.
    Dict(Vec<(String, Node)>, HashMap<String, usize>),
}

impl Nesting {
    /// Text leads into a dict, and a number into a list. `None` if the path clashes with an earlier one.
    pub fn insert(&mut self, path: &[Value], value: Value) -> Option<()> {
        let mut node = &mut self.root;
        for step in path {
            if let Node::Absent = node {
                let is_index = matches!(step, Value::Int(_));
                *node = if is_index { Node::List(Vec::new()) } else { Node::Dict(Vec::new(), HashMap::new()) };
            }
            node = match (node, step) {
                (Node::List(items), &Value::Int(index)) => {
                    let index = usize::try_from(index).ok()?;
                    self.gaps = self.gaps.checked_add(index.saturating_sub(items.len())).filter(|&n| n <= MOST_GAPS)?;
                    items.resize_with(items.len().max(index + 1), Node::default);
                    &mut items[index]
                }
                (Node::Dict(entries, positions), Value::Str(key)) => {
                    let position = *positions.entry(key.clone()).or_insert_with(|| {
                        entries.push((key.clone(), Node::Absent));
                        entries.len() - 1
                    });
                    &mut entries[position].1
                }
                _ => return None,
            };
        }
        matches!(node, Node::Absent).then(|| *node = Node::Leaf(value))
    }

    pub fn has(&self, key: &str) -> bool {
        matches!(&self.root, Node::Dict(_, positions) if positions.contains_key(key))
    }

    pub fn finish(self) -> Value {
        match self.root {
            Node::Absent => Value::Dict(Vec::new()),
            root => root.into_value(),
        }
    }
}

impl Node {
    fn into_value(self) -> Value {
        match self {
            Self::Absent => Value::None,
            Self::Leaf(value) => value,
            Self::List(items) => Value::List(items.into_iter().map(Self::into_value).collect()),
            Self::Dict(entries, _) => {
                Value::Dict(entries.into_iter().map(|(key, node)| (Value::Str(key), node.into_value())).collect())
            }
        }
    }
}
