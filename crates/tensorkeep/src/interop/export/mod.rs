//! Writes a source out: files byte for byte, or state in another library's format.

pub(crate) mod cache;
mod folder;
mod mark;
mod staged;
mod training_state;

use std::borrow::Cow;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use folder::Folder;
use serde::Serialize;
use staged::{Staged, create, finish};
pub(crate) use training_state::OWN_ENTRY;
use training_state::without_training_state;

use super::files::{FileEntry, Files};
use super::reader::Reader;
use super::source::OpenedSource;
use crate::formats::{self, Format};
use crate::tree::Value;
use crate::util::environment::expand_home;
use crate::util::error::{Error, Result, file_error};
use crate::util::file_names;
use crate::util::parallel::Task;
use crate::util::watch::{Unwatched, Watcher};

/// What an export wrote.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The file or directory.
    pub path: PathBuf,
    /// Its size in bytes.
    pub size: u64,
}

/// What to export, and how.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Only the part at this path.
    pub key: Option<String>,
    /// Leaves out what only training needs: optimizers, schedulers and random streams.
    pub weights_only: bool,
    /// Replaces a directory that an earlier export made.
    pub overwrite: bool,
}

impl OpenedSource {
    /// Writes state, or its part at the path `key`, as the suffix of `dest` says. Files come out byte for byte, unless
    /// the suffix names another tensor format. Without such a suffix, state that stands for a [`Folder`] becomes one.
    ///
    /// `dest` appears whole or not at all. It may replace a file or an empty directory.
    pub fn export(&self, dest: &Path, key: Option<&str>) -> Result<Exported> {
        self.export_with(dest, &ExportOptions { key: key.map(Into::into), ..ExportOptions::default() })
    }

    pub(crate) fn export_with(&self, dest: &Path, options: &ExportOptions) -> Result<Exported> {
        if dest.as_os_str().is_empty() {
            return Err(Error::invalid("the destination is empty").hint("give the path to write to"));
        }
        // The message does not quote the URL, since it may hold secrets.
        if crate::storage::url_in(dest).is_ok_and(|url| url.is_some()) {
            return Err(Error::invalid("cannot export to a URL")
                .hint("give a path, and upload that; `tensorkeep push` copies a checkpoint to a store in a bucket"));
        }
        let dest = &expand_home(dest);
        let format = Format::for_suffix(dest).filter(|_| !means_directory(dest));
        if let Some((files, file)) =
            self.files().filter(|_| options.key.is_none()).and_then(|it| Some((it, it.single()?)))
            && format.map_or(Ok(true), |format| is_already(files, dest, format))?
        {
            file_names::check_relative(&file.path)?;
            let dest = if means_directory(dest) { &dest.join(&file.path) } else { dest };
            return match self.format_to_prune(options)? {
                Some(format) => self.convert(format, dest, options),
                None => copy(file, dest, &*self.watcher),
            };
        }
        if let Some(format) = format {
            return self.convert(format, dest, options);
        }
        let unknown = || {
            Error::invalid(format!("the name {} does not say which format to write", dest.display()))
                .hint("give a file name that ends in .safetensors, .pt, .pth or .npz")
        };
        let Some(folder) = self.folder(options)? else {
            part(&self.reader()?, options.key.as_deref(), &Unwatched)?;
            return Err(unknown());
        };
        folder.write(dest, options.overwrite)
    }

    /// Writes the tensors of its state, or of the part at the path `key`, to `out` as safetensors, in bounded memory.
    pub fn stream_safetensors(&self, key: Option<&str>, out: &mut impl Write) -> Result<()> {
        let reader = self.reader()?.watched(Arc::new(Unwatched));
        let tree = &part(&reader, key, &*self.watcher)?;
        formats::stream_safetensors(reader.state(), tree, &|targets| reader.read(targets), out, &*self.watcher)
    }

