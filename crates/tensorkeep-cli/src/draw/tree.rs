//! The tree of a state: every tensor, and a glimpse of everything else.

use tensorkeep::{State, Value};

use super::Column::{Left, Right};
use super::display::{self, Outline};
use super::{Page, Table, Text, style};

pub fn tree(page: &mut Page, state: &State) {
    let mut table = Table::new([Left(""), Left(""), Left(""), Right(""), Left("")]);
    rows(&mut table, &display::outline(state), "", "");
    table.draw(page);
    if state.resume != Value::None {
        page.line(Text::styled("It also holds what only resuming needs, such as random streams.", style::FAINT));
    }
}

fn rows(table: &mut Table, node: &Outline, branch: &str, indent: &str) {
    let faint = |text: &str| Text::styled(text, style::FAINT);
    let (name, remarks) = (faint(branch).then(display::brief(&node.name)), node.remarks.join(", "));
    match (node.tensor, &node.glimpse) {
        (Some(tensor), _) => {
            let (shape, size) = (format!("{:?}", tensor.shape()), display::size(tensor.size()));
            table.row([name, tensor.dtype().name().into(), shape.into(), size.into(), faint(&remarks)]);
        }
        (None, Some(glimpse)) if remarks.is_empty() => table.row([name, glimpse.into()]),
        (None, Some(glimpse)) => table.row([name, Text::from(glimpse).then(faint(&format!(" ({remarks})")))]),
        (None, None) => table.row([name, faint(&remarks)]),
    }
    for (position, child) in node.children.iter().enumerate() {
        let is_last = position + 1 == node.children.len() + node.left_out;
        let (branch, below) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        rows(table, child, &format!("{indent}{branch}"), &format!("{indent}{below}"));
    }
    if node.left_out > 0 {
        table.row([faint(&format!("{indent}└─ … {} more", node.left_out))]);
    }
}
