//! Merges the ranks' trees into one state. Tensors are matched by their paths in the tree.

use std::collections::HashMap;

use super::WriteResult;
use crate::tree::{State, Tagged, Tensor, Value};
use crate::util::error::{Error, Result};

/// The tag of a value that occurs several times in a tree, and the attribute that identifies it.
const SHARED: (&str, &str) = ("shared", "id");

/// Returns the whole state, and for each rank the index in that state of each of its tensors.
pub(super) fn join(parts: &[WriteResult]) -> Result<(State, Vec<Vec<Option<usize>>>)> {
    let (mut state, mut indexes, mut per_rank) = (State::default(), Vec::new(), 0);
    for (rank, part) in parts.iter().enumerate() {
        let theirs = part.tensors.iter().map(|(dtype, shape)| Tensor::new(*dtype, shape.clone()));
        let theirs =
            State { tree: part.tree.clone(), resume: part.resume.clone(), tensors: theirs.collect::<Result<_>>()? };
        theirs.check()?;
        let State { tree, resume, tensors } = &mut state;
        let (index, shared) = (vec![None; theirs.tensors.len()], HashMap::new());
        let mut joiner =
            Joiner { rank, theirs: &theirs, tensors, index, shared, adds: false, unites: part.is_partial, per_rank: 0 };
        if rank == 0 {
            (*tree, *resume) = (joiner.import(&theirs.tree, false), joiner.import(&theirs.resume, false));
            per_rank = joiner.per_rank;
        } else {
            // Per-rank values may refer to common ones, so the first pass only matches, and the second adds.
            for adds in [false, true] {
                joiner.adds = adds;
                joiner.join(tree, &theirs.tree)?;
                joiner.join(resume, &theirs.resume)?;
            }
            joiner.check_nothing_is_left(per_rank)?;
        }
        indexes.push(joiner.index);
    }
    Ok((state, indexes))
}

struct Joiner<'a> {
    rank: usize,
    theirs: &'a State,
    tensors: &'a mut Vec<Tensor>,
    /// Where each of their tensors is among `tensors`.
    index: Vec<Option<usize>>,
    /// Our id for each of their shared values.
    shared: HashMap<i64, i64>,
    /// Whether this is the second pass, which adds their values to ours.
    adds: bool,
    /// Whether their tree is partial, so that entries that ours lacks are added too.
    unites: bool,
    /// How many of their per-rank values have been merged.
    per_rank: usize,
}

