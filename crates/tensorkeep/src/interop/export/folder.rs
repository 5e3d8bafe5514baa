//! The directory that a source stands for: its files, those that its state lists, or a Hugging Face model's folder.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use super::staged::{Staged, create, finish};
use super::{ExportOptions, Exported, copy_file, subtree, without_training_state};
use crate::formats::{self, Format};
use crate::interop::files::Files;
use crate::interop::reader::{Reader, dcp};
use crate::interop::source::OpenedSource;
use crate::tree::{Target, Value};
use crate::util::error::{Error, Result, file_error};
use crate::util::file_names;
use crate::util::parallel::Task;
use crate::util::watch::{Unwatched, Watcher};

/// The entry of a state's `resume` that describes the folders of its models.
const FOLDERS: &str = "folders";

/// The files of a directory that has not been written yet.
pub struct Folder {
    files: Vec<(String, Content)>,
    /// The source's state, unless the source is files.
    reader: Option<Reader>,
    watcher: Arc<dyn Watcher>,
}

enum Content {
    File(Files),
    Bytes(Vec<u8>),
    BulkBytes(usize),
    Tree(Format, Value),
}

impl OpenedSource {
    /// The directory that an export would write, if this source is one or stands for one.
    pub fn folder(&self, options: &ExportOptions) -> Result<Option<Folder>> {
        let (key, watcher) = (options.key.as_deref(), self.watcher.clone());
        let (mut files, reader) = match self.files() {
            Some(files) if key.is_some() || files.single().is_some() => return Ok(None),
            Some(files) => (files.each().map(|(path, file)| (path, Content::File(file))).collect(), None),
            None => {
                let reader = self.reader()?.watched(Arc::new(Unwatched));
                let listed = listed_files(&reader.state().tree).filter(|_| key.is_none());
                let mut files = listed.unwrap_or_default();
                // A sharded trainer lists its small files, and its model's folder has the weights.
                let mut of_model = model_folder(&reader, key)?.unwrap_or_default();
                of_model.retain(|(name, _)| files.iter().all(|(listed, _)| listed != name));
                files.append(&mut of_model);
                if files.is_empty() {
                    return Ok(None);
                }
                (files, Some(reader))
            }
        };
        if options.weights_only {
            files.retain(|(name, _)| !file_names::is_only_for_training(name) && !dcp::layout::is_of_optimizer(name));
            self.warn_of_inseparable_state();
        }
        files.iter().try_for_each(|(name, _)| file_names::check_relative(name))?;
        Ok(Some(Folder { files, reader, watcher }))
    }

    /// DCP puts weights and training state into the same files.
    fn warn_of_inseparable_state(&self) {
        let Some(files) = self.files().filter(|files| dcp::layout::is_one_directory(files)) else { return };
        if self.reader().is_ok_and(|reader| without_training_state(&reader.state().tree).is_some()) {
            self.watcher.warning(&format!(
                "the files of {} hold training state too, which a copy of them keeps\n\
                 hint: export to a .safetensors or .pt file to leave it out",
                files.location()
            ));
        }
    }
}

