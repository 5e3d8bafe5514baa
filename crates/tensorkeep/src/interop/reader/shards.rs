//! The index of a state dict that is split over several files, as Hugging Face libraries write it.

use crate::interop::files::{FileEntry, Files};
use crate::util::error::{Error, Result};
use crate::util::file_names;

/// Real ones have a few megabytes.
const MAX_INDEX: u64 = 256 << 20;

pub(crate) fn is_index(name: &str) -> bool {
    name.split_once(".index.").is_some_and(|(weights, _)| file_names::has_tensor_suffix(weights))
        && name.ends_with(".json")
}

/// Such as `model-00001-of-00003.safetensors`.
pub(crate) fn is_shard(name: &str) -> bool {
    file_names::stem(name)
        .rsplit_once("-of-")
        .is_some_and(|(_, count)| count.parse::<u64>().is_ok_and(|count| count > 1))
}

/// Each tensor's name and its file's. `None` for JSON of another kind.
pub(crate) fn read_index(files: &Files, index: &FileEntry) -> Result<Option<Vec<(String, String)>>> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::damaged(format!("{} is not a valid index of shards: {cause}", files.label_of(index)))
    };
    if index.size > MAX_INDEX {
        return Ok(None);
    }
    let mut bytes = vec![0; index.size as usize];
    index.bytes.read(vec![(0, &mut bytes)])?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let json: serde_json::Value = serde_json::from_str(&text).map_err(|cause| damaged(&cause))?;
    let pair = |(name, shard): (&String, &serde_json::Value)| {
        let shard = shard.as_str().ok_or_else(|| damaged(&format!("{name:?} has no file name")))?;
        Ok((name.clone(), shard.to_owned()))
    };
    json["weight_map"].as_object().map(|map| map.iter().map(pair).collect()).transpose()
}
