//! Marks the directories that exports make, so that a later export replaces no other.
//!
//! The mark is an extended attribute, which adds no file to the export. A file system without those gets a hidden file.

use std::path::Path;
use std::{fs, io};

use crate::util::id::Digest;
use crate::util::system;

const ATTRIBUTE: &str = "user.tensorkeep.export";
const FILE: &str = ".tensorkeep-export";

pub(super) fn set(directory: &Path) -> io::Result<()> {
    let mark = [fingerprint(directory, false)?.0, fingerprint(directory, true)?.0].concat();
    system::set_attribute(directory, ATTRIBUTE, &mark).or_else(|_| fs::write(directory.join(FILE), mark))
}

fn get(directory: &Path) -> Option<Vec<u8>> {
    system::attribute(directory, ATTRIBUTE).or_else(|| fs::read(directory.join(FILE)).ok())
}

/// Whether it has the files that it was exported with, at their sizes.
pub(super) fn is_complete(directory: &Path) -> bool {
    get(directory).zip(fingerprint(directory, false).ok()).is_some_and(|(mark, now)| mark.starts_with(&now.0))
}

/// Whether none of its files has been added, removed or written to. `None` if it has no mark.
pub(super) fn is_unchanged(directory: &Path) -> Option<bool> {
    let mark = get(directory)?;
    Some(fingerprint(directory, true).is_ok_and(|now| mark.ends_with(&now.0)))
}

fn fingerprint(directory: &Path, with_times: bool) -> io::Result<Digest> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let seen = fs::symlink_metadata(&path)?;
        if name != FILE && name != "__pycache__" {
            let content = match seen.is_dir() {
                true => fingerprint(&path, with_times)?.to_string(),
                false => format!("{} {:?}", seen.len(), with_times.then(|| system::times(&seen)[0])),
            };
            entries.push(format!("{}/{content}", name.to_string_lossy()));
        }
    }
    entries.sort();
    Ok(Digest::of(entries.join("\0").as_bytes()))
}
