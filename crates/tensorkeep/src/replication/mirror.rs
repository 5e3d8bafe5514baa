//! A second store, which need not be reachable when training starts.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::chunks::Context;
use crate::schema::layout;
use crate::util::error::{Error, Result};

/// A second store that is kept up to date in the background.
#[derive(Clone)]
pub struct Mirror {
    location: PathBuf,
    store: Arc<OnceLock<Context>>,
}

impl Mirror {
    /// Fails for a location that can never be a store, but not for one that is out of reach just now.
    pub fn at(location: impl AsRef<Path>) -> Result<Self> {
        match Context::open(location.as_ref()) {
            Ok(store) => Ok(Self::of(store)),
            Err(error) if error.is_storage() => Ok(Self { location: location.as_ref().into(), store: Arc::default() }),
            Err(error) => Err(error.context("cannot use the mirror")),
        }
    }

    pub(crate) fn of(store: Context) -> Self {
        Self { location: store.storage.exact_location().into(), store: Arc::new(store.into()) }
    }

    pub(crate) fn check_differs_from(&self, store: &Context) -> Result<()> {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        match real(&self.location) == real(store.storage.exact_location().as_ref()) {
            true => Err(Error::invalid(format!("the mirror {self} is the store itself")).hint("give a second store")),
            false => Ok(()),
        }
    }

    /// Opens the mirror, which reports to the same watcher as `local`.
    pub(crate) fn open(&self, local: &Context) -> Result<Context> {
        let store = match self.store.get() {
            Some(store) => store,
            None => Context::open(&self.location).map(|store| self.store.get_or_init(|| store))?,
        };
        Ok(store.watched(local.watcher.clone()))
    }

    /// Makes the store if there is none, with a warning if it may lie where a file system should have been mounted.
    pub(crate) fn ensure(&self, local: &Context) -> Result<Context> {
        let mirror = self.open(local)?;
        let suspect = bare_mount_point(&mirror, local);
        layout::ensure(&*mirror.storage)?;
        if let Some(directory) = suspect {
            local.watcher.warning(&format!(
                "the mirror {self} is a new store, made in the empty directory {}\n\
                 hint: if a file system should be mounted there, stop and mount it: it may hold the checkpoints to resume from",
                directory.display()
            ));
        }
        Ok(mirror)
    }
}

/// The empty directory that a missing `mirror` would be made under, unless the local store lies there too.
fn bare_mount_point(mirror: &Context, local: &Context) -> Option<PathBuf> {
    let path = PathBuf::from(mirror.storage.exact_location());
    if mirror.storage.is_remote() || path.exists() {
        return None;
    }
    let directory = path.ancestors().find(|ancestor| ancestor.exists())?;
    let is_empty = directory.read_dir().ok()?.next().is_none();
    (is_empty && !Path::new(&local.storage.exact_location()).starts_with(directory)).then(|| directory.into())
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.display().fmt(f)
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mirror").field(&self.location).finish()
    }
}
