//! Writes a source out: files byte for byte, or state in another library's format.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::files::{FileEntry, Files};
use super::reader::Reader;
use super::source::OpenedSource;
use crate::formats::{self, Format};
use crate::tree::{Target, Value};
use crate::util::environment::expand_home;
use crate::util::error::{Error, ErrorKind, Result, file_error};
use crate::util::id::Id;
use crate::util::parallel::Task;
use crate::util::watch::{Unwatched, Watcher};
use crate::util::{file_names, system};

/// What an export wrote.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The file or directory.
    pub path: PathBuf,
    /// Its size in bytes.
    pub size: u64,
}

impl OpenedSource {
    /// Writes state, or its part at the path `key`, as the suffix of `dest` says. Files come out byte for byte, unless
    /// the suffix names another tensor format. Without such a suffix, state that lists its `files` becomes a directory.
    ///
    /// `dest` appears whole or not at all. It may replace a file or an empty directory.
    pub fn export(&self, dest: &Path, key: Option<&str>) -> Result<Exported> {
        if dest.as_os_str().is_empty() {
            return Err(Error::invalid("the destination is empty").hint("give the path to write to"));
        }
        let (dest, watcher) = (&expand_home(dest), &*self.watcher);
        let format = Format::for_suffix(dest).filter(|_| !means_directory(dest));
        match (self.files().filter(|_| key.is_none()), format) {
            (Some(files), None) => copy(files, dest, watcher),
            (Some(files), Some(format)) if is_already(files, dest, format)? => copy(files, dest, watcher),
            (_, Some(format)) => self.convert(format, dest, key),
            (_, None) => {
                let reader = self.reader()?.watched(Arc::new(Unwatched));
                if let Some(files) = listed_files(&reader.state().tree).filter(|_| key.is_none()) {
                    return write_listed(&reader, &files, dest, watcher);
                }
                Err(Error::invalid(format!("the name {} does not say which format to write", dest.display()))
                    .hint("give a file name that ends in .safetensors, .pt, .pth or .npz"))
            }
        }
    }

    /// Writes the tensors of its state, or of the part at the path `key`, to `out` as safetensors, in bounded memory.
    pub fn stream_safetensors(&self, key: Option<&str>, out: &mut impl Write) -> Result<()> {
        let reader = self.reader()?.watched(Arc::new(Unwatched));
        let tree = &part(&reader, key, &*self.watcher)?;
        formats::stream_safetensors(reader.state(), tree, &|targets| reader.read(targets), out, &*self.watcher)
    }

