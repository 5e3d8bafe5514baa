//! Finds the files that a path stands for.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use super::{FileEntry, Files, StableFile};
use crate::interop::reader::shards;
use crate::schema::layout::MARKER;
use crate::util::environment::{lossy_name, names_in};
use crate::util::error::{Error, ErrorKind, Result, file_error};
use crate::util::watch::Watcher;

impl Files {
    /// A file, all files under a directory, or else the siblings whose names begin with the path's and a dot.
    ///
    /// An index of shards brings its shards. Links are followed. `.git` and stores are left out, with a warning.
    pub fn at(path: &Path, watcher: &dyn Watcher) -> Result<Self> {
        match fs::metadata(path) {
            Ok(seen) if seen.is_dir() => Self::under(path, watcher, |_| true),
            Ok(seen) if seen.is_file() => {
                let handle = File::open(path).map_err(|cause| file_error("read", path, &cause))?;
                Self::from_handle(path, handle)?.with_shards(path, watcher)
            }
            Ok(_) => Err(Error::new(ErrorKind::Unsupported, format!("{} is not a regular file", path.display()))
                .hint("save its bytes to a file first")),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Self::with_prefix(path, watcher),
            Err(cause) => Err(file_error("read", path, &cause)),
        }
    }

    /// All files under those entries of `directory` whose names `wanted` accepts.
    pub(crate) fn under(directory: &Path, watcher: &dyn Watcher, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        if directory.join(MARKER).exists() {
            return Err(Error::invalid(format!("{} is a store, not a checkpoint", directory.display()))
                .hint("open it as the store, and give a ref"));
        }
        let mut walk = Walk { watcher, ancestors: Vec::new(), entries: Vec::new() };
        walk.directory(directory, "", &wanted)?;
        Self::of_directory(directory, walk.entries)
    }

    /// The files at these relative paths.
    pub(crate) fn named<'a>(directory: &Path, names: impl Iterator<Item = &'a String>) -> Result<Self> {
        let entry = |name: &String| {
            let path = directory.join(name);
            let seen = fs::metadata(&path).map_err(|cause| file_error("read", &path, &cause))?;
            Ok(StableFile::unopened(path, seen).into_entry(name.clone()))
        };
        Self::of_directory(directory, names.map(entry).collect::<Result<_>>()?)
    }

    fn with_prefix(path: &Path, watcher: &dyn Watcher) -> Result<Self> {
        let missing = || no_such_path(path);
        let name = path.file_name().and_then(|name| name.to_str()).ok_or_else(missing)?;
        // The temporary files of an unfinished save to the path itself do not count.
        let is_sibling = |sibling: &str| {
            let suffix = sibling.strip_prefix(name).and_then(|rest| rest.strip_prefix('.'));
            suffix.is_some_and(|suffix| !matches!(suffix, "tmp" | "temp" | "part" | "partial" | "lock" | "bak" | "old"))
        };
        let parent = parent_of(path);
        if !names_in(parent).unwrap_or_default().iter().any(|path| is_sibling(&lossy_name(path))) {
            return Err(missing());
        }
        Ok(Self { location: location_of(path), name: name.into(), ..Self::under(parent, watcher, is_sibling)? })
    }

    fn with_shards(self, path: &Path, watcher: &dyn Watcher) -> Result<Self> {
        let index = self.single().filter(|entry| shards::is_index(&entry.path));
        let Some(index) = index.map(|index| shards::read_index(&self, index)).transpose()?.flatten() else {
            return Ok(self);
        };
        let wanted = |name: &str| name == self.name || index.iter().any(|(_, shard)| shard == name);
        Self::under(parent_of(path), watcher, wanted)
    }
}

struct Walk<'a> {
    watcher: &'a dyn Watcher,
    ancestors: Vec<PathBuf>,
    entries: Vec<FileEntry>,
}

impl Walk<'_> {
    fn directory(&mut self, directory: &Path, prefix: &str, wanted: &dyn Fn(&str) -> bool) -> Result<()> {
        self.ancestors.push(directory.canonicalize().map_err(|cause| file_error("read", directory, &cause))?);
        for path in names_in(directory)?.into_iter().filter(|path| wanted(&lossy_name(path))) {
            if self.watcher.interrupted() {
                return Err(Error::interrupted());
            }
            let relative = format!("{prefix}{}", name_of(&path)?);
            match self.look_at(&path)? {
                Ok(seen) if seen.is_dir() => self.directory(&path, &format!("{relative}/"), &|_| true)?,
                Ok(seen) => self.entries.push(StableFile::unopened(path, seen).into_entry(relative)),
                Err(reason) => self.watcher.warning(&format!("leaving out {}: {reason}", path.display())),
            }
        }
        self.ancestors.pop();
        Ok(())
    }

    /// The inner error is a reason to leave it out.
    fn look_at(&self, path: &Path) -> Result<Result<Metadata, &'static str>> {
        Ok(match fs::metadata(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && path.is_symlink() => Err("it links to nothing"),
            Err(cause) => return Err(file_error("read", path, &cause)),
            Ok(seen) if seen.is_file() => Ok(seen),
            Ok(seen) if !seen.is_dir() => Err("it is not a regular file"),
            Ok(_) if path.canonicalize().is_ok_and(|real| self.ancestors.contains(&real)) => {
                Err("it links to a directory above it")
            }
            Ok(_) if path.ends_with(".git") => Err("it is a git repository"),
            Ok(_) if path.join(MARKER).exists() => Err("it is a store"),
            Ok(seen) => Ok(seen),
        })
    }
}

pub(crate) fn no_such_path(path: &Path) -> Error {
    let text = path.to_string_lossy();
    let error = Error::not_found(format!("there is no file or directory {text}"));
    if text.trim() == text { error } else { error.hint(format!("{text:?} begins or ends with white space")) }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(super) fn location_of(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    absolute.components().collect::<PathBuf>().to_string_lossy().into_owned()
}

pub(super) fn name_of(path: &Path) -> Result<String> {
    let real = || Some(path.canonicalize().ok()?.file_name()?.to_owned());
    path.file_name().map(Into::into).or_else(real).unwrap_or_default().into_string().map_err(|_| {
        Error::new(ErrorKind::Unsupported, format!("the name of {} is not valid Unicode", path.display()))
            .hint("rename it")
    })
}
