//! Environment variables, the home and cache directories, and small helpers for paths.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::error::{Result, file_error};

/// An empty variable counts as not set.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// The environment at one moment. It has no `Debug`, since it holds secrets.
pub(crate) struct Variables(HashMap<String, OsString>);

impl Variables {
    pub fn current() -> Self {
        let name_of = |name: OsString| {
            // Windows does not tell upper from lower case.
            name.into_string().ok().map(|name| if cfg!(windows) { name.to_ascii_uppercase() } else { name })
        };
        std::env::vars_os().filter_map(|(name, value)| Some((name_of(name)?, value))).collect()
    }

    /// Whether the variable is there, even if it is empty.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The trimmed value. An empty one counts as not set. One that is not Unicode reads as U+FFFD.
    pub fn get(&self, name: &str) -> Option<&str> {
        Some(self.0.get(name)?.to_str().unwrap_or("\u{fffd}").trim()).filter(|value| !value.is_empty())
    }

    pub fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|it| value.eq_ignore_ascii_case(it)))
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.get(name).filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    /// Where `PATH` has this program. On Windows, the clouds' tools are batch files.
    pub fn program(&self, name: &str) -> Option<String> {
        let name = if cfg!(windows) { format!("{name}.cmd") } else { name.into() };
        let mut paths = std::env::split_paths(self.0.get("PATH")?).map(|directory| directory.join(&name));
        paths.find(|path| path.is_absolute() && path.is_file())?.into_os_string().into_string().ok()
    }
}

impl<N: Into<String>, V: Into<OsString>> FromIterator<(N, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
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
