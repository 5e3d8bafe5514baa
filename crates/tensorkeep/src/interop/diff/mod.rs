//! Compares two states, path by path.

mod distance;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use distance::Distance;
use distance::Tally;
use serde::Serialize;

use super::export::OWN_ENTRY;
use super::reader::Reader;
use super::source::OpenedSource;
use crate::schema::record::Config;
use crate::tree::{State, Target, Tensor, Value};
use crate::util::error::Result;
use crate::util::file_names;
use crate::util::parallel::Task;
use crate::util::watch::Unwatched;

/// How many elements of each tensor are in memory at a time.
const WINDOW: u64 = 2 << 20;

/// How one state differs from another.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// Every tensor of either, under each of its paths.
    pub tensors: Vec<TensorDiff>,
    /// The other values, where they differ.
    pub values: Vec<ValueDiff>,
    /// The settings of their runs, where they differ. Files outside a store have none to compare.
    pub config: Vec<ValueDiff>,
}

/// What became of a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It is only in the second state.
    Added,
    /// It is only in the first.
    Removed,
    /// Its shape differs.
    Reshaped,
    /// Its dtype or its bytes differ.
    Changed,
    /// Nothing differs.
    Identical,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The tensors that two states have at one path.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// Joined with `/`.
    pub path: String,
    /// What became of it.
    pub verdict: Verdict,
    /// In the first state.
    pub before: Option<Tensor>,
    /// In the second.
    pub after: Option<Tensor>,
    /// How far a changed one moved, if its dtypes are numbers that can be compared.
    pub distance: Option<Distance>,
}

impl TensorDiff {
    /// Its dtype and shape, or both of them if they differ: `float32 [3] → float16 [3]`.
    pub fn types(&self) -> String {
        let describe = |tensor: &Tensor| format!("{} {:?}", tensor.dtype().name(), tensor.shape());
        let mut types: Vec<_> = self.before.iter().chain(&self.after).map(describe).collect();
        types.dedup();
        types.join(" → ")
    }
}

/// The plain values that two states have at one path, spelled as Python would.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ValueDiff {
    /// Joined with `/`.
    pub path: String,
    /// In the first state.
    pub before: Option<String>,
    /// In the second.
    pub after: Option<String>,
}

impl OpenedSource {
    /// How `after` differs from this. Tensors are streamed, and not read at all where the store knows them to be equal.
    pub fn diff(&self, after: &OpenedSource) -> Result<Diff> {
        let digest = |opened: &OpenedSource| opened.checkpoint()?.digest;
        let same_files = digest(self).is_some() && digest(self) == digest(after);
        let (a, b) = (self.reader()?.watched(Arc::new(Unwatched)), after.reader()?.watched(Arc::new(Unwatched)));
        let (left, right) = (Leaves::of(a.state()), Leaves::of(b.state()));
        let pairs = pair_up(left.tensors, right.tensors);
        let total = pairs.iter().filter_map(|(_, i, j)| Some(a.state().tensors[j.and(*i)?].size())).sum();
        let task = Task::new(&*self.watcher, "comparing", total);
        let mut tensors = Vec::new();
        for (path, i, j) in pairs {
            let (before, after) = (i.map(|i| a.state().tensors[i].clone()), j.map(|j| b.state().tensors[j].clone()));
            let (verdict, distance) = match (i, j) {
                (None, _) => (Verdict::Added, None),
                (_, None) => (Verdict::Removed, None),
                _ if same_files => (Verdict::Identical, None),
                (Some(i), Some(j)) => compare((&a, i), (&b, j), &task)?,
            };
            tensors.push(TensorDiff { path, verdict, before, after, distance });
        }
        let configs = self.checkpoint().zip(after.checkpoint());
        let config = configs.map(|(a, b)| differing(settings("", &a.config), settings("", &b.config)));
        Ok(Diff { tensors, values: differing(left.values, right.values), config: config.unwrap_or_default() })
    }
}

/// Compares values by their spelling, under which NaN equals itself.
fn differing(before: Vec<(String, String)>, after: Vec<(String, String)>) -> Vec<ValueDiff> {
    let pairs = pair_up(before, after).into_iter().filter(|(_, before, after)| before != after);
    pairs.map(|(path, before, after)| ValueDiff { path, before, after }).collect()
}

