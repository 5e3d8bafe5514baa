//! Parses safetensors: the length of a JSON header, the header, and the tensors' bytes without gaps.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::bytes::{Bytes, check_range, little_endian, read_range};
use super::contents::{Blob, Contents, View, tensor_of};
use super::limits;
use super::nodes::{integers, placeholder};
use crate::tree::{Dtype, Value};
use crate::util::error::{Error, ErrorKind, Result};

pub(super) const METADATA: &str = "__metadata__";

/// The format's name for each dtype, and the engine's.
pub(super) const DTYPES: &[(&str, &str)] = &[
    ("BOOL", "bool"),
    ("U8", "uint8"),
    ("U16", "uint16"),
    ("U32", "uint32"),
    ("U64", "uint64"),
    ("I8", "int8"),
    ("I16", "int16"),
    ("I32", "int32"),
    ("I64", "int64"),
    ("F16", "float16"),
    ("BF16", "bfloat16"),
    ("F32", "float32"),
    ("F64", "float64"),
    ("C64", "complex64"),
    ("F8_E4M3", "float8_e4m3fn"),
    ("F8_E4M3FNUZ", "float8_e4m3fnuz"),
    ("F8_E5M2", "float8_e5m2"),
    ("F8_E5M2FNUZ", "float8_e5m2fnuz"),
    ("F8_E8M0", "float8_e8m0fnu"),
    // The format counts elements along the last dimension, and torch counts pairs.
    ("F4", "float4_e2m1fn_x2"),
];

#[derive(serde::Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// The entries in order, with repeated names kept so that they can be refused.
#[derive(Default)]
struct Header {
    entries: Vec<(String, Entry)>,
    /// Beyond the `format` that every writer adds.
    has_metadata: bool,
}

/// The format has no magic. Text is ruled out because JSON may well have a brace in that place.
pub(super) fn is_start(start: &[u8]) -> bool {
    let Some((length, header)) = start.split_at_checked(8) else { return false };
    let is_text = str::from_utf8(length).is_ok_and(|text| text.chars().all(|c| !c.is_control() || c.is_whitespace()));
    let inside = header.trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
    !is_text && matches!(inside, Some([] | [b'"' | b'}', ..]))
}

pub(super) fn describe(bytes: &dyn Bytes) -> Result<Contents> {
    let length = little_endian(&read_range(bytes, 0, 8, "the header's length")?);
    check_range(bytes, 8, length, "the header")?;
    limits::SAFETENSORS_HEADER.check(length)?;
    let Header { entries, has_metadata } = serde_json::from_slice(&read_range(bytes, 8, length, "the header")?)
        .map_err(|cause| Error::damaged(format!("its safetensors header is malformed: {cause}")))?;
    let data = 8 + length;
    check_offsets(bytes, data, &entries)?;

    let (mut contents, mut tree, mut names) = (Contents::default(), Vec::new(), HashSet::new());
    for (name, entry) in &entries {
        if !names.insert(name) {
            return Err(Error::damaged(format!("its header names {name:?} twice")));
        }
        let (from, to) = entry.data_offsets;
        let blob = contents.add_blob(Blob::stored(name, data + from, to - from));
        let tensor = add_tensor(&mut contents, entry, blob).map_err(|error| error.context(format!("{name:?}")))?;
        tree.push((Value::Str(name.clone()), tensor));
    }
    contents.state.tree = Value::Dict(tree);
    if has_metadata {
        contents.unread.insert("the safetensors metadata");
    }
    Ok(contents)
}

fn check_offsets(bytes: &dyn Bytes, data: u64, entries: &[(String, Entry)]) -> Result<()> {
    let mut ranges: Vec<_> = entries.iter().map(|(name, entry)| (entry.data_offsets, name)).collect();
    ranges.sort();
    let mut end = 0;
    for ((from, to), name) in ranges {
        let fault = match from {
            _ if from > to => "ends before it starts",
            _ if from < end => "overlaps another tensor",
            _ if from > end => "comes after a gap in the data",
            _ => {
                end = to;
                continue;
            }
        };
        return Err(Error::damaged(format!("{name:?} {fault}")));
    }
    check_range(bytes, data, end, "the last tensor")?;
    match bytes.size() - data - end {
        0 => Ok(()),
        extra => Err(Error::damaged(format!("it has {extra} bytes after its last tensor"))),
    }
}

fn add_tensor(contents: &mut Contents, entry: &Entry, blob: usize) -> Result<Value> {
    let Entry { dtype: name, shape, .. } = entry;
    limits::DIMENSIONS.check(shape.len() as u64)?;
    let dtype = DTYPES.iter().find(|(known, _)| known == name).map(|(_, ours)| Dtype::named(ours)).transpose()?;
    let bits = match (name.as_str(), dtype) {
        ("F4", _) => 4,
        ("F6_E2M3" | "F6_E3M2", _) => 6,
        (_, Some(dtype)) => 8 * dtype.size() as u128,
        _ => {
            return Err(
                Error::new(ErrorKind::Unsupported, format!("unknown dtype {name:?}")).hint("upgrade tensorkeep")
            );
        }
    };
    let size = contents.blobs[blob].size;
    if u128::from(tensor_of(Dtype::UINT8, shape)?.size()) * bits != u128::from(size) * 8 {
        return Err(Error::damaged(format!("its {size} bytes do not fit {name} of shape {shape:?}")));
    }
    match (dtype, &shape[..]) {
        (Some(dtype), _) if bits >= 8 => contents.add_tensor(dtype, shape, View::of(blob)),
        (Some(dtype), [outer @ .., last]) if last % 2 == 0 => {
            contents.add_tensor(dtype, &[outer, &[last / 2]].concat(), View::of(blob))
        }
        // No library has a dtype for elements that straddle bytes or rows.
        _ => {
            let packed = contents.add_tensor(Dtype::UINT8, &[size], View::of(blob))?;
            Ok(placeholder(&format!("safetensors.{name}"), integers(shape), packed))
        }
    }
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                let metadata: BTreeMap<String, IgnoredAny> = map.next_value::<Option<_>>()?.unwrap_or_default();
                self.has_metadata |= metadata.keys().any(|key| key != "format");
            } else {
                let entry = map.next_value().map_err(|cause| de::Error::custom(format!("{name:?}: {cause}")))?;
                self.entries.push((name, entry));
            }
        }
        Ok(self)
    }
}
