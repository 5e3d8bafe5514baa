//! A lineage as two trees, in which each checkpoint comes once. Nothing here recurses: a chain may be 100,000 long.

use std::collections::{BTreeSet, HashMap};

use tensorkeep::{Checkpoint, Id, Lineage};

use super::{Page, Text, display, marks, style};

/// More connected checkpoints of one run than this are summed up.
const LONGEST_STRETCH: usize = 5;
/// Deeper levels are numbered instead of indented.
const DEEPEST_INDENT: usize = 16;

pub fn lineage(page: &mut Page, lineage: &Lineage) {
    let Lineage { checkpoints: subjects, ancestors, descendants, loaded_by, .. } = lineage;
    subjects.iter().for_each(|subject| page.line(describe(subject)));
    if !loaded_by.is_empty() {
        page.line(format!("Loaded by {}.", loaded_by.join(", ")));
    }

    let mut children: HashMap<Id, Vec<Id>> = HashMap::new();
    for child in descendants {
        child.parents.iter().for_each(|parent| children.entry(*parent).or_default().push(child.id));
    }
    let up = Tree::span(subjects, ancestors, |checkpoint| &checkpoint.parents);
    let down = Tree::span(subjects, descendants, |checkpoint| children.get(&checkpoint.id).map_or(&[], Vec::as_slice));
    for (tree, heading, if_empty) in [(up, "Ancestors", "No ancestors."), (down, "Descendants", "No descendants.")] {
        page.line("");
        let roots: Vec<_> = (0..subjects.len()).filter(|&root| !tree.nodes[root].branches.is_empty()).collect();
        if roots.is_empty() {
            page.line(if_empty);
        }
        for root in roots {
            let whose = if subjects.len() > 1 { format!(" of {}", subjects[root].label()) } else { String::new() };
            page.line(Text::styled(format!("{heading}{whose}"), style::HEADING));
            tree.draw(page, root);
        }
    }
}

fn describe(checkpoint: &Checkpoint) -> Text {
    let parts = [
        checkpoint.label().into(),
        Text::styled(checkpoint.versions.join(", "), style::GOOD),
        marks(checkpoint, None),
        Text::styled(display::optional(checkpoint.path.as_ref()), style::FAINT),
    ];
    Text::join(parts.into_iter().filter(|part| part.width() > 0), "  ")
}

/// The subjects come first in `nodes`, and every other hangs from the relative that is nearest to them.
struct Tree<'a> {
    nodes: Vec<Node<'a>>,
}

struct Node<'a> {
    id: Id,
    /// `None` for a parent that the store has no record of.
    checkpoint: Option<&'a Checkpoint>,
    /// The run of the node that it hangs from.
    via: Option<&'a str>,
    /// The other runs that lead to it.
    also_via: BTreeSet<&'a str>,
    branches: Vec<usize>,
}

impl<'a> Node<'a> {
    fn run(&self) -> Option<&'a str> {
        self.checkpoint.map(|checkpoint| checkpoint.run.as_str())
    }
}

/// A line of the tree.
enum Row {
    Node(usize),
    /// Connected nodes of one run.
    Stretch(Vec<usize>),
    /// A node that is picked out of a stretch, so that its branches within the run are told of already.
    Picked(usize),
}

