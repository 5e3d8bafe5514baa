//! Converts between the `descr` of an `.npy` header and the form in which the tag `numpy` stores a dtype.

use super::descr::{CODES, Descr};
use crate::formats::nodes::text;
use crate::tree::Value;

/// The fields of a record so far.
#[derive(Default)]
pub(super) struct Record {
    names: Vec<Value>,
    formats: Vec<Value>,
    offsets: Vec<Value>,
    titles: Vec<Value>,
}

impl Record {
    /// A field without a name is only a gap.
    pub fn add(&mut self, name: &Value, format: Value, shape: Option<&Value>, offset: u64) -> Option<()> {
        let (title, name) = match name {
            Value::Tuple(pair) => <&[Value; 2]>::try_from(&pair[..]).ok().map(|[title, name]| (title.clone(), name))?,
            _ => (Value::None, name),
        };
        let Value::Str(name) = name else { return None };
        if !name.is_empty() {
            self.names.push(text(name));
            self.formats
                .push(shape.into_iter().fold(format, |format, shape| Value::Tuple(vec![format, shape.clone()])));
            self.offsets.push(Value::Int(offset.try_into().ok()?));
            self.titles.push(title);
        }
        Some(())
    }

    pub fn stored(self, size: u64) -> Value {
        let Self { names, formats, offsets, titles } = self;
        let lists = [("names", names), ("formats", formats), ("offsets", offsets), ("titles", titles)];
        let rest = [("itemsize", Value::Int(size as i64)), ("aligned", Value::Bool(false))];
        Value::dict(lists.into_iter().map(|(key, list)| (key, Value::List(list))).chain(rest))
    }
}

/// `None` for a dtype that NumPy itself lacks, and for a record whose fields overlap or are out of order.
pub(in crate::formats) fn descr_of(stored: &Value) -> Option<Value> {
    if let Value::Str(name) = stored {
        let code = CODES.iter().find(|(_, known)| known == name);
        let descr = code.map_or_else(|| stored.clone(), |(code, _)| Value::Str(format!("<{code}")));
        return Descr::new(&descr)?.size().map(|_| descr);
    }
    let list = |key| if let Value::List(items) = stored.get(key)? { Some(items) } else { None };
    let number = |value: &Value| if let Value::Int(number) = value { u64::try_from(*number).ok() } else { None };
    let gap = |size: u64| (size > 0).then(|| Value::Tuple(vec![text(""), Value::Str(format!("|V{size}"))]));
    let (mut fields, mut end) = (Vec::new(), 0);
    for (((name, format), offset), title) in
        list("names")?.iter().zip(list("formats")?).zip(list("offsets")?).zip(list("titles")?)
    {
        let name = if *title == Value::None { name.clone() } else { Value::Tuple(vec![title.clone(), name.clone()]) };
        let field = Value::Tuple(match format {
            Value::Tuple(subarray) => vec![name, descr_of(subarray.first()?)?, subarray.get(1)?.clone()],
            _ => vec![name, descr_of(format)?],
        });
        fields.extend(gap(number(offset)?.checked_sub(end)?));
        end = number(offset)? + Descr::new(&Value::List(vec![field.clone()]))?.size()?;
        fields.push(field);
    }
    fields.extend(gap(number(stored.get("itemsize")?)?.checked_sub(end)?));
    Some(Value::List(fields))
}
