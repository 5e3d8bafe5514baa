//! Which files belong to a save or load. A directory often holds older checkpoints and logs besides.

use std::collections::HashMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use super::Used;
use crate::interop::files::{Files, Stamp};
use crate::util::environment::{lossy_name, names_in};
use crate::util::error::Result;
use crate::util::process::lock;
use crate::util::watch::Unwatched;

/// Normalizes a path, whether or not it exists. Links are not resolved, since users know their paths by them.
pub(super) fn absolute(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in std::path::absolute(path).as_deref().unwrap_or(path).components() {
        match part {
            Component::ParentDir if !plain.is_symlink() => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}

fn stamps(directory: &Path) -> HashMap<String, Stamp> {
    let stamp = |path: PathBuf| Some((lossy_name(&path), Stamp::of(&fs::metadata(&path).ok()?)));
    names_in(directory).unwrap_or_default().into_iter().filter_map(stamp).collect()
}

/// What directories held just before a save into them.
#[derive(Default)]
pub(super) struct Directories {
    before: Mutex<HashMap<PathBuf, HashMap<String, Stamp>>>,
}

impl Directories {
    pub fn remember(&self, path: &Path) {
        match path.is_dir().then(|| stamps(path)) {
            Some(stamps) => lock(&self.before).insert(path.into(), stamps),
            None => lock(&self.before).remove(path),
        };
    }

    pub fn saved(&self, used: &Used) -> Result<Files> {
        let before = lock(&self.before).remove(&absolute(&used.path)).unwrap_or_default();
        let stamp_of = |name: &str| fs::metadata(used.path.join(name)).ok().map(|seen| Stamp::of(&seen));
        pick(used, |name| before.get(name).copied() != stamp_of(name))
    }
}

pub(super) fn loaded(used: &Used) -> Result<Files> {
    pick(used, |name| used.path.join(name).is_file())
}

fn pick(used: &Used, by_default: impl Fn(&str) -> bool) -> Result<Files> {
    let path = absolute(&used.path);
    if !path.is_dir() {
        return Files::at(&path, &Unwatched);
    }
    Files::under(&path, &Unwatched, |name| match &used.entries {
        Some(entries) => entries.iter().any(|entry| entry == name),
        None => used.whole || by_default(name),
    })
}
