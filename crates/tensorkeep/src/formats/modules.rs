//! Finds the state dict of a torch module that was pickled whole, without its class.

use super::nodes::{UNKNOWN, tagged};
use crate::tree::{Tagged, Value};

/// `tree` with a state dict in the place of each pickled module. `None` if it holds no such module.
#[doc(hidden)]
pub fn with_state_dicts(tree: &Value) -> Option<Value> {
    holds_module(tree).then(|| convert(tree))
}

fn holds_module(value: &Value) -> bool {
    is_module(value) || value.parts().into_iter().any(holds_module)
}

fn is_module(value: &Value) -> bool {
    matches!(value, Value::Tagged(tagged) if tagged.tag == UNKNOWN)
        && ["_parameters", "_buffers", "_modules"].iter().all(|name| value.get(name).is_some())
}

fn convert(value: &Value) -> Value {
    match value {
        _ if is_module(value) => {
            let mut entries = Vec::new();
            collect(value, "", &mut entries);
            tagged("ordered_dict", Value::Dict(entries), [])
        }
        Value::List(items) => Value::List(items.iter().map(convert).collect()),
        Value::Tuple(items) => Value::Tuple(items.iter().map(convert).collect()),
        Value::Dict(entries) => Value::Dict(entries.iter().map(|(key, item)| (key.clone(), convert(item))).collect()),
        Value::Tagged(outer) => {
            let (tag, attrs) = (outer.tag.clone(), outer.attrs.clone());
            Value::Tagged(Box::new(Tagged { tag, value: convert(&outer.value), attrs }))
        }
        leaf => leaf.clone(),
    }
}

/// Takes the same entries as `Module.state_dict` does, in the same order.
fn collect(module: &Value, prefix: &str, entries: &mut Vec<(Value, Value)>) {
    let children = |name| module.get(name).map(Value::children).unwrap_or_default();
    let non_persistent = match module.get("_non_persistent_buffers_set") {
        Some(Value::Tagged(set)) => set.attrs.get("items").map(Value::parts).unwrap_or_default(),
        _ => Vec::new(),
    };
    for (name, tensor) in children("_parameters").into_iter().chain(children("_buffers")) {
        if *tensor != Value::None && !non_persistent.contains(&&Value::Str(name.clone())) {
            entries.push((Value::Str(format!("{prefix}{name}")), detached(tensor)));
        }
    }
    for (name, child) in children("_modules") {
        collect(child, &format!("{prefix}{name}."), entries);
    }
}

fn detached(tensor: &Value) -> Value {
    match tensor {
        Value::Tagged(flags) if flags.tag == "torch" => flags.value.clone(),
        other => other.clone(),
    }
}
