//! Checkpoints and their parents as a graph of runs. `graph.js` lays it out.

use std::collections::{BTreeSet, HashMap, HashSet};

use maud::{Markup, html};
use serde_json::json;
use tensorkeep::{Checkpoint, Id, ModelVersion};

use crate::parts::{self, count, number};
use crate::query::{to_checkpoint, to_lineage, to_model, to_run};

const CARDS: usize = 120;
const ROWS: usize = 8;

/// What a graph is about, and so stands out in it.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Store,
    Run(&'a str),
    Checkpoints(&'a [Checkpoint]),
}

/// What a card stands for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner<'a> {
    Run(&'a str),
    /// Files that came from outside, or a parent that the store has no record of.
    Outside(Id),
}

struct Card<'a> {
    owner: Owner<'a>,
    checkpoints: Vec<&'a Checkpoint>,
}

/// A chain may be 100,000 long, so each run is one card, which names only the checkpoints that stand out.
#[derive(Default)]
pub struct Graph<'a> {
    cards: Vec<Card<'a>>,
    positions: HashMap<Owner<'a>, usize>,
    homes: HashMap<Id, usize>,
    /// From a checkpoint to a card that was made from it.
    edges: BTreeSet<(Id, usize)>,
}

impl<'a> Graph<'a> {
    /// Where there are too many, those that come first are drawn.
    pub fn of(checkpoints: impl Iterator<Item = &'a Checkpoint>) -> Self {
        let mut graph = Self::default();
        for checkpoint in checkpoints {
            let is_outside = !checkpoint.is_copied() && checkpoint.parents.is_empty();
            let card = graph.card(if is_outside { Owner::Outside(checkpoint.id) } else { Owner::Run(&checkpoint.run) });
            if graph.homes.insert(checkpoint.id, card).is_none() {
                graph.cards[card].checkpoints.push(checkpoint);
            }
        }
        for card in 0..graph.cards.len() {
            let parents = graph.cards[card].checkpoints.iter().flat_map(|checkpoint| &checkpoint.parents);
            let foreign = parents.filter(|parent| graph.homes.get(parent).is_some_and(|home| *home != card));
            graph.edges.extend(foreign.map(|parent| (*parent, card)));
        }
        graph
    }

    pub fn add_run(&mut self, run: &'a str) {
        self.card(Owner::Run(run));
    }

    pub fn add_load(&mut self, checkpoint: Id, run: &'a str) {
        let card = self.card(Owner::Run(run));
        self.edges.extend((self.homes.get(&checkpoint) != Some(&card)).then_some((checkpoint, card)));
    }

    /// For checkpoints whose every known parent is in the graph: the others are not in the store.
    pub fn add_unknown_parents(&mut self, of: impl Iterator<Item = &'a Checkpoint>) {
        for (child, &parent) in of.flat_map(|child| child.parents.iter().map(move |parent| (child.id, parent))) {
            if !self.homes.contains_key(&parent) {
                let card = self.card(Owner::Outside(parent));
                self.homes.insert(parent, card);
                self.edges.extend(self.homes.get(&child).map(|home| (parent, *home)));
            }
        }
    }

    fn card(&mut self, owner: Owner<'a>) -> usize {
        *self.positions.entry(owner).or_insert_with(|| {
            self.cards.push(Card { owner, checkpoints: Vec::new() });
            self.cards.len() - 1
        })
    }

    pub fn draw(&self, subject: Subject, versions: &[ModelVersion]) -> Markup {
        let mut aliases: HashMap<Id, Vec<String>> = HashMap::new();
        for version in versions {
            let names = version.aliases.iter().map(|alias| format!("{}:{alias}", version.model));
            aliases.entry(version.checkpoint.id).or_default().extend(names);
        }
        let edges = self.edges.iter().filter_map(|&(parent, to)| Some((parent, *self.homes.get(&parent)?, to)));
        let edges: Vec<_> = edges.filter(|&(_, from, to)| from.max(to) < CARDS).collect();
        let sources: HashSet<_> = edges.iter().map(|(parent, ..)| *parent).collect();
        html! {
            .card.viewport tabindex="0" {
                .graph data-edges=(json!(edges)) {
                    @for card in self.cards.iter().take(CARDS) { (card.draw(subject, &sources, &aliases)) }
                }
            }
            @if self.cards.len() > CARDS {
                p.muted { (CARDS) " of " (number(self.cards.len() as u64)) " runs are drawn. " (parts::sentence("`tensorkeep lineage` lists all.")) }
            }
        }
    }
}

impl Card<'_> {
    fn draw(&self, subject: Subject, sources: &HashSet<Id>, aliases: &HashMap<Id, Vec<String>>) -> Markup {
        let is_subject = |checkpoint: &Checkpoint| matches!(subject, Subject::Checkpoints(all) if all.iter().any(|one| one.id == checkpoint.id));
        let is_subject_run = matches!(subject, Subject::Run(run) if self.owner == Owner::Run(run));
        let newest = self.checkpoints.iter().max_by_key(|checkpoint| checkpoint.created).map(|newest| newest.id);
        let rank = |checkpoint: &Checkpoint| {
            let is_marked = checkpoint.pinned || !checkpoint.versions.is_empty();
            [is_subject(checkpoint), sources.contains(&checkpoint.id), is_marked, newest == Some(checkpoint.id)]
        };
        let mut rows: Vec<_> = self.checkpoints.iter().filter(|checkpoint| rank(checkpoint).contains(&true)).collect();
        rows.sort_by_key(|checkpoint| std::cmp::Reverse(rank(checkpoint)));
        rows.truncate(ROWS);
        rows.sort_by_key(|checkpoint| checkpoint.created);
        html! {
            .node.outside[matches!(self.owner, Owner::Outside(_))].current[is_subject_run || rows.iter().any(|row| is_subject(row))] {
                @match self.owner {
                    Owner::Run(run) => a.title href=(to_run(run)) title=(run) { (run) },
                    Owner::Outside(id) if rows.is_empty() => span.title { (id.short()) ": not in this store" },
                    Owner::Outside(_) => span.title { "from outside" },
                }
                @for checkpoint in &rows {
                    .member.current[is_subject(checkpoint)] data-id=(checkpoint.id) {
                        a href=(to_checkpoint(checkpoint.id)) title=[&checkpoint.path] { (within_run(checkpoint)) }
                        (parts::badges(checkpoint, None))
                        @for alias in aliases.get(&checkpoint.id).into_iter().flatten() {
                            a.badge.version.alias href=(to_model(alias)) { (alias) }
                        }
                        a.focus href=(to_lineage(checkpoint.id)) title="Its own lineage"
                            aria-label={ "Lineage of " (checkpoint.label()) } { "◎" }
                    }
                }
                @if self.checkpoints.len() > rows.len() {
                    .member.muted { (count(self.checkpoints.len() - rows.len(), "other checkpoint")) }
                }
            }
        }
    }
}

fn within_run(checkpoint: &Checkpoint) -> String {
    let step = checkpoint.step.map(|step| format!("step {}", number(step)));
    checkpoint.name.clone().or(step).unwrap_or_else(|| checkpoint.id.short())
}
