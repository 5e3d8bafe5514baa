//! Tells truncated and corrupt files from valid ones, before they are relied on.

use std::sync::Arc;

use crate::formats::explain_unknown;
use crate::interop::files::{FileEntry, Files};
use crate::interop::reader::{Reader, dcp, shards, weights};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::file_names;
use crate::util::watch::Watcher;

/// Checks every file that is named like a model's, and returns the state of all if they have one.
///
/// Damage to a single file, or to a directory's weights, is an error. Other damage goes to `on_damage`.
pub(crate) fn validate(
    files: &Files,
    watcher: &Arc<dyn Watcher>,
    on_damage: impl Fn(Error) -> Result<()>,
) -> Result<Option<Reader>> {
    files.refuse_pointer()?;
    let chosen = weights::choose(files).map_or("", |entry| &entry.path);
    for entry in files.entries().iter().filter(|entry| file_names::has_model_suffix(&entry.path)) {
        match check(files, entry, &**watcher) {
            Err(error) if error.is_damage() && entry.path != chosen && !shards::is_shard(&entry.path) => {
                on_damage(error)?
            }
            // What is valid but cannot be read as state can still be kept as bytes.
            Err(error) if *error.kind() == ErrorKind::Unsupported => {}
            other => other?,
        }
    }
    let is_dcp = dcp::layout::holds_state(files);
    let check_shards = |reader: Reader| reader.check(&Vec::from_iter(0..reader.state().tensors.len())).map(|()| reader);
    match Reader::of_files(files, watcher).and_then(|reader| if is_dcp { check_shards(reader) } else { Ok(reader) }) {
        Err(error) if *error.kind() == ErrorKind::Unsupported => Ok(None),
        Err(error) if is_dcp => Err(error),
        // An unsharded file was checked above, by rules that allow for other formats.
        Err(error) if error.is_damage() && !shards::is_index(chosen) && !shards::is_shard(chosen) => Ok(None),
        other => other.map(Some),
    }
}

fn check(files: &Files, entry: &FileEntry, watcher: &dyn Watcher) -> Result<()> {
    match files.parse(entry)? {
        Some(parsed) => parsed.check(watcher),
        None if may_be_raw_data(entry)? => Ok(()),
        None => Err(explain_unknown(&*entry.bytes, &files.label_of(entry))),
    }
}

/// A tiny file, or one that starts with zero, may be valid raw data, unless its suffix names a tensor format.
fn may_be_raw_data(entry: &FileEntry) -> Result<bool> {
    if entry.size == 0 || (file_names::has_tensor_suffix(&entry.path) && !entry.path.ends_with(".bin")) {
        return Ok(false);
    }
    let mut first = [0];
    entry.bytes.read(vec![(0, &mut first)])?;
    Ok(entry.size < 16 || first == [0])
}
