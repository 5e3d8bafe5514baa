//! The nodes of a tree, and the paths that lead to them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::footprint;
use crate::util::error::{Error, ErrorKind, Result};

/// How deeply values may nest.
pub const MAX_DEPTH: usize = 200;

/// A node of a checkpoint's tree.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// Nothing.
    #[default]
    None,
    /// True or false.
    Bool(bool),
    /// An integer. Larger ones are [`Tagged`].
    Int(i64),
    /// A float, with all its bits.
    Float(f64),
    /// Text.
    Str(String),
    /// A few bytes. Many belong in a tensor, where they are compressed and shared.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// A list.
    List(#[serde(deserialize_with = "footprint::items")] Vec<Value>),
    /// A tuple.
    Tuple(#[serde(deserialize_with = "footprint::items")] Vec<Value>),
    /// Keys and values, in order.
    Dict(#[serde(deserialize_with = "footprint::items")] Vec<(Value, Value)>),
    /// The tensor at this index of [`State::tensors`](super::State::tensors).
    Tensor(usize),
    /// A value of some language's or library's own type.
    Tagged(Box<Tagged>),
}

/// A value that the engine carries without knowing its type: a set, a date, a sparse tensor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tagged {
    /// The name of the type.
    pub tag: String,
    /// The closest plain value. Paths lead through it.
    pub value: Value,
    /// Anything else that is needed to rebuild the value. Paths never lead here.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub attrs: BTreeMap<String, Value>,
}

impl Value {
    /// A dict with text for keys.
    pub fn dict<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        Self::Dict(entries.into_iter().map(|(key, value)| (Self::Str(key.into()), value)).collect())
    }

    /// This value without the tags around it.
    pub fn plain(&self) -> &Value {
        match self {
            Self::Tagged(tagged) => tagged.value.plain(),
            plain => plain,
        }
    }

    /// The items of a dict, list or tuple, each with its path component. Other values have none.
    pub fn children(&self) -> Vec<(String, &Value)> {
        match self.plain() {
            Self::List(items) | Self::Tuple(items) => {
                items.iter().enumerate().map(|(i, item)| (i.to_string(), item)).collect()
            }
            Self::Dict(entries) => entries.iter().map(|(key, value)| (key.path_step(), value)).collect(),
            _ => Vec::new(),
        }
    }

    /// The child with this path component.
    pub fn get(&self, step: &str) -> Option<&Value> {
        self.children().into_iter().find(|(name, _)| name == step).map(|(_, child)| child)
    }

    /// Calls `visit` with each value that has no children, and its `/`-joined path.
    pub fn for_each_leaf<'a>(&'a self, visit: &mut dyn FnMut(&str, &'a Value)) {
        fn walk<'a>(value: &'a Value, path: Option<&str>, visit: &mut dyn FnMut(&str, &'a Value)) {
            let children = value.children();
            if children.is_empty() {
                visit(path.unwrap_or_default(), value);
            }
            for (step, child) in children {
                walk(child, Some(&join(path, &step)), visit);
            }
        }
        walk(self, None, visit);
    }

    /// Calls `visit` with the path and index of each tensor. It builds no paths for leaves without tensors.
    pub(super) fn for_each_tensor(&self, path: Option<&str>, visit: &mut dyn FnMut(&str, usize)) {
        match self.plain() {
            Self::List(items) | Self::Tuple(items) if !items.is_empty() => {
                for (i, item) in items.iter().enumerate().filter(|(_, item)| item.holds_tensors()) {
                    item.for_each_tensor(Some(&join(path, &i.to_string())), visit);
                }
            }
            Self::Dict(entries) if !entries.is_empty() => {
                for (key, value) in entries.iter().filter(|(_, value)| value.holds_tensors()) {
                    value.for_each_tensor(Some(&join(path, &key.path_step())), visit);
                }
            }
            _ => self.tensors().into_iter().for_each(|index| visit(path.unwrap_or_default(), index)),
        }
    }

    fn holds_tensors(&self) -> bool {
        matches!(self, Self::Tensor(_)) || self.iter_parts().any(Self::holds_tensors)
    }

    /// The index of every tensor in this value, at any depth.
    pub fn tensors(&self) -> Vec<usize> {
        match self {
            Self::Tensor(index) => vec![*index],
            other => other.iter_parts().flat_map(Self::tensors).collect(),
        }
    }

    pub(crate) fn path_step(&self) -> String {
        match self.plain() {
            Self::Str(text) => text.clone(),
            plain @ (Self::Int(_) | Self::Float(_) | Self::Bool(_)) => plain.to_string(),
            _ => self.to_string(),
        }
    }

    /// Every value directly inside this one, keys and attributes too.
    pub(crate) fn parts(&self) -> Vec<&Value> {
        self.iter_parts().collect()
    }

    pub(super) fn iter_parts(&self) -> Box<dyn Iterator<Item = &Value> + '_> {
        match self {
            Self::List(items) | Self::Tuple(items) => Box::new(items.iter()),
            Self::Dict(entries) => Box::new(entries.iter().flat_map(|(key, value)| [key, value])),
            Self::Tagged(tagged) => Box::new([&tagged.value].into_iter().chain(tagged.attrs.values())),
            _ => Box::new(std::iter::empty()),
        }
    }

    pub(super) fn check(&self, tensors: usize, depth: usize) -> Result<()> {
        match self {
            _ if depth > MAX_DEPTH => {
                Err(Error::new(ErrorKind::Unsupported, format!("values nest more than {MAX_DEPTH} deep")))
            }
            Self::Tensor(index) if *index >= tensors => {
                Err(Error::invalid(format!("the tree names tensor {index}, but there are {tensors}")))
            }
            other => other.iter_parts().try_for_each(|part| part.check(tensors, depth + 1)),
        }
    }
}

pub(super) fn join(path: Option<&str>, step: &str) -> String {
    path.map_or_else(|| step.to_owned(), |path| format!("{path}/{step}"))
}

/// Values are formatted as in Python, since that is what users type in paths.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |items: &[Value]| items.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(truth) => f.write_str(if *truth { "True" } else { "False" }),
            Self::Int(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Str(text) => write!(f, "'{}'", text.escape_debug()),
            Self::Bytes(bytes) => write!(f, "b'{}'", bytes.escape_ascii()),
            Self::List(items) => write!(f, "[{}]", list(items)),
            Self::Tuple(items) => write!(f, "({}{})", list(items), if items.len() == 1 { "," } else { "" }),
            Self::Dict(entries) => {
                let entries: Vec<_> = entries.iter().map(|(key, value)| format!("{key}: {value}")).collect();
                write!(f, "{{{}}}", entries.join(", "))
            }
            Self::Tensor(index) => write!(f, "tensor {index}"),
            Self::Tagged(tagged) if tagged.value == Self::None => f.write_str(&tagged.tag),
            Self::Tagged(tagged) => write!(f, "{}({})", tagged.tag, tagged.value),
        }
    }
}
