//! The standard library's values in a pickle.

use super::tree::{Builder, known};
use crate::formats::nodes::{tagged, text};
use crate::formats::pickle::{Call, Id, Node, Object};
use crate::tree::Value;
use crate::util::error::Result;

impl Builder {
    pub fn standard(&mut self, name: &str, args: &[Node], node: Node) -> Result<Option<Value>> {
        if let Some(class) = name.strip_prefix("pathlib.") {
            let (class, path) = known!(path(class, args));
            return self.spend(path.len()).map(|()| Some(tagged("path", Value::Str(path), [("type", text(class))])));
        }
        Ok(Some(match (name.strip_prefix("builtins.").unwrap_or(name), args) {
            ("_codecs.encode" | "bytes", _) => self.bytes(known!(node.bytes()).into_owned())?,
            ("bytearray", []) => tagged("bytearray", Value::Bytes(Vec::new()), []),
            ("bytearray", [data]) => tagged("bytearray", self.bytes(known!(data.bytes()).into_owned())?, []),
            ("bytearray", [text, codec]) => tagged("bytearray", self.bytes(known!(text.encoded(*codec)))?, []),
            (tag @ ("set" | "frozenset"), [items]) => self.set(tag, node, known!(items.items()))?,
            ("complex", [real, imag]) => {
                let parts =
                    [("real", Value::Float(known!(real.float()))), ("imag", Value::Float(known!(imag.float())))];
                tagged("complex", Value::None, parts)
            }
            _ => return Ok(None),
        }))
    }

    pub fn collection(&mut self, name: &str, args: &[Node], node: Node, call: &Call) -> Result<Option<Value>> {
        let name = known!(name.strip_prefix("collections."));
        let (has_items, has_entries) = (!call.items.is_empty(), !call.entries.is_empty());
        Ok(Some(match (name, args) {
            ("OrderedDict", []) if !has_items => return self.ordered_dict(node, &call.entries, call.state),
            // Python 2 passes a list of pairs.
            ("OrderedDict", [pairs]) if !has_items && !has_entries => {
                let pairs = known!(pairs.items());
                self.spend(pairs.len())?;
                let pairs: Option<Vec<_>> =
                    pairs.iter().map(|&id| node.to(id).items().filter(|pair| pair.len() == 2)).collect();
                return self.ordered_dict(node, &known!(pairs).concat(), call.state);
            }
            _ if call.state.is_some() => return Ok(None),
            ("Counter", [counts]) if !has_items && !has_entries && matches!(counts.object(), Object::Dict(_)) => {
                tagged("counter", self.value(*counts)?, [])
            }
            ("defaultdict", [] | [_]) if !has_items => {
                let factory = args.first().filter(|factory| !factory.is_none());
                let factory = known!(factory.map_or(Some(Value::None), |factory| factory_name(*factory).map(text)));
                tagged("defaultdict", self.dict(node, &call.entries)?, [("factory", factory)])
            }
            ("deque", [] | [_] | [_, _]) if !has_entries => {
                let mut items = self.values(node, known!(args.first().map_or(Some(&[][..]), |items| items.items())))?;
                items.extend(self.values(node, &call.items)?);
                let maxlen = args.get(1).and_then(|maxlen| maxlen.int()).map_or(Value::None, Value::Int);
                tagged("deque", Value::List(items), [("maxlen", maxlen)])
            }
            _ => return Ok(None),
        }))
    }

    fn ordered_dict(&mut self, node: Node, entries: &[Id], state: Option<Id>) -> Result<Option<Value>> {
        let mut attrs = Vec::new();
        if let Some(state) = state {
            let Object::Dict(attributes) = node.to(state).object() else { return Ok(None) };
            attrs.push(("attributes", self.dict(node, attributes)?));
        }
        Ok(Some(tagged("ordered_dict", self.dict(node, entries)?, attrs)))
    }

    fn bytes(&mut self, data: Vec<u8>) -> Result<Value> {
        self.spend(data.len()).map(|()| Value::Bytes(data))
    }
}

fn factory_name(factory: Node<'_>) -> Option<&str> {
    match factory.global()?.strip_prefix("builtins.")? {
        // Protocol 2 names types as Python 2 did.
        "long" => Some("int"),
        "unicode" => Some("str"),
        name => ["bool", "int", "float", "str", "list", "tuple", "set", "dict"].contains(&name).then_some(name),
    }
}

/// The class that a path can have here, and its text.
fn path(class: &str, parts: &[Node]) -> Option<(&'static str, String)> {
    let (class, separator) = match class {
        "PosixPath" => ("PosixPath", '/'),
        "PurePosixPath" => ("PurePosixPath", '/'),
        "WindowsPath" | "PureWindowsPath" => ("PureWindowsPath", '\\'),
        _ => return None,
    };
    let mut path = String::new();
    for part in parts {
        let is_bare_drive = separator == '\\' && path.len() == 2 && path.ends_with(':');
        let part = part.name()?;
        if part.starts_with(separator) && !is_bare_drive {
            path.clear();
        } else if !path.is_empty() && !path.ends_with(separator) && !is_bare_drive {
            path.push(separator);
        }
        path += part;
    }
    Some((class, if path.is_empty() { ".".into() } else { path }))
}
