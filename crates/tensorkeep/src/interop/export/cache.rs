//! Exports that are made once, in the cache directory. They stay until they are cleared, since a server may read them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::staged::Staged;
use super::{ExportOptions, Exported, Folder, mark};
use crate::interop::source::OpenedSource;
use crate::storage::cache::wait_for_lock;
use crate::util::environment::{cache_root, lossy_name, names_in};
use crate::util::error::{Error, Result, file_error};
use crate::util::id::Digest;
use crate::util::system;
use crate::util::watch::Watcher;

const DIRECTORY: &str = "exports";

/// The name of a model's folder, and the stem of a file of state.
const NAME: &str = "model";

/// A directory of the cache, which no other process changes until this is dropped.
struct Slot {
    directory: PathBuf,
    lock: File,
}

impl Slot {
    fn claim(name: &str, watcher: &dyn Watcher) -> Result<Self> {
        let directory = root()?.join(name);
        let lock = wait_for_lock(&directory.with_extension("lock"), watcher)?;
        Ok(Self { directory, lock })
    }

    /// Returns `name` in it, after calling `write` with that path unless it is there and whole.
    fn get_or_write(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let path = self.directory.join(name);
        if !path.is_file() && !mark::is_complete(&path) {
            // This also removes what a killed process has left.
            self.clear()?;
            write(&path)?;
            set_read_only(&path, true).map_err(|cause| file_error("write", &path, &cause))?;
        }
        Ok(path)
    }

    /// Returns the bytes freed.
    fn clear(&self) -> Result<u64> {
        if !self.directory.exists() {
            return Ok(0);
        }
        let removed =
            set_read_only(&self.directory, false).and_then(|size| fs::remove_dir_all(&self.directory).map(|()| size));
        removed.map_err(|cause| file_error("delete", &self.directory, &cause))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Closing the file is not enough, since a child that was forked meanwhile has it open too.
        let _ = self.lock.unlock();
    }
}

fn root() -> Result<PathBuf> {
    let root =
        cache_root().ok_or_else(|| Error::invalid("there is no cache directory").hint("set $TENSORKEEP_CACHE"))?;
    std::path::absolute(root.join(DIRECTORY)).map_err(|cause| file_error("find", &root, &cause))
}

/// Changes the permissions of all that is under `path`, and returns its size.
fn set_read_only(path: &Path, is_read_only: bool) -> io::Result<u64> {
    let seen = fs::symlink_metadata(path)?;
    if !seen.is_symlink() {
        // Some file systems have no permissions.
        let _ = fs::set_permissions(path, system::with_write_access(seen.permissions(), !is_read_only));
    }
    if !seen.is_dir() {
        return Ok(seen.len());
    }
    fs::read_dir(path)?.map(|entry| set_read_only(&entry?.path(), is_read_only)).sum()
}

impl OpenedSource {
    /// What the names of its directories in the cache begin with.
    pub(crate) fn cache_key(&self) -> Result<String> {
        match (self.checkpoint(), self.files()) {
            (Some(checkpoint), _) => Ok(checkpoint.id.to_string()),
            (None, Some(files)) => Ok(files.digest(&*self.watcher)?.to_string()),
            (None, None) => Err(Error::internal("a source is neither a checkpoint nor files")),
        }
    }

    /// The path of its export in the cache. If this call makes the export, it then calls `made`.
    pub(crate) fn cached(&self, options: &ExportOptions, made: impl FnOnce(&Exported)) -> Result<PathBuf> {
        let part = options.key.as_ref().map(|key| format!("-{:016x}", Digest::of(key.as_bytes()).prefix()));
        let variant = if options.weights_only { "weights" } else { "whole" };
        let slot =
            Slot::claim(&format!("{}-{variant}{}", self.cache_key()?, part.unwrap_or_default()), &*self.watcher)?;
        // An export that is there is used even if its checkpoint has been dropped since.
        let known = names_in(&slot.directory)
            .unwrap_or_default()
            .iter()
            .map(|path| lossy_name(path))
            .find(|name| !name.ends_with(".tmp"));
        let name = match (known, self.files().and_then(|files| files.single()).filter(|_| options.key.is_none())) {
            (Some(name), _) => name,
            (None, Some(file)) => file.path.clone(),
            (None, None) if self.folder(options)?.is_some() => NAME.into(),
            (None, None) => format!("{NAME}.pt"),
        };
        slot.get_or_write(&name, |path| self.export_with(path, options).map(|exported| made(&exported)))
    }

    /// A directory in the cache with the small files of `folder`, and with `extra` in place of its weights.
    pub fn cached_without_weights(&self, folder: &Folder, extra: &[(String, Vec<u8>)]) -> Result<PathBuf> {
        let variant = Digest::of(format!("{extra:?}").as_bytes()).prefix();
        let slot = Slot::claim(&format!("{}-{variant:016x}", self.cache_key()?), &*self.watcher)?;
        slot.get_or_write(NAME, |path| {
            let (staged, failed) = (Staged::directory(path, false)?, |cause| file_error("write", path, &cause));
            fs::create_dir(&staged.path).map_err(failed)?;
            folder.write_without_weights(&staged.path)?;
            extra.iter().try_for_each(|(name, bytes)| fs::write(staged.path.join(name), bytes)).map_err(failed)?;
            staged.publish_directory(&[NAME], 0, false, &*self.watcher).map(drop)
        })
    }
}

/// Deletes the exports whose [`cache_key`](OpenedSource::cache_key) is `key`, or all. Returns the bytes freed.
pub(crate) fn clear(key: Option<&str>, watcher: &dyn Watcher) -> Result<u64> {
    let directories = names_in(&root()?).unwrap_or_default().into_iter().filter(|path| path.is_dir());
    let names = directories.map(|path| lossy_name(&path));
    let is_ours = |own: &str| own.len() >= 32 && own.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_wanted =
        |name: &String| name.split_once('-').is_some_and(|(own, _)| is_ours(own) && key.is_none_or(|key| key == own));
    let clear = |name: String| {
        let slot = Slot::claim(&name, watcher)?;
        slot.clear().inspect(|_| _ = fs::remove_file(slot.directory.with_extension("lock")))
    };
    names.filter(is_wanted).map(clear).sum()
}