/// Each setting under its dotted name, spelled as JSON.
fn settings(prefix: &str, config: &Config) -> Vec<(String, String)> {
    let spell = |(name, value): (&String, &serde_json::Value)| match value.as_object() {
        Some(inner) if !inner.is_empty() => settings(&format!("{prefix}{name}."), inner),
        _ => vec![(format!("{prefix}{name}"), value.to_string())],
    };
    config.iter().flat_map(spell).collect()
}

fn compare((a, i): (&Reader, usize), (b, j): (&Reader, usize), task: &Task) -> Result<(Verdict, Option<Distance>)> {
    let (before, after) = (&a.state().tensors[i], &b.state().tensors[j]);
    if before.shape() != after.shape() {
        return task.advance(before.size()).map(|()| (Verdict::Reshaped, None));
    }
    if before == after && a.chunks(i).is_some_and(|chunks| Some(chunks) == b.chunks(j)) {
        return task.advance(before.size()).map(|()| (Verdict::Identical, None));
    }
    let count = before.size() / before.dtype().size() as u64;
    let (mut tally, mut is_identical) = (Tally::new(before.dtype(), after.dtype()), before == after);
    let (mut old, mut new) = (Vec::new(), Vec::new());
    for start in (0..count).step_by(WINDOW as usize) {
        for (reader, tensor, bytes) in [(a, i, &mut old), (b, j, &mut new)] {
            let width = reader.state().tensors[tensor].dtype().size();
            bytes.resize((count - start).min(WINDOW) as usize * width, 0);
            reader.read(vec![Target { tensor, offset: start * width as u64, bytes }])?;
        }
        is_identical &= old == new;
        tally.iter_mut().for_each(|tally| tally.add(&old, &new));
        task.advance(old.len() as u64)?;
    }
    Ok(if is_identical { (Verdict::Identical, None) } else { (Verdict::Changed, tally.map(Tally::finish)) })
}

#[derive(Default)]
struct Leaves {
    tensors: Vec<(String, usize)>,
    values: Vec<(String, String)>,
    paths: HashSet<String>,
}

impl Leaves {
    fn of(state: &State) -> Self {
        let mut leaves = Self::default();
        let is_of_trainer = state.tree.get(OWN_ENTRY).is_some_and(|own| own.get("token").is_some());
        state.tree.for_each_leaf(&mut |path, leaf| {
            if is_of_trainer && is_internal(path) {
                return;
            }
            // A sparse or quantized tensor is several.
            let tensors = leaf.tensors();
            if tensors.is_empty() {
                let path = leaves.unique(path);
                leaves.values.push((path, spell(leaf)));
            }
            for tensor in tensors {
                let path = leaves.unique(path);
                leaves.tensors.push((path, tensor));
            }
        });
        leaves
    }

    fn unique(&mut self, path: &str) -> String {
        let numbered = (2..).map(|number| format!("{path}#{number}"));
        [path.to_owned()].into_iter().chain(numbered).find(|path| self.paths.insert(path.clone())).unwrap_or_default()
    }
}

/// What the trainer integrations add for themselves, and a trainer's files of random streams and progress.
fn is_internal(path: &str) -> bool {
    path.split_once('/')
        .is_some_and(|(entry, rest)| entry == OWN_ENTRY || (entry == "files" && file_names::is_only_for_training(rest)))
}

/// Sets, complex numbers and the like keep all that they are in their attributes.
fn spell(value: &Value) -> String {
    match value {
        Value::Tagged(tagged) if tagged.value == Value::None && !tagged.attrs.is_empty() => {
            let attrs: Vec<_> = tagged.attrs.iter().map(|(name, value)| format!("{name}={}", spell(value))).collect();
            format!("{}({})", tagged.tag, attrs.join(", "))
        }
        Value::Tagged(tagged) if tagged.tag == "shared" => spell(&tagged.value),
        other => other.to_string(),
    }
}

/// In the order of the first, and then what only the second has.
fn pair_up<T: Clone>(first: Vec<(String, T)>, second: Vec<(String, T)>) -> Vec<(String, Option<T>, Option<T>)> {
    let mut unmatched: HashMap<_, _> = second.iter().cloned().collect();
    let mut pairs: Vec<_> =
        first.into_iter().map(|(path, one)| (path.clone(), Some(one), unmatched.remove(&path))).collect();
    let added = second.into_iter().filter(|(path, _)| unmatched.contains_key(path));
    pairs.extend(added.map(|(path, other)| (path, None, Some(other))));
    pairs
}
