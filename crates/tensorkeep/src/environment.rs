//! The places that the user's environment names.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// An empty one counts as not set.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub(crate) fn expand_home(path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| path.into())
}

/// The directory for what can be fetched or worked out again.
pub(crate) fn cache_root() -> Option<PathBuf> {
    let own = variable("TENSORKEEP_CACHE").map(|path| expand_home(Path::new(&path)));
    let shared = variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    own.or_else(|| Some(shared.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("tensorkeep")))
}
