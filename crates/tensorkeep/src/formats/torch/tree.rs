//! Turns a pickle's graph into a tree. Whatever no other module knows becomes a placeholder here.

use std::collections::{HashMap, HashSet};

use super::storage::Storages;
use crate::formats::contents::{Blob, Contents};
use crate::formats::limits::{self, Limit};
use crate::formats::nodes::{UNKNOWN, placeholder, tagged, text};
use crate::formats::pickle::{Call, Id, Node, Object, Pickle};
use crate::tree::Value;
use crate::util::error::{Error, Result};

/// About how much memory a plain value and a tagged one take.
const VALUE_COST: usize = size_of::<Value>();
const TAGGED_COST: usize = 768;

/// The class of the placeholder that stands where an object holds itself.
const CYCLE: &str = "cycle";

/// Leaves a function that returns `Result<Option<_>>` with `None`: the object is not of the form that is known.
macro_rules! known {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}
pub(super) use known;

pub(super) struct Builder {
    pub contents: Contents,
    pub storages: Storages,
    /// The blob made of each string of bytes that holds an array.
    pub inline_blobs: HashMap<Id, usize>,
    /// How many places hold a tensor so far.
    pub tensor_places: usize,
    /// The objects around the current one.
    entered: Vec<Id>,
    /// Unknown objects that are part of a cycle. Each is spelled out only once, or a web of them would never end.
    cyclic: HashSet<Id>,
    /// The outermost place in `entered` that the current object leads back to.
    leads_back_to: usize,
    spent: u64,
    budget: Limit,
}

pub(super) fn describe(pickle: &Pickle, blobs: Vec<Blob>, storages: Storages) -> Result<Contents> {
    let mut builder = Builder {
        contents: Contents::default(),
        storages,
        inline_blobs: HashMap::new(),
        tensor_places: 0,
        entered: Vec::new(),
        cyclic: HashSet::new(),
        leads_back_to: usize::MAX,
        spent: 0,
        budget: limits::tree(pickle.size),
    };
    builder.contents.blobs = blobs;
    builder.contents.state.tree = builder.value(pickle.root())?;
    Ok(builder.contents)
}

impl Builder {
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes as u64;
        self.budget.check(self.spent)
    }

    pub fn value(&mut self, node: Node) -> Result<Value> {
        self.spend(VALUE_COST)?;
        Ok(match node.object() {
            Object::None => Value::None,
            Object::Bool(truth) => Value::Bool(*truth),
            Object::Int(number) => Value::Int(*number),
            Object::Float(number) => Value::Float(*number),
            Object::BigInt(digits) => {
                self.spend(TAGGED_COST + digits.len()).map(|()| tagged("int", text(digits), []))?
            }
            Object::Str(data) | Object::OldStr(data) | Object::Bytes(data) | Object::ByteArray(data) => {
                self.spend(data.len())?;
                string(node.object(), data.clone())
            }
            Object::Global(name) => self.spend(TAGGED_COST + name.len()).map(|()| super::tensors::constant(name))?,
            _ => self.enter(node)?,
        })
    }

    fn enter(&mut self, node: Node) -> Result<Value> {
        let position = self.entered.iter().position(|&id| id == node.id);
        if position.is_some() || self.cyclic.contains(&node.id) {
            self.leads_back_to = self.leads_back_to.min(position.unwrap_or(usize::MAX));
            return self.spend(TAGGED_COST).map(|()| placeholder(CYCLE, Vec::new(), Value::None));
        }
        let depth = self.entered.len();
        limits::NESTING.check(depth as u64)?;
        self.entered.push(node.id);
        let outer = std::mem::replace(&mut self.leads_back_to, usize::MAX);
        let value = self.compound(node)?;
        if self.leads_back_to < depth && is_placeholder(&value) {
            self.cyclic.insert(node.id);
        }
        self.leads_back_to = self.leads_back_to.min(outer);
        self.entered.pop();
        Ok(value)
    }

    fn compound(&mut self, node: Node) -> Result<Value> {
        match node.object() {
            Object::List(items) => self.values(node, items).map(Value::List),
            Object::Tuple(items) => self.values(node, items).map(Value::Tuple),
            Object::Dict(entries) => self.dict(node, entries),
            Object::Set(items) => self.set("set", node, items),
            Object::FrozenSet(items) => self.set("frozenset", node, items),
            Object::Call(call) => {
                self.spend(TAGGED_COST)?;
                self.known_call(node, call)?.map_or_else(|| self.unknown(node, call), Ok)
            }
            _ => self.spend(TAGGED_COST).and_then(|()| self.persistent(node)),
        }
    }

    pub fn values(&mut self, node: Node, ids: &[Id]) -> Result<Vec<Value>> {
        ids.iter().map(|&id| self.value(node.to(id))).collect()
    }

    pub fn dict(&mut self, node: Node, entries: &[Id]) -> Result<Value> {
        let (mut dict, mut names) = (Vec::new(), HashSet::new());
        for (position, &[key, value]) in entries.as_chunks().0.iter().enumerate() {
            if let Some(name) = node.to(key).name().filter(|name| !names.insert(*name)) {
                return Err(Error::damaged(format!("a dict in its pickle has the key {name:?} twice")));
            }
            dict.push((as_key(self.value(node.to(key))?, position), self.value(node.to(value))?));
        }
        Ok(Value::Dict(dict))
    }

    pub fn set(&mut self, tag: &str, node: Node, items: &[Id]) -> Result<Value> {
        self.spend(TAGGED_COST)?;
        let items = self.values(node, items)?.into_iter().enumerate().map(|(position, item)| as_key(item, position));
        Ok(tagged(tag, Value::None, [("items", Value::List(items.collect()))]))
    }

    fn known_call(&mut self, node: Node, call: &Call) -> Result<Option<Value>> {
        let name = known!(node.to(call.callable).global().filter(|_| call.keywords.is_none()));
        let args = known!(node.to(call.args).fields());
        match name.split('.').next() {
            Some("collections") => self.collection(name, &args, node, call),
            _ if !call.items.is_empty() || !call.entries.is_empty() => Ok(None),
            Some("numpy") => self.numpy(name, &args, node),
            _ if call.state.is_some() => Ok(None),
            Some("torch") => self.torch(name, &args),
            Some("datetime") => Ok(super::dates::date_or_time(name, &args)),
            _ => self.standard(name, &args, node),
        }
    }

    fn unknown(&mut self, node: Node, call: &Call) -> Result<Value> {
        let (mut class, mut args) = (node.to(call.callable), node.to(call.args).items().unwrap_or_default());
        // Protocol 1 makes objects through a helper, which takes the class, its built-in base and that one's value.
        if let (Some("copyreg._reconstructor"), [real, _base, value]) = (class.global(), args) {
            class = node.to(*real);
            args = if node.to(*value).is_none() { &[] } else { std::slice::from_ref(value) };
        }
        let mut parts = Vec::new();
        let mut add = |builder: &mut Self, name, make: &dyn Fn(&mut Self) -> Result<Value>| {
            let before = builder.tensor_places;
            make(builder).map(|value| parts.push(Part { name, value, has_tensors: builder.tensor_places > before }))
        };
        if !call.entries.is_empty() {
            add(self, "entries", &|builder| builder.dict(node, &call.entries))?;
        }
        if !call.items.is_empty() {
            add(self, "items", &|builder| builder.values(node, &call.items).map(Value::List))?;
        }
        let callable = class.global().is_none().then_some(class.id);
        for (name, id) in [("state", call.state), ("keywords", call.keywords), ("callable", callable)] {
            id.map(|id| add(self, name, &|builder| builder.value(node.to(id)))).transpose()?;
        }
        add(self, "args", &|builder| builder.values(node, args).map(Value::Tuple))?;
        let class = class.global().or_else(|| legacy_class(class)?.global()).unwrap_or("object");
        self.spend(class.len()).map(|()| assemble(class, parts))
    }
}

