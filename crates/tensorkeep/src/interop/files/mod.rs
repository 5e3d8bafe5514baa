//! Files that some library wrote, wherever they lie: on disk, in the download cache, or in a checkpoint.

mod capture;
mod disk;
mod hash_cache;
mod hold;
mod identity;
mod joined;
mod pointers;
mod stored;
mod walk;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

pub(crate) use capture::save_files;
use disk::StableFile;
pub(crate) use disk::{OnDisk, Stamp};
pub(crate) use identity::record_files;
use serde::Serialize;
pub(crate) use walk::no_such_path;

use super::reader::Reader;
use crate::formats::{Bytes, Format, TensorFile};
use crate::schema::record::Details;
use crate::util::error::{Error, Result};
use crate::util::file_names;

/// One file, or several with their relative paths. Nothing is read until it is needed.
///
/// A file on disk must stay as it was when this was made: reading one that has changed since is an error.
#[derive(Clone)]
pub struct Files {
    /// Sorted by path.
    entries: Vec<FileEntry>,
    /// Their location, without secrets, so that it can be shown and stored.
    location: String,
    /// The last part of their path.
    name: String,
    is_directory: bool,
}

/// One file of a [`Files`].
#[derive(Clone, Serialize)]
pub struct FileEntry {
    /// Relative, with `/` between its parts.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// Whether it may be run.
    pub executable: bool,
    #[serde(skip)]
    pub(crate) bytes: Arc<dyn Bytes>,
    #[serde(skip)]
    pub(crate) on_disk: Option<OnDisk>,
}

impl Files {
    /// A file that is already open, and so outlasts its renaming or deletion. `path` is what to record it as.
    pub fn from_handle(path: &Path, handle: File) -> Result<Self> {
        let name = walk::name_of(path)?;
        let entry = StableFile::from_handle(path, handle)?.into_entry(name.clone());
        Ok(Self { entries: vec![entry], location: walk::location_of(path), name, is_directory: false })
    }

    /// Open files, each with its path relative to `directory`, which is what to record them as.
    pub fn from_handles(directory: &Path, handles: impl IntoIterator<Item = (String, File)>) -> Result<Self> {
        let entry = |(path, handle): (String, File)| {
            file_names::check_relative(&path)?;
            Ok(StableFile::from_handle(&directory.join(&path), handle)?.into_entry(path))
        };
        Self::of_directory(directory, handles.into_iter().map(entry).collect::<Result<_>>()?)
    }

    fn of_directory(directory: &Path, mut entries: Vec<FileEntry>) -> Result<Self> {
        if entries.is_empty() {
            return Err(Error::not_found(format!("{} holds no files", directory.display())));
        }
        entries.sort_by(|one, other| one.path.cmp(&other.path));
        if let Some([twice, _]) = entries.windows(2).find(|pair| pair[0].path == pair[1].path) {
            return Err(Error::invalid(format!("{:?} is given twice", twice.path)));
        }
        let (location, name) = (walk::location_of(directory), walk::name_of(directory)?);
        Ok(Self { entries, location, name, is_directory: true })
    }

    /// A downloaded file, known by its URL.
    pub(crate) fn downloaded(url: &str, name: &str, handle: File) -> Result<Self> {
        let entry = StableFile::from_handle(Path::new(url), handle)?.into_entry(name.into());
        Ok(Self { entries: vec![entry], location: url.into(), name: name.into(), is_directory: false })
    }

    /// These files, and those of `other` with these `names`.
    pub(crate) fn with(&self, other: &Self, names: &[String]) -> Self {
        let mut all = self.clone();
        all.entries.extend(names.iter().filter_map(|name| other.get(name)).cloned());
        all.entries.sort_by(|one, other| one.path.cmp(&other.path));
        all
    }

    /// Each file by itself, with its relative path.
    pub(crate) fn each(&self) -> impl Iterator<Item = (String, Self)> {
        self.entries.iter().map(|entry| {
            let (location, name) = (self.label_of(entry), entry.path.clone());
            (name.clone(), Self { entries: vec![entry.clone()], location, name, is_directory: false })
        })
    }

    /// The files, sorted by path.
    pub fn entries(&self) -> &[FileEntry] {
        &self.entries
    }

    /// Where they are: an absolute path, a URL without login and query, or a checkpoint's label.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Their total size in bytes.
    pub fn size(&self) -> u64 {
        self.entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.size))
    }

    /// The only file, unless these are the files of a directory.
    pub fn single(&self) -> Option<&FileEntry> {
        self.entries.first().filter(|_| !self.is_directory && self.entries.len() == 1)
    }

    pub(crate) fn get(&self, path: &str) -> Option<&FileEntry> {
        self.entries.iter().find(|entry| entry.path == path)
    }

    /// How messages name one of them.
    pub(crate) fn label_of(&self, entry: &FileEntry) -> String {
        if self.single().is_some() { self.location.clone() } else { format!("{} in {}", entry.path, self.location) }
    }

    /// `None` if it is in no tensor format.
    pub(crate) fn parse(&self, entry: &FileEntry) -> Result<Option<TensorFile>> {
        TensorFile::open(entry.bytes.clone(), &self.label_of(entry))
    }

    /// The name, step and framework that their name and, given a `reader` of them, their content suggest.
    pub fn details(&self, reader: Option<&Reader>) -> Details {
        let framework = reader.and_then(Reader::format).and_then(|format| match format {
            Format::Torch | Format::TorchLegacy => Some("torch".into()),
            Format::Npy | Format::Npz => Some("numpy".into()),
            Format::Safetensors => None,
        });
        let step = file_names::step_in(&self.name).or_else(|| reader?.step_entry());
        Details { step, name: file_names::checkpoint_name(&self.name), framework, ..Details::default() }
    }
}
