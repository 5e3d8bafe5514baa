//! The tree of a state: every tensor, and a glimpse of everything else.

use std::collections::HashMap;

use tensorkeep::formats::UNKNOWN;
use tensorkeep::{State, Value};

use super::Column::{Left, Right};
use super::{Page, Table, Text, spell, style};

/// How many entries to show of a container that holds no tensor: it may be a vocabulary.
const PLAIN_ENTRIES: usize = 20;

pub fn tree(page: &mut Page, state: &State) {
    let table = Table::new([Left(""), Left(""), Left(""), Right(""), Left("")]);
    let mut drawing = Drawing { state, table, path: Vec::new(), first_paths: HashMap::new() };
    drawing.node(".".into(), "", &state.tree);
    drawing.table.draw(page);
    if state.resume != Value::None {
        page.line(Text::styled("It also holds what only resuming needs, such as random streams.", style::FAINT));
    }
}

struct Drawing<'a> {
    state: &'a State,
    table: Table,
    /// The steps that lead to the node being drawn.
    path: Vec<String>,
    /// Where each tensor was first drawn. To meet it again is to find a tie.
    first_paths: HashMap<usize, String>,
}

impl Drawing<'_> {
    fn node(&mut self, name: Text, indent: &str, value: &Value) {
        if let Value::Tensor(index) = value.plain() {
            return self.tensor(name, *index, tags(value));
        }
        let children = value.children();
        let has_tensors = !value.tensors().is_empty();
        if children.is_empty() && is_placeholder(value) {
            return self.table.row([name, Text::styled(tags(value).join(", "), style::FAINT)]);
        }
        if children.is_empty() || (!has_tensors && !holds_placeholder(value) && suits_one_line(value, &children)) {
            return self.table.row([name, glimpse(value, children.len())]);
        }
        self.table.row([name, Text::styled(tags(value).join(", "), style::FAINT)]);

        let total = children.len();
        let shown = if has_tensors { total } else { total.min(PLAIN_ENTRIES) };
        for (position, (step, child)) in children.into_iter().take(shown).enumerate() {
            let (branch, below) = if position + 1 == total { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let name = Text::styled(format!("{indent}{branch}"), style::FAINT).then(spell::brief(&step));
            self.path.push(step);
            self.node(name, &format!("{indent}{below}"), child);
            self.path.pop();
        }
        if shown < total {
            self.table.row([Text::styled(format!("{indent}└─ … {} more", total - shown), style::FAINT)]);
        }
    }

    fn tensor(&mut self, name: Text, index: usize, mut remarks: Vec<String>) {
        let tensor = &self.state.tensors[index];
        match self.first_paths.get(&index) {
            Some(first) => remarks.push(format!("tied to {first}")),
            None => _ = self.first_paths.insert(index, self.path.join("/")),
        }
        self.table.row([
            name,
            tensor.dtype().name().into(),
            format!("{:?}", tensor.shape()).into(),
            spell::size(tensor.size()).into(),
            Text::styled(remarks.join(", "), style::FAINT),
        ]);
    }
}

/// Outermost first.
fn tags(mut value: &Value) -> Vec<String> {
    let mut tags = Vec::new();
    while let Value::Tagged(tagged) = value {
        tags.push(match tagged.attrs.get("class") {
            Some(Value::Str(class)) if tagged.tag == UNKNOWN => format!("placeholder for {}", spell::brief(class)),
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
    (!matches!(value.plain(), Value::Dict(_)) && is_flat()) || value.to_string().chars().count() <= spell::BRIEF
}

fn glimpse(value: &Value, items: usize) -> Text {
    let whole = value.to_string();
    let brief = spell::brief(&whole);
    if brief == whole || items == 0 {
        return brief.into();
    }
    Text::from(brief).then(Text::styled(format!(" ({})", spell::count(items as u64, "item")), style::FAINT))
}
