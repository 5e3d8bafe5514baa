//! One checkpoint from many ranks: each writes its packs and reports a [`WriteResult`], and one commits them all.

mod commit;
mod communicator;
mod join;
mod layout;
mod plan;
mod replicas;
mod writer;

pub(crate) use commit::{commit_parts, different_stores};
pub(crate) use communicator::agree;
pub use communicator::{Communicator, from_leader};
pub use plan::{Sharding, WritePlan};
pub use writer::{RankWriter, WriteResult};

use crate::tree::{State, Tagged, Value};

/// The tag of a value that differs by rank. It holds one rank's value in a [`WritePlan`], and a list once stored.
pub const PER_RANK: &str = "per_rank";

impl State {
    /// The number of ranks that saved its per-rank values, or 1 if it has none.
    pub fn ranks(&self) -> usize {
        let mut count = 1;
        for root in [&self.tree, &self.resume] {
            root.for_each_common(&mut |value| match value {
                Value::Tagged(tagged) if value.is_per_rank() => count = tagged.value.parts().len(),
                _ => {}
            });
        }
        count
    }
}

impl Value {
    /// This value, with each per-rank value in it replaced by that of `rank`.
    #[must_use]
    pub fn of_rank(&self, rank: usize) -> Self {
        let all = |items: &[Self]| items.iter().map(|item| item.of_rank(rank)).collect();
        match self {
            Self::List(items) => Self::List(all(items)),
            Self::Tuple(items) => Self::Tuple(all(items)),
            Self::Dict(entries) => {
                Self::Dict(entries.iter().map(|(key, value)| (key.of_rank(rank), value.of_rank(rank))).collect())
            }
            Self::Tagged(tagged) => match &tagged.value {
                Self::List(of_each) if tagged.tag == PER_RANK && rank < of_each.len() => of_each[rank].clone(),
                value => Self::Tagged(Box::new(Tagged {
                    tag: tagged.tag.clone(),
                    value: value.of_rank(rank),
                    attrs: tagged.attrs.iter().map(|(name, value)| (name.clone(), value.of_rank(rank))).collect(),
                })),
            },
            leaf => leaf.clone(),
        }
    }

    fn is_per_rank(&self) -> bool {
        matches!(self, Self::Tagged(tagged) if tagged.tag == PER_RANK)
    }

    /// Calls `visit` with this value and all in it, but does not look into those that are per rank.
    fn for_each_common<'a>(&'a self, visit: &mut dyn FnMut(&'a Self)) {
        visit(self);
        if !self.is_per_rank() {
            self.parts().into_iter().for_each(|part| part.for_each_common(visit));
        }
    }
}