impl Folder {
    /// The relative paths of its files.
    pub fn names(&self) -> Vec<&str> {
        self.files.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Opens one of its tensor files, without writing anything.
    pub fn reader(&self, name: &str) -> Result<Reader> {
        match (self.files.iter().find(|(own, _)| own == name).map(|(_, content)| content), &self.reader) {
            (Some(Content::File(file)), _) => Reader::of_files(file, &self.watcher),
            (Some(Content::Tree(_, tree)), Some(reader)) => {
                Ok(reader.with_tree(tree.clone()).watched(self.watcher.clone()))
            }
            _ => Err(Error::not_found(format!("the model's folder has no tensor file {name:?}"))),
        }
    }

    /// Up to `length` bytes from the start of a file. One that is made from a tree has none yet.
    pub fn first_bytes(&self, name: &str, length: u64) -> Result<Vec<u8>> {
        match self.files.iter().find(|(own, _)| own == name).map(|(_, content)| content) {
            Some(Content::File(file)) => {
                let mut bytes = vec![0; file.size().min(length) as usize];
                file.entries().iter().try_for_each(|entry| entry.read_at(0, &mut bytes)).map(|()| bytes)
            }
            Some(Content::Bytes(bytes)) => Ok(bytes.iter().take(length as usize).copied().collect()),
            _ => Ok(Vec::new()),
        }
    }

    /// Writes all files but the weights into `directory`, which the caller has made and will publish.
    pub fn write_without_weights(&self, directory: &Path) -> Result<()> {
        let is_small = |(name, content): &&(String, Content)| match content {
            Content::File(_) => !file_names::is_weights(name) && !name.starts_with("optimizer"),
            Content::Bytes(_) | Content::BulkBytes(_) => true,
            Content::Tree(..) => false,
        };
        self.write_files(self.files.iter().filter(is_small), directory, directory).map(drop)
    }

    pub(super) fn write(&self, dest: &Path, overwrite: bool) -> Result<Exported> {
        if self.files.is_empty() {
            return Err(Error::not_found("there are no weights to export: all its files are for training")
                .hint("export it whole"));
        }
        let staged = Staged::directory(dest, overwrite)?;
        let size = self.write_files(self.files.iter(), &staged.path, dest)?;
        staged.publish_directory(&self.names(), size, overwrite, &*self.watcher)
    }

    fn write_files<'a>(
        &self,
        files: impl Iterator<Item = &'a (String, Content)> + Clone,
        directory: &Path,
        shown: &Path,
    ) -> Result<u64> {
        let (watcher, mut size) = (&*self.watcher, 0);
        let total = files.clone().map(|(_, content)| if let Content::File(file) = content { file.size() } else { 0 });
        let task = Task::new(watcher, "exporting", total.sum());
        for (name, content) in files {
            let (path, shown) = (directory.join(name), shown.join(name));
            let failed = |cause| file_error("write", &shown, &cause);
            path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
            if let Content::File(file) = content {
                file.entries().iter().try_for_each(|entry| copy_file(entry, &path, &shown, &task))?;
                size += file.size();
                continue;
            }
            let reader = self.reader.as_ref().ok_or_else(|| Error::internal("a folder has lost its state"))?;
            let (state, read) = (reader.state(), |targets: Vec<Target>| reader.read(targets));
            let mut file = create(&path, false, &shown)?;
            match content {
                Content::Bytes(bytes) => file.write_all(bytes).map_err(failed)?,
                Content::BulkBytes(tensor) => formats::write_bytes(state, *tensor, &read, &mut file, watcher)?,
                Content::Tree(format, tree) => {
                    formats::write(*format, state, tree, &read, &mut file, watcher)?
                        .iter()
                        .for_each(|note| watcher.warning(note));
                }
                Content::File(_) => {}
            }
            size += finish(file).map_err(failed)?;
        }
        Ok(size)
    }
}

/// The entry `files`, if it maps each name to bytes or to the key of another entry.
fn listed_files(tree: &Value) -> Option<Vec<(String, Content)>> {
    let listed = tree.get("files").filter(|files| matches!(files, Value::Dict(_)))?;
    contents(listed, |value| if let Value::Str(key) = value { tree.get(key).cloned() } else { None })
}

/// Reads a dict of file names. A value that is not bytes is a tensor file, whose tree `find_tree` gives.
fn contents(files: &Value, find_tree: impl Fn(&Value) -> Option<Value>) -> Option<Vec<(String, Content)>> {
    let content = |(name, value): (String, &Value)| {
        let mut unshared = value;
        while let Value::Tagged(tagged) = unshared
            && tagged.tag == "shared"
        {
            unshared = &tagged.value;
        }
        let content = match (unshared, unshared.plain()) {
            (Value::Bytes(bytes), _) => Content::Bytes(bytes.clone()),
            (Value::Tagged(tagged), &Value::Tensor(tensor)) if tagged.tag == "bytes" => Content::BulkBytes(tensor),
            _ => Content::Tree(Format::for_suffix(Path::new(&name))?, find_tree(value)?),
        };
        Some((name, content))
    };
    files.children().into_iter().map(content).collect::<Option<Vec<_>>>().filter(|files| !files.is_empty())
}

/// The folder of the Hugging Face model that a `Checkpointer` saved at `key`, or of its only one.
fn model_folder(reader: &Reader, key: Option<&str>) -> Result<Option<Vec<(String, Content)>>> {
    let (tree, folders) = (&reader.state().tree, reader.state().resume.get(FOLDERS));
    let mut folders = folders.map(Value::children).unwrap_or_default();
    folders.retain(|(path, _)| key.is_none_or(|key| key.trim_end_matches('/') == path));
    let (path, files) = match &folders[..] {
        [] => return Ok(None),
        [only] => only,
        [(one, _), (other, _), ..] => {
            return Err(Error::invalid(format!(
                "{} holds several models, such as {one:?} and {other:?}",
                reader.label()
            ))
            .hint("choose one with --key, or with key= in Python"));
        }
    };
    let tensors: HashMap<_, _> = subtree(tree, path).map(Value::children).unwrap_or_default().into_iter().collect();
    // A weights file maps each of its names to a key of the model's state dict.
    let renamed = |names: &Value| {
        let entry = |(name, key): (String, &Value)| Some((Value::Str(name), (*tensors.get(&key.path_step())?).clone()));
        names.children().into_iter().map(entry).collect::<Option<_>>().map(Value::Dict)
    };
    let damaged = || Error::damaged(format!("{} lacks tensors that the folder of {path:?} names", reader.label()));
    contents(files, renamed).map(Some).ok_or_else(damaged)
}