/// One of the things that an unknown object is made of.
struct Part {
    name: &'static str,
    value: Value,
    has_tensors: bool,
}

/// Paths lead only through a placeholder's value, so that takes its contents or state, and every part with tensors.
fn assemble(class: &str, parts: Vec<Part>) -> Value {
    let (mut reachable, mut attrs) = (Vec::new(), vec![("class", text(class)), ("args", Value::Tuple(Vec::new()))]);
    for (position, Part { name, value, has_tensors }) in parts.into_iter().enumerate() {
        let is_main = position == 0 && ["entries", "items", "state"].contains(&name);
        if is_main || has_tensors { reachable.push((name, value)) } else { attrs.push((name, value)) }
    }
    let value = match reachable.len() {
        0 | 1 => reachable.pop().map(|(_, value)| value).unwrap_or_default(),
        _ => Value::dict(reachable),
    };
    tagged(UNKNOWN, value, attrs)
}

/// The legacy format keeps a module's class outside the pickle, with its source code.
pub(super) fn legacy_class(node: Node) -> Option<Node> {
    let Object::Persistent(id) = *node.object() else { return None };
    let [kind, class, ..] = node.to(id).fields()?[..] else { return None };
    (kind.name() == Some("module")).then_some(class)
}

fn string(object: &Object, data: Vec<u8>) -> Value {
    match object {
        Object::Bytes(_) => Value::Bytes(data),
        Object::ByteArray(_) => tagged("bytearray", Value::Bytes(data), []),
        _ => match (String::from_utf8(data), object) {
            (Ok(text), _) => Value::Str(text),
            (Err(error), Object::OldStr(_)) => Value::Bytes(error.into_bytes()),
            (Err(error), _) => tagged("str", Value::Bytes(error.into_bytes()), []),
        },
    }
}

fn is_placeholder(value: &Value) -> bool {
    matches!(value, Value::Tagged(tagged) if tagged.tag == UNKNOWN)
}

/// Placeholders cannot be hashed or told apart, so as keys they become text that says what and where they were.
fn as_key(key: Value, position: usize) -> Value {
    match key {
        Value::Tagged(tagged) if tagged.tag == UNKNOWN => {
            let attr = |name| tagged.attrs.get(name).unwrap_or(&Value::None);
            let class = if let Value::Str(class) = attr("class") { class } else { UNKNOWN };
            Value::Str(format!("{class}{:.200} #{position}", attr("args").to_string()))
        }
        Value::Tuple(items) => Value::Tuple(items.into_iter().map(|item| as_key(item, position)).collect()),
        Value::List(_) | Value::Dict(_) => Value::Str(format!("{:.200} #{position}", key.to_string())),
        other => other,
    }
}
