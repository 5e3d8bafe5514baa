//! Makes a file or a directory appear whole or not at all.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use super::{Exported, mark};
use crate::util::error::{Error, Result, file_error};
use crate::util::id::Id;
use crate::util::system;
use crate::util::watch::Watcher;

pub(super) fn create(path: &Path, executable: bool, shown: &Path) -> Result<File> {
    let mut options = OpenOptions::new();
    if executable {
        system::make_executable(&mut options);
    }
    let created = options.read(true).write(true).create_new(true).open(path);
    created.map_err(|cause| file_error("write", shown, &cause))
}

/// Makes it durable, and returns its size.
pub(super) fn finish(file: File) -> io::Result<u64> {
    system::sync_file(&file)?;
    let size = file.metadata()?.len();
    system::close(file).map(|()| size)
}

fn sync_directory(directory: &Path) -> Result<()> {
    match system::sync_directory(directory) {
        // A directory may be writable without being readable.
        Err(cause) if cause.kind() != io::ErrorKind::PermissionDenied => Err(file_error("sync", directory, &cause)),
        _ => Ok(()),
    }
}

/// A temporary path beside the destination. Whatever is still there is removed when this is dropped.
pub(super) struct Staged<'a> {
    dest: &'a Path,
    /// The destination as an absolute path. A link to a directory is followed, so that it stays a link.
    target: PathBuf,
    pub path: PathBuf,
}

impl<'a> Staged<'a> {
    pub fn file(dest: &'a Path) -> Result<Self> {
        if fs::metadata(dest).is_ok_and(|seen| !seen.is_file()) {
            return Err(taken(dest, "is not a regular file").hint("choose another destination, or remove it first"));
        }
        Self::beside(dest, std::path::absolute(dest))
    }

    pub fn directory(dest: &'a Path, overwrite: bool) -> Result<Self> {
        check_replaceable(dest, overwrite)?;
        Self::beside(dest, dest.canonicalize().or_else(|_| std::path::absolute(dest)))
    }

    fn beside(dest: &'a Path, target: io::Result<PathBuf>) -> Result<Self> {
        let failed = |cause| file_error("write", dest, &cause);
        let target = target.map_err(failed)?;
        let parent = target.parent().unwrap_or(&target);
        fs::create_dir_all(parent).map_err(failed)?;
        Ok(Self { dest, path: parent.join(format!(".tensorkeep-{}.tmp", Id::random()?)), target })
    }

    pub fn publish(self, size: u64) -> Result<Exported> {
        fs::rename(&self.path, &self.target).map_err(|cause| file_error("write", self.dest, &cause))?;
        self.finish(size)
    }

    /// Publishes a directory with the files of these `names`.
    pub fn publish_directory(
        self,
        names: &[&str],
        size: u64,
        overwrite: bool,
        watcher: &dyn Watcher,
    ) -> Result<Exported> {
        let failed = |cause| file_error("write", self.dest, &cause);
        mark::set(&self.path).map_err(failed)?;
        let directories: BTreeSet<_> = names.iter().flat_map(|name| Path::new(name).ancestors().skip(1)).collect();
        directories.into_iter().try_for_each(|directory| sync_directory(&self.path.join(directory)))?;
        // The export may have taken long, so the destination is checked again.
        if !check_replaceable(self.dest, overwrite)? {
            return self.publish(size);
        }
        match system::exchange(&self.path, &self.target) {
            Err(cause) if system::is_unsupported(&cause) || cause.kind() == io::ErrorKind::Unsupported => {
                let aside = Self::beside(self.dest, Ok(self.target.clone()))?;
                fs::rename(&self.target, &aside.path).map_err(failed)?;
                fs::rename(&self.path, &self.target)
                    .inspect_err(|_| _ = fs::rename(&aside.path, &self.target))
                    .map_err(failed)?;
                watcher.warning(&format!(
                    "{} was missing for an instant, since its file system cannot swap two directories\n\
                     hint: for a server that may read it at any time, use `tensorkeep path`",
                    self.dest.display()
                ));
            }
            swapped => swapped.map_err(failed)?,
        }
        self.finish(size)
    }

    fn finish(self, size: u64) -> Result<Exported> {
        self.path.parent().map_or(Ok(()), sync_directory)?;
        Ok(Exported { path: self.dest.into(), size })
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path).or_else(|_| fs::remove_dir_all(&self.path));
    }
}

/// Fails unless a directory may be written to `dest`. Returns whether an earlier export is there.
fn check_replaceable(dest: &Path, overwrite: bool) -> Result<bool> {
    if !dest.exists() || fs::read_dir(dest).is_ok_and(|mut entries| entries.next().is_none()) {
        return Ok(false);
    }
    let elsewhere = "choose another destination, or remove it first";
    match (mark::is_unchanged(dest), overwrite) {
        (Some(true), true) => Ok(true),
        (Some(true), false) => {
            Err(taken(dest, "is not an empty directory").hint("the overwrite option replaces an earlier export"))
        }
        (_, false) => Err(taken(dest, "is not an empty directory").hint(elsewhere)),
        (Some(false), true) => Err(taken(dest, "its files have changed since it was exported").hint(elsewhere)),
        (None, true) => Err(taken(dest, "it is not an earlier export, so it is not overwritten").hint(elsewhere)),
    }
}

fn taken(dest: &Path, obstacle: &str) -> Error {
    Error::conflict(format!("{} exists, and {obstacle}", dest.display()))
}