impl<'a> Tree<'a> {
    fn span(
        subjects: &'a [Checkpoint],
        relatives: &'a [Checkpoint],
        next: impl Fn(&'a Checkpoint) -> &'a [Id],
    ) -> Self {
        let records: HashMap<Id, &Checkpoint> = subjects.iter().chain(relatives).map(|one| (one.id, one)).collect();
        let node = |id, via| Node {
            id,
            checkpoint: records.get(&id).copied(),
            via,
            also_via: BTreeSet::new(),
            branches: Vec::new(),
        };
        let mut nodes: Vec<_> = subjects.iter().map(|subject| node(subject.id, None)).collect();
        let mut positions: HashMap<Id, usize> = nodes.iter().enumerate().map(|(at, node)| (node.id, at)).collect();
        for from in 0.. {
            let Some(&Node { checkpoint, .. }) = nodes.get(from) else { break };
            let Some(checkpoint) = checkpoint else { continue };
            let run = checkpoint.run.as_str();
            for &id in next(checkpoint) {
                let to = *positions.entry(id).or_insert(nodes.len());
                if to == nodes.len() {
                    nodes.push(node(id, Some(run)));
                    nodes[from].branches.push(to);
                } else if ![nodes[to].via, nodes[to].run()].contains(&Some(run)) {
                    nodes[to].also_via.insert(run);
                }
            }
        }
        Self { nodes }
    }

    fn draw(&self, page: &mut Page, root: usize) {
        // For each level, the rows that are still to come.
        let mut levels = vec![self.rows_under(&Row::Node(root)).into_iter()];
        while let Some(level) = levels.last_mut() {
            let Some(row) = level.next() else {
                levels.pop();
                continue;
            };
            let fork = if level.len() > 0 { "├─ " } else { "└─ " };
            let above = levels[..levels.len() - 1].iter().take(DEEPEST_INDENT);
            let indent: String = above.map(|level| if level.len() > 0 { "│  " } else { "   " }).collect();
            let depth =
                if levels.len() > DEEPEST_INDENT { format!("[level {}] ", levels.len()) } else { String::new() };
            page.line(Text::styled(indent + fork + &depth, style::FAINT).then(self.text(&row)));
            levels.push(self.rows_under(&row).into_iter());
        }
    }

    fn text(&self, row: &Row) -> Text {
        let node = match row {
            Row::Node(node) | Row::Picked(node) => &self.nodes[*node],
            Row::Stretch(members) => {
                let run = self.nodes[members[0]].run().unwrap_or_default();
                return format!("{} checkpoints of {run}, among them:", members.len()).into();
            }
        };
        let text = node.checkpoint.map_or_else(|| format!("{}  not in this store", node.id.short()).into(), describe);
        match Vec::from_iter(node.also_via.iter().copied()).join(", ") {
            runs if runs.is_empty() => text,
            runs => text.then(Text::styled(format!("  (also via {runs})"), style::FAINT)),
        }
    }

    fn rows_under(&self, row: &Row) -> Vec<Row> {
        match row {
            Row::Node(node) => self.rows(self.nodes[*node].branches.iter().copied()),
            Row::Picked(node) => self.rows(self.branches(*node, false)),
            Row::Stretch(members) => {
                let ends = [members.first(), members.last()];
                let picked = members.iter().filter(|member| ends.contains(&Some(member)) || self.stands_out(**member));
                picked.map(|member| Row::Picked(*member)).collect()
            }
        }
    }

    /// Rows for nodes that hang from the same one, run by run.
    fn rows(&self, siblings: impl Iterator<Item = usize>) -> Vec<Row> {
        let mut by_run: HashMap<Option<&str>, Vec<usize>> = HashMap::new();
        siblings.for_each(|node| by_run.entry(self.nodes[node].run()).or_default().push(node));
        let mut groups: Vec<_> = by_run.into_iter().collect();
        groups.sort_by_key(|(_, group)| group[0]);
        let rows = groups.into_iter().flat_map(|(run, group)| match self.stretch(&group) {
            stretch if run.is_some() && stretch.len() > LONGEST_STRETCH => vec![Row::Stretch(stretch)],
            _ => group.into_iter().map(Row::Node).collect(),
        });
        rows.collect()
    }

    /// These nodes, and all that hang from them without leaving their run.
    fn stretch(&self, starts: &[usize]) -> Vec<usize> {
        let (mut members, mut visited) = (starts.to_vec(), 0);
        while let Some(&member) = members.get(visited) {
            members.extend(self.branches(member, true));
            visited += 1;
        }
        members
    }

    fn branches(&self, node: usize, within_run: bool) -> impl Iterator<Item = usize> {
        let node = &self.nodes[node];
        node.branches.iter().copied().filter(move |&branch| (self.nodes[branch].run() == node.run()) == within_run)
    }

    /// Whether it is worth a line of its own even in a stretch.
    fn stands_out(&self, node: usize) -> bool {
        let is_marked = |checkpoint: &Checkpoint| checkpoint.pinned || !checkpoint.versions.is_empty();
        self.nodes[node].checkpoint.is_some_and(is_marked) || self.branches(node, false).next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use tensorkeep::{Details, State, Store};

    use super::*;

    /// The lines for a checkpoint with 100,000 ancestors in a row, in the runs that `run` gives.
    fn chain(run: impl Fn(u64) -> String) -> Vec<String> {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let first = store.save("run", &State::default(), &mut Vec::<Vec<u8>>::new(), Details::default()).unwrap();
        let id = |step: u64| Id::parse(&format!("{step:032x}")).unwrap();
        let link = |step: u64| {
            let mut link = first.clone();
            (link.id, link.run, link.step) = (id(step), run(step), Some(step));
            link.parents = Vec::from_iter(step.checked_sub(1).map(id));
            link
        };
        let mut long = store.lineage("run").unwrap();
        (long.checkpoints, long.ancestors) = (vec![link(100_000)], (0..100_000).rev().map(link).collect());
        let mut page = Page::default();
        lineage(&mut page, &long);
        anstream::adapter::strip_str(page.as_str()).to_string().lines().map(String::from).collect()
    }

    #[test]
    fn a_long_chain_in_one_run_takes_three_lines() {
        let expected =
            ["└─ 100000 checkpoints of run, among them:", "   ├─ run@99999 (00000000)", "   └─ run@0 (00000000)", ""];
        assert_eq!(chain(|_| "run".into())[3..7], expected);
    }

    #[test]
    fn a_long_chain_of_runs_stays_narrow() {
        let lines = chain(|step| format!("r{step}"));
        assert_eq!(lines[100_002].trim_start(), "└─ [level 100000] r0@0 (00000000)");
        assert!(lines.iter().all(|line| line.chars().count() < 100));
    }
}