    /// The format of its one file, if that holds training state which is to be left out.
    fn format_to_prune(&self, options: &ExportOptions) -> Result<Option<Format>> {
        let file = self.files().filter(|_| options.weights_only).and_then(|files| Some((files, files.single()?)));
        let Some(parsed) = file.map(|(files, file)| files.parse(file)).transpose()?.flatten() else { return Ok(None) };
        let format = if parsed.format() == Format::TorchLegacy { Format::Torch } else { parsed.format() };
        Ok(without_training_state(&parsed.state().tree).map(|_| format))
    }

    fn convert(&self, format: Format, dest: &Path, options: &ExportOptions) -> Result<Exported> {
        // The writer reports the progress of the whole.
        let reader = self.reader()?.watched(Arc::new(Unwatched));
        let (state, whole) = (reader.state(), part(&reader, options.key.as_deref(), &*self.watcher)?);
        let pruned = options.weights_only.then(|| without_training_state(&whole)).flatten();
        if pruned.as_ref().is_some_and(|pruned| pruned.tensors().is_empty() && !whole.tensors().is_empty()) {
            return Err(Error::not_found(format!(
                "{} has no weights: all its tensors are for training",
                reader.label()
            ))
            .hint("export it whole"));
        }
        let tree = pruned.as_ref().unwrap_or(&whole);
        let staged = Staged::file(dest)?;
        let mut file = create(&staged.path, false, dest)?;
        let notes = formats::write(format, state, tree, &|targets| reader.read(targets), &mut file, &*self.watcher)?;
        let size = finish(file).map_err(|cause| file_error("write", dest, &cause))?;
        notes.iter().for_each(|note| self.watcher.warning(note));
        for unread in reader.unread() {
            self.watcher.warning(&format!(
                "converting {} leaves out {unread}\nhint: an export with no key and the same suffix keeps every byte",
                reader.label()
            ));
        }
        staged.publish(size)
    }
}

/// The value at `key`. A module that was pickled whole becomes its state dict, which is what other programs load.
fn part<'a>(reader: &'a Reader, key: Option<&str>, watcher: &dyn Watcher) -> Result<Cow<'a, Value>> {
    let tree = &reader.state().tree;
    let no_key = |key| {
        Error::not_found(format!("{} has no key {key:?}", reader.label())).hint("`tensorkeep show` lists its tree")
    };
    let part = key.map_or(Ok(tree), |key| subtree(tree, key).ok_or_else(|| no_key(key)))?;
    let converted = formats::with_state_dicts(part);
    if converted.is_some() {
        watcher.warning(&format!("{} holds a pickled module, of which only the state dict is written", reader.label()));
    }
    Ok(converted.map_or(Cow::Borrowed(part), Cow::Owned))
}

fn means_directory(dest: &Path) -> bool {
    dest.is_dir() || dest.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// Whether `dest` asks for no other format than the one that `files` have.
fn is_already(files: &Files, dest: &Path, format: Format) -> Result<bool> {
    let Some(file) = files.single() else { return Ok(false) };
    if Path::new(&file.path).extension() == dest.extension() {
        return Ok(true);
    }
    let own = files.parse(file)?.map(|parsed| parsed.format());
    Ok(own == Some(format) || (own, format) == (Some(Format::TorchLegacy), Format::Torch))
}

/// Finds the value at `path`. A key may itself contain slashes.
fn subtree<'a>(tree: &'a Value, path: &str) -> Option<&'a Value> {
    tree.children().into_iter().find_map(|(step, child)| match path.strip_prefix(&step)? {
        "" | "/" => Some(child),
        rest => subtree(child, rest.strip_prefix('/')?),
    })
}

fn copy(file: &FileEntry, dest: &Path, watcher: &dyn Watcher) -> Result<Exported> {
    let staged = Staged::file(dest)?;
    copy_file(file, &staged.path, dest, &Task::new(watcher, "exporting", file.size))?;
    staged.publish(file.size)
}

fn copy_file(entry: &FileEntry, path: &Path, shown: &Path, task: &Task) -> Result<()> {
    let failed = |cause| file_error("write", shown, &cause);
    let mut file = create(path, entry.executable, shown)?;
    entry.stream(task, |bytes| file.write_all(bytes).map_err(failed))?;
    finish(file).map(drop).map_err(failed)
}
