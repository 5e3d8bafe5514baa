//! Parses what `torch.save` writes: a pickle, and the storages that it refers to by key.

mod arrays;
mod dates;
mod standard;
pub(super) mod storage;
mod tensors;
mod tree;

use std::collections::HashMap;

use super::blobs::read_whole;
use super::bytes::{Bytes, check_range, little_endian};
use super::contents::{Blob, Contents};
use super::limits;
use super::pickle::{Input, Pickle};
use crate::util::error::{Error, ErrorKind, Result};
use storage::{Reference, Storages};

/// The number that a legacy file begins with: in binary, and as protocol 1 spells it.
const LEGACY_MAGIC: [&[u8]; 2] = [b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", b"L119547037146038801333356L\n"];
const LEGACY_VERSION: i64 = 1001;

/// Whether torch writes zip entries of such a name.
pub(super) fn is_record(name: &str) -> bool {
    let Some((_, record)) = name.split_once('/') else { return false };
    ["data.pkl", "version", "byteorder", ".format_version"].contains(&record)
        || record.strip_prefix("data/").is_some_and(|key| key.parse::<u64>().is_ok())
}

/// The folder that holds the records, with its slash. TorchScript, whose pickles need its code, has none.
pub(super) fn folder_of(entries: &[Blob]) -> Option<String> {
    let folder = format!("{}/", entries.first()?.name.split_once('/')?.0);
    let has = |record| entries.iter().any(|entry| entry.name.strip_prefix(&folder) == Some(record));
    (has("data.pkl") && !has("constants.pkl")).then_some(folder)
}

pub(super) fn describe_zip(bytes: &dyn Bytes, folder: &str, entries: Vec<Blob>) -> Result<Contents> {
    let read = |record| {
        let entry = entries.iter().find(|entry| entry.name.strip_prefix(folder) == Some(record));
        entry.map(|entry| limits::PICKLE_SIZE.check(entry.size).and_then(|()| read_whole(bytes, entry))).transpose()
    };
    let big_endian = match read("byteorder")?.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => return Err(Error::damaged("its byte order is neither little nor big")),
    };
    let pickle = Pickle::read(&mut Input::new(&read("data.pkl")?.unwrap_or_default()))?;
    let key_of = |entry: &Blob| Some(entry.name.strip_prefix(folder)?.strip_prefix("data/")?.to_owned());
    let blobs = entries.iter().enumerate().filter_map(|(blob, entry)| Some((key_of(entry)?, blob))).collect();
    tree::describe(&pickle, entries, Storages { blobs, big_endian })
}

pub(super) fn is_legacy_start(start: &[u8]) -> bool {
    let pickle = match start {
        [0x80, 4 | 5, 0x95, _, _, _, _, _, _, _, _, rest @ ..] | [0x80, _, rest @ ..] => rest,
        _ => start,
    };
    LEGACY_MAGIC.iter().any(|magic| pickle.starts_with(magic))
}

/// Five pickles, and then each storage after its number of elements, always little-endian.
pub(super) fn describe_legacy(bytes: &dyn Bytes) -> Result<Contents> {
    let mut input = Input::new(bytes);
    let _magic = Pickle::read(&mut input)?;
    if Pickle::read(&mut input)?.root().int() != Some(LEGACY_VERSION) {
        let error = Error::new(ErrorKind::Unsupported, "unknown version of torch's legacy format");
        return Err(error.hint("load it with torch and save it again"));
    }
    let _system = Pickle::read(&mut input)?;
    let (pickle, keys) = (Pickle::read(&mut input)?, Pickle::read(&mut input)?);

    let mut references = HashMap::new();
    for reference in pickle.nodes().filter_map(Reference::of) {
        references.entry(reference.key).or_insert(reference);
    }
    let (mut blobs, mut by_key, mut counts, mut position) = (Vec::new(), HashMap::new(), Vec::new(), input.position);
    for &key in keys.root().items().ok_or_else(|| Error::damaged("its list of storages is malformed"))? {
        let reference = keys.root().to(key).name().and_then(|key| references.remove(key));
        let reference =
            reference.ok_or_else(|| Error::damaged("it lists a storage that its pickle does not describe"))?;
        let (name, size) = (format!("storage {}", reference.key), reference.size());
        check_range(bytes, position + 8, size, &name)?;
        by_key.insert(reference.key.to_owned(), blobs.len());
        blobs.push(Blob::stored(&name, position + 8, size));
        counts.push((position, [0; 8], reference.count));
        position += 8 + size;
    }
    bytes.read(counts.iter_mut().map(|(offset, found, _)| (*offset, &mut found[..])).collect())?;
    for ((_, found, count), blob) in counts.iter().zip(&blobs) {
        let found = little_endian(found);
        if found != *count {
            return Err(Error::damaged(format!("{} has {found} elements, and its pickle says {count}", blob.name)));
        }
    }
    tree::describe(&pickle, blobs, Storages { blobs: by_key, big_endian: false })
}
