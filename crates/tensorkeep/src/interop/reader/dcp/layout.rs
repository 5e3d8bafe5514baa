//! Recognises DCP directories, and what trainers put beside them.

use crate::formats::dcp::is_metadata;
use crate::interop::files::{FileEntry, Files};
use crate::interop::reader::weights::USUAL_NAMES;
use crate::util::error::{Error, ErrorKind, Result};

pub(super) const METADATA: &str = ".metadata";
const SHARD_SUFFIX: &str = ".distcp";

/// Lightning keeps all but models and optimizers in this file.
const LIGHTNING_REST: &str = "meta.pt";

/// Accelerate gives each model and optimizer a DCP directory, and numbers them from 0.
const ACCELERATE_MODEL: &str = "pytorch_model_fsdp_";
const ACCELERATE_OPTIMIZER: &str = "optimizer_";

/// What makes up one state.
#[derive(Default)]
pub(super) struct Layout<'a> {
    /// The prefix of each DCP directory's paths, and what to append to the names of its entries.
    pub directories: Vec<(String, String)>,
    /// Files of `torch.save`, each with the name of its entry. One without a name holds several.
    pub beside: Vec<(&'a FileEntry, Option<String>)>,
}

/// Whether the state of these files is DCP's, be it sound or not.
pub(crate) fn holds_state(files: &Files) -> bool {
    matches!(Layout::of(files), Ok(Some(_)))
}

/// Whether a file or directory of this name makes the directory that it is in one checkpoint.
pub(crate) fn is_part(name: &str) -> bool {
    name.ends_with(SHARD_SUFFIX) || number_after(ACCELERATE_MODEL, name).is_some()
}

/// Whether the file at this relative path belongs to an optimizer that Accelerate saved.
pub(crate) fn is_of_optimizer(path: &str) -> bool {
    path.split_once('/').is_some_and(|(directory, name)| {
        number_after(ACCELERATE_OPTIMIZER, directory).is_some() && (name == METADATA || name.ends_with(SHARD_SUFFIX))
    })
}

/// Whether DCP's own files are at the top of these.
pub(crate) fn is_one_directory(files: &Files) -> bool {
    files.entries().iter().any(|entry| is_own(entry, &entry.path))
}

fn number_after(start: &str, name: &str) -> Option<u32> {
    name.strip_prefix(start)?.parse().ok()
}

fn is_own(entry: &FileEntry, name: &str) -> bool {
    !name.contains('/') && (name.ends_with(SHARD_SUFFIX) || (name == METADATA && is_metadata(&*entry.bytes)))
}

impl<'a> Layout<'a> {
    /// `None` unless the state of these files is DCP's. Weights under a usual name come first, as they do for loaders.
    pub fn of(files: &'a Files) -> Result<Option<Self>> {
        if USUAL_NAMES.iter().any(|name| files.get(name).is_some()) {
            return Ok(None);
        }
        if !is_one_directory(files) {
            return Ok(Self::of_accelerate(files));
        }
        if files.single().is_some() {
            let message = format!("{} is only a part of a DCP checkpoint", files.location());
            return Err(Error::new(ErrorKind::Unsupported, message).hint("give the path of its directory"));
        }
        let beside = files.get(LIGHTNING_REST).map(|entry| (entry, None)).into_iter().collect();
        Ok(Some(Self { directories: vec![Default::default()], beside }))
    }

    fn of_accelerate(files: &'a Files) -> Option<Self> {
        let ending = |number| if number == 0 { String::new() } else { format!("_{number}") };
        let mut layout = Self::default();
        for start in [ACCELERATE_MODEL, ACCELERATE_OPTIMIZER] {
            let directory = |entry: &FileEntry| {
                let (directory, _) = entry.path.split_once('/').filter(|(_, name)| is_own(entry, name))?;
                Some((format!("{directory}/"), ending(number_after(start, directory)?)))
            };
            layout
                .directories
                .extend(files.entries().iter().filter(|one| one.path.starts_with(start)).flat_map(directory));
            layout.directories.dedup();
            layout.directories.first()?;
        }
        // The Transformers Trainer has a suffix of its own for the scheduler.
        for (entry, (stem, suffix)) in files.entries().iter().filter_map(|one| Some((one, one.path.split_once('.')?))) {
            let is_state = ["scheduler", "scaler"].contains(&stem) || number_after("scheduler_", stem).is_some();
            if is_state && ["bin", "pt"].contains(&suffix) {
                layout.beside.push((entry, Some(stem.into())));
            }
        }
        Some(layout)
    }
}

/// Why the DCP directory with this prefix has no metadata.
pub(super) fn no_metadata(files: &Files, prefix: &str) -> Error {
    let directory = format!("{}/{prefix}", files.location());
    let directory = directory.trim_end_matches('/');
    if files.entries().iter().any(|entry| entry.path.starts_with(prefix) && entry.path.ends_with(METADATA)) {
        let message = format!("{directory} was saved with use_collectives=False, and has metadata for each rank");
        return Error::new(ErrorKind::Unsupported, message)
            .hint("load it with torch.distributed.checkpoint on the same ranks, and save it again without that");
    }
    Error::damaged(format!("{directory} lacks {METADATA}, which DCP writes last"))
        .hint("use an earlier checkpoint; if this one is a copy, copy its hidden files too")
}

/// A DCP directory somewhere below these files.
pub(crate) fn directory_in(files: &Files) -> Option<&str> {
    let shard = files.entries().iter().find(|entry| entry.path.ends_with(SHARD_SUFFIX))?;
    shard.path.rsplit_once('/').map(|(directory, _)| directory)
}
