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
    let mark = fingerprint(directory)?;
    system::set_attribute(directory, ATTRIBUTE, mark.as_bytes()).or_else(|_| fs::write(directory.join(FILE), mark))
}

/// Whether it has the files that it was exported with, at their sizes. `None` if it has no mark.
pub(super) fn is_unchanged(directory: &Path) -> Option<bool> {
    let mark = system::attribute(directory, ATTRIBUTE).or_else(|| fs::read(directory.join(FILE)).ok())?;
    Some(fingerprint(directory).is_ok_and(|now| now.as_bytes() == mark))
}

fn fingerprint(directory: &Path) -> io::Result<String> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let seen = fs::symlink_metadata(&path)?;
        if name != FILE && name != "__pycache__" {
            let content = if seen.is_dir() { fingerprint(&path)? } else { seen.len().to_string() };
            entries.push(format!("{}/{content}", name.to_string_lossy()));
        }
    }
    entries.sort();
    Ok(Digest::of(entries.join("\0").as_bytes()).to_string())
}