impl Joiner<'_> {
    fn join(&mut self, ours: &mut Value, theirs: &Value) -> Result<()> {
        let unites = self.adds && self.unites;
        match (ours, theirs) {
            (Value::Tensor(ours), Value::Tensor(theirs)) => self.pair(*ours, *theirs)?,
            (ours @ Value::None, _) if unites => *ours = self.import(theirs, false),
            (Value::List(ours), Value::List(theirs)) | (Value::Tuple(ours), Value::Tuple(theirs)) => {
                if unites && ours.len() < theirs.len() {
                    ours.resize(theirs.len(), Value::None);
                }
                ours.iter_mut().zip(theirs).try_for_each(|(ours, theirs)| self.join(ours, theirs))?;
            }
            (Value::Dict(ours), Value::Dict(theirs)) => self.join_dicts(ours, theirs)?,
            (Value::Tagged(ours), Value::Tagged(tagged)) if ours.tag == tagged.tag => match &mut ours.value {
                Value::List(of_each) if theirs.is_per_rank() => {
                    if self.adds {
                        of_each.push(self.import(&tagged.value, true));
                        self.per_rank += 1;
                    }
                }
                _ => self.join_tagged(ours, tagged)?,
            },
            _ => {}
        }
        Ok(())
    }

    fn join_tagged(&mut self, ours: &mut Tagged, theirs: &Tagged) -> Result<()> {
        self.shared.extend(shared_id(theirs).zip(shared_id(ours)));
        for (name, ours) in &mut ours.attrs {
            if let Some(theirs) = theirs.attrs.get(name) {
                self.join(ours, theirs)?;
            }
        }
        self.join(&mut ours.value, &theirs.value)
    }

    fn join_dicts(&mut self, ours: &mut Vec<(Value, Value)>, theirs: &[(Value, Value)]) -> Result<()> {
        let mut positions: Option<HashMap<String, usize>> = None;
        for (position, (key, value)) in theirs.iter().enumerate() {
            // A key that holds a tensor can be matched only by its position.
            let found = match ours.get(position) {
                Some((own, _)) if own == key || !key.tensors().is_empty() => Some(position),
                _ => {
                    let all =
                        || ours.iter().enumerate().map(|(position, (key, _))| (key.to_string(), position)).collect();
                    positions.get_or_insert_with(all).get(&key.to_string()).copied()
                }
            };
            match found {
                Some(found) => {
                    let (own_key, own_value) = &mut ours[found];
                    self.join(own_key, key)?;
                    self.join(own_value, value)?;
                }
                None if self.adds && self.unites => ours.push((self.import(key, false), self.import(value, false))),
                None => {}
            }
        }
        Ok(())
    }

    fn pair(&mut self, ours: usize, theirs: usize) -> Result<()> {
        let (own, other) = (&self.tensors[ours], &self.theirs.tensors[theirs]);
        let fault = match *self.index[theirs].get_or_insert(ours) == ours {
            true if own == other => return Ok(()),
            true => {
                let show = |tensor: &Tensor| format!("{} {:?}", tensor.dtype().name(), tensor.shape());
                format!("is {} on rank {}, but {} on an earlier one", show(other), self.rank, show(own))
            }
            false => format!("is tied to another tensor on rank {}, but not on an earlier one", self.rank),
        };
        Err(ranks_differ(format!("{} {fault}", self.theirs.tensor_paths()[theirs])))
    }

    /// Copies their value, with our tensor indexes and ids. A per-rank tag within a per-rank value is dropped.
    fn import(&mut self, theirs: &Value, is_per_rank: bool) -> Value {
        let mut import = |value: &Value| self.import(value, is_per_rank);
        match theirs {
            Value::List(items) => Value::List(items.iter().map(import).collect()),
            Value::Tuple(items) => Value::Tuple(items.iter().map(import).collect()),
            Value::Dict(entries) => {
                Value::Dict(entries.iter().map(|(key, value)| (import(key), import(value))).collect())
            }
            Value::Tensor(tensor) => Value::Tensor(*self.index[*tensor].get_or_insert_with(|| {
                self.tensors.push(self.theirs.tensors[*tensor].clone());
                self.tensors.len() - 1
            })),
            Value::Tagged(tagged) if theirs.is_per_rank() && is_per_rank => import(&tagged.value),
            Value::Tagged(tagged) => {
                let attrs = tagged.attrs.iter().map(|(name, value)| (name.clone(), import(value))).collect();
                let mut value = self.import(&tagged.value, is_per_rank || theirs.is_per_rank());
                if theirs.is_per_rank() {
                    (value, self.per_rank) = (Value::List(vec![value]), self.per_rank + 1);
                }
                let mut ours = Tagged { tag: tagged.tag.clone(), value, attrs };
                if let Some(id) = shared_id(tagged) {
                    // Each rank numbers its ids from 0, so the rank is added to keep them distinct.
                    let id = self.shared.get(&id).copied().unwrap_or(id.wrapping_add((self.rank as i64) << 32));
                    ours.attrs.insert(SHARED.1.into(), Value::Int(id));
                }
                Value::Tagged(Box::new(ours))
            }
            leaf => leaf.clone(),
        }
    }

    fn check_nothing_is_left(&self, expected: usize) -> Result<()> {
        let (mut per_rank, mut left) = (0, None);
        for root in [&self.theirs.tree, &self.theirs.resume] {
            root.for_each_common(&mut |value| match value {
                Value::Tensor(tensor) if self.index[*tensor].is_none() => left = left.or(Some(*tensor)),
                _ => per_rank += usize::from(value.is_per_rank()),
            });
        }
        match left {
            Some(tensor) => Err(ranks_differ(format!(
                "rank {} has {}, but rank 0 has not",
                self.rank,
                self.theirs.tensor_paths()[tensor]
            ))),
            None if per_rank == expected && self.per_rank == expected => Ok(()),
            None => Err(Error::invalid(format!(
                "ranks 0 and {} registered different objects with per_rank=True",
                self.rank
            ))
            .hint("register the same objects on every rank, in the same way")),
        }
    }
}

fn shared_id(tagged: &Tagged) -> Option<i64> {
    match tagged.attrs.get(SHARED.1) {
        Some(Value::Int(id)) if tagged.tag == SHARED.0 => Some(*id),
        _ => None,
    }
}

pub(super) fn ranks_differ(fault: String) -> Error {
    Error::invalid(format!("cannot save: {fault}"))
        .hint("every rank must hold the same state, whole or as a DTensor; register any other with per_rank=True")
}
