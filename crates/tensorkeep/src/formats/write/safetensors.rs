//! Writes safetensors.

use std::cmp::Reverse;
use std::io::Write;

use serde_json::{Map, json};

use super::flat::{Named, flatten};
use super::stream::TensorStream;
use super::{Input, Warnings, put, refusal};
use crate::formats::limits;
use crate::formats::safetensors::{DTYPES, METADATA};
use crate::tree::{Tensor, Value};
use crate::util::error::Result;

pub(super) fn write(input: Input, tree: &Value, out: &mut impl Write, warnings: &mut Warnings) -> Result<()> {
    let mut named = flatten(tree, ".safetensors", warnings)?;
    // The header keeps the tree's order. Transformers refuses a file without this metadata.
    let mut header = Map::from_iter([(METADATA.to_owned(), json!({"format": "pt"}))]);
    for Named { name, .. } in &named {
        if header.insert(name.clone(), json!(null)).is_some() {
            return Err(refusal(format!("safetensors reserves the name {name:?}")).hint("export to .pt"));
        }
    }
    // The format allows no padding, so only this order aligns every tensor.
    named.sort_by_key(|named| Reverse(input.state.tensors[named.tensor].dtype().size()));
    let mut end = 0u64;
    for named in &named {
        let tensor = &input.state.tensors[named.tensor];
        let ((dtype, shape), start) = (dtype_and_shape(named, tensor)?, end);
        end = end.saturating_add(tensor.size());
        header[&named.name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
    }
    let mut header = serde_json::Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    limits::SAFETENSORS_HEADER.check(header.len() as u64).map_err(|error| error.hint("export to .pt"))?;
    put(out, &(header.len() as u64).to_le_bytes())?;
    put(out, &header)?;
    let mut stream = TensorStream::new(input, named.iter().map(|named| named.tensor).collect())?;
    named.iter().try_for_each(|_| stream.next_tensor(&mut |bytes| put(out, bytes)))
}

fn dtype_and_shape(named: &Named, tensor: &Tensor) -> Result<(&'static str, Vec<u64>)> {
    let ours = match named.descr {
        Some(Value::Str(descr)) => descr,
        Some(_) => "record",
        None => tensor.dtype().name(),
    };
    let mut shape = tensor.shape().to_vec();
    let theirs = DTYPES.iter().find(|(_, name)| *name == ours).map(|(theirs, _)| *theirs);
    match (theirs, shape.last_mut()) {
        (Some("F4"), Some(last)) => *last *= 2,
        (Some("F4") | None, _) => {
            let other = if named.descr.is_some() { ".npz" } else { ".pt" };
            return Err(refusal(format!("{:?} is of dtype {ours}, which .safetensors cannot hold", named.name))
                .hint(format!("export to {other}, or pick a key without it")));
        }
        _ => {}
    }
    Ok((theirs.unwrap_or_default(), shape))
}
