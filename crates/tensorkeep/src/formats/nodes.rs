//! The tagged values that parsers put in trees. The Python package's `state` modules define the other tags.

use crate::tree::{Tagged, Value};

/// The tag of a placeholder for an object of a class that is not known here.
///
/// Its value is the object's state or contents, and its attributes are `class` and `args`.
pub const UNKNOWN: &str = "unknown";

pub(super) fn tagged<'a>(tag: &str, value: Value, attrs: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let attrs = attrs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    Value::Tagged(Box::new(Tagged { tag: tag.into(), value, attrs }))
}

pub(super) fn placeholder(class: &str, args: Vec<Value>, contents: Value) -> Value {
    tagged(UNKNOWN, contents, [("class", text(class)), ("args", Value::Tuple(args))])
}

pub(super) fn text(text: &str) -> Value {
    Value::Str(text.to_owned())
}

pub(super) fn integers(numbers: &[u64]) -> Vec<Value> {
    numbers.iter().map(|&number| Value::Int(number as i64)).collect()
}