    fn convert(&self, format: Format, dest: &Path, key: Option<&str>) -> Result<Exported> {
        // The writer reports the progress of the whole.
        let reader = self.reader()?.watched(Arc::new(Unwatched));
        let (state, tree) = (reader.state(), &part(&reader, key, &*self.watcher)?);
        let staged = Staged::beside(dest, false)?;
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

/// The content of one file, when a state is exported as a directory.
enum Content<'a> {
    Bytes(&'a [u8]),
    BulkBytes(usize),
    Tree(Format, &'a Value),
}

/// The entry `files`, if it maps each name to bytes or to the key of another entry.
fn listed_files(tree: &Value) -> Option<Vec<(&str, Content<'_>)>> {
    let Value::Dict(entries) = tree.get("files")? else { return None };
    let listed = entries.iter().map(|(name, value)| {
        let Value::Str(name) = name else { return None };
        let content = match (value, value.plain()) {
            (Value::Bytes(bytes), _) => Content::Bytes(bytes),
            (Value::Str(key), _) => Content::Tree(Format::for_suffix(Path::new(name))?, tree.get(key)?),
            (Value::Tagged(tagged), &Value::Tensor(tensor)) if tagged.tag == "bytes" => Content::BulkBytes(tensor),
            _ => return None,
        };
        Some((name.as_str(), content))
    });
    listed.collect::<Option<Vec<_>>>().filter(|files| !files.is_empty())
}

fn write_listed(reader: &Reader, files: &[(&str, Content)], dest: &Path, watcher: &dyn Watcher) -> Result<Exported> {
    files.iter().try_for_each(|(name, _)| file_names::check_relative(name))?;
    let (state, read) = (reader.state(), |targets: Vec<Target>| reader.read(targets));
    let staged = Staged::beside(dest, true)?;
    let mut size = 0;
    for (name, content) in files {
        let (path, shown) = (staged.path.join(name), dest.join(name));
        let failed = |cause| file_error("write", &shown, &cause);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        let mut file = create(&path, false, &shown)?;
        match *content {
            Content::Bytes(bytes) => file.write_all(bytes).map_err(failed)?,
            Content::BulkBytes(tensor) => formats::write_bytes(state, tensor, &read, &mut file, watcher)?,
            Content::Tree(format, tree) => formats::write(format, state, tree, &read, &mut file, watcher)?
                .iter()
                .for_each(|note| watcher.warning(note)),
        }
        size += finish(file).map_err(failed)?;
    }
    staged.sync_parents_of(files.iter().map(|(name, _)| *name))?;
    staged.publish(size)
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

fn copy(files: &Files, dest: &Path, watcher: &dyn Watcher) -> Result<Exported> {
    files.entries().iter().try_for_each(|entry| file_names::check_relative(&entry.path))?;
    let task = Task::new(watcher, "exporting", files.size());
    if let Some(entry) = files.single() {
        let dest = if means_directory(dest) { &dest.join(&entry.path) } else { dest };
        let staged = Staged::beside(dest, false)?;
        copy_file(entry, &staged.path, dest, &task)?;
        return staged.publish(entry.size);
    }
    let staged = Staged::beside(dest, true)?;
    for entry in files.entries() {
        let (path, shown) = (staged.path.join(&entry.path), dest.join(&entry.path));
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|cause| file_error("write", &shown, &cause))?;
        copy_file(entry, &path, &shown, &task)?;
    }
    staged.sync_parents_of(files.entries().iter().map(|entry| entry.path.as_str()))?;
    staged.publish(files.size())
}

fn copy_file(entry: &FileEntry, path: &Path, shown: &Path, task: &Task) -> Result<()> {
    let failed = |cause| file_error("write", shown, &cause);
    let mut file = create(path, entry.executable, shown)?;
    entry.stream(task, |bytes| file.write_all(bytes).map_err(failed))?;
    finish(file).map(drop).map_err(failed)
}

fn create(path: &Path, executable: bool, shown: &Path) -> Result<File> {
    let mut options = OpenOptions::new();
    if executable {
        system::make_executable(&mut options);
    }
    let created = options.read(true).write(true).create_new(true).open(path);
    created.map_err(|cause| file_error("write", shown, &cause))
}

/// Makes it durable, and returns its size.
fn finish(file: File) -> io::Result<u64> {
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
struct Staged<'a> {
    dest: &'a Path,
    parent: PathBuf,
    path: PathBuf,
}

impl<'a> Staged<'a> {
    fn beside(dest: &'a Path, is_directory: bool) -> Result<Self> {
        let obstacle = match fs::metadata(dest) {
            Err(_) => None,
            Ok(seen) if !is_directory => (!seen.is_file()).then_some("is not a regular file"),
            Ok(_) => fs::read_dir(dest)
                .map_or(true, |mut entries| entries.next().is_some())
                .then_some("is not an empty directory"),
        };
        if let Some(obstacle) = obstacle {
            return Err(Error::new(ErrorKind::Conflict, format!("{} exists, and {obstacle}", dest.display()))
                .hint("choose another destination, or remove it first"));
        }
        let failed = |cause| file_error("write", dest, &cause);
        let absolute = std::path::absolute(dest).map_err(failed)?;
        let parent = absolute.parent().unwrap_or(&absolute).to_owned();
        fs::create_dir_all(&parent).map_err(failed)?;
        Ok(Self { dest, path: parent.join(format!(".tensorkeep-{}.tmp", Id::random()?)), parent })
    }

    fn sync_parents_of<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<()> {
        let directories: BTreeSet<_> = names.flat_map(|name| Path::new(name).ancestors().skip(1)).collect();
        directories.into_iter().try_for_each(|directory| sync_directory(&self.path.join(directory)))
    }

    fn publish(self, size: u64) -> Result<Exported> {
        let renamed = std::path::absolute(self.dest).and_then(|dest| fs::rename(&self.path, dest));
        renamed.map_err(|cause| file_error("write", self.dest, &cause))?;
        sync_directory(&self.parent)?;
        Ok(Exported { path: self.dest.into(), size })
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path).or_else(|_| fs::remove_dir_all(&self.path));
    }
}
