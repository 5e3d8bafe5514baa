//! Environment variables, the home and cache directories, and small helpers for paths.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::error::{Result, file_error};

/// An empty variable counts as not set.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub(crate) fn expand_home(path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| path.into())
}

/// The cache directory. Everything in it can be downloaded or computed again.
pub(crate) fn cache_root() -> Option<PathBuf> {
    let own = variable("TENSORKEEP_CACHE").map(|path| expand_home(Path::new(&path)));
    let shared = variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    own.or_else(|| Some(shared.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("tensorkeep")))
}

/// The paths in a directory, sorted.
pub(crate) fn names_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let paths = std::fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.map_err(|cause| file_error("list", directory, &cause))?;
    paths.sort();
    Ok(paths)
}

pub(crate) fn lossy_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
