//! Where a store's objects live. A key is a `/`-joined path below the store, such as `packs/3fa9…`.

pub(crate) mod cache;
mod direct;
mod directory;
#[doc(hidden)]
pub mod doctor;
mod naming;
pub(crate) mod remote;
mod scratch;
mod temporary;

use std::collections::HashSet;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

pub use directory::Directory;
pub use remote::Bucket as S3;
pub use scratch::Scratch;
pub(crate) use temporary::{ProcessId, this_machine};

use crate::util::environment::expand_home;
use crate::util::error::{Error, Result};
use crate::util::watch::Watcher;

/// The file that marks a location as a store.
pub(crate) const MARKER: &str = "tensorkeep.json";

/// The operations that the commit and clean-up protocol needs. An object never changes once it is visible.
pub trait Storage: Send + Sync {
    /// Where this is, for messages.
    fn location(&self) -> String;

    /// The location to reopen it with, in case [`location`](Self::location) is lossy.
    fn exact_location(&self) -> OsString {
        self.location().into()
    }

    /// Whether each call crosses a network, so that it pays to batch calls, run them in parallel, and cache results.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether something else may delete objects by their age, as happens on a cluster's scratch space.
    fn may_be_purged(&self) -> bool {
        false
    }

    /// Rewrites a small object atomically with the same bytes, to reset its age where objects may be purged.
    fn renew(&self, _key: &str) -> Result<()> {
        Ok(())
    }

    /// The same storage with waits that `watcher` can interrupt, if it has such waits.
    fn watched(&self, _watcher: &Arc<dyn Watcher>) -> Option<Arc<dyn Storage>> {
        None
    }

    /// The names directly under `prefix` (`""` for the top), in any order. A prefix that does not exist has none.
    fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// Like [`list`](Self::list), but may leave out the names that sort no later than `after`.
    fn list_after(&self, prefix: &str, _after: &str) -> Result<Vec<String>> {
        self.list(prefix)
    }

    /// The objects directly under `prefix`, with their sizes.
    fn sizes(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let size_of = |name: &str| self.stat(&format!("{prefix}/{name}")).map(|stat| stat.map_or(0, |stat| stat.size));
        self.list(prefix)?.into_iter().map(|name| size_of(&name).map(|size| (name, size))).collect()
    }

    /// The size and age of an object, if it exists.
    fn stat(&self, key: &str) -> Result<Option<Stat>>;

    /// A whole object, if it exists.
    fn read(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Several whole objects, in the order of their keys.
    fn read_many(&self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        keys.iter().map(|key| self.read(key)).collect()
    }

    /// Fills `buffer` from `offset` on. Returns `false` if the object is missing or too short.
    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool>;

    /// Like [`read_at`](Self::read_at), for bulk data. Returns the range of `scratch` that holds it.
    fn read_bulk(&self, key: &str, offset: u64, length: usize, scratch: &mut Scratch) -> Result<Option<Range<usize>>> {
        Ok(self.read_at(key, offset, scratch.first(length))?.then_some(0..length))
    }

    /// Creates an object unless the key is taken, atomically and durably. An error means that it must not be relied on.
    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation>;

    /// Returns `false` once [`create`](Self::create) has had to fall back to a method that is not atomic.
    fn creates_atomically(&self) -> bool {
        true
    }

    /// Makes durable whatever any process has created directly under `prefix`.
    fn sync(&self, prefix: &str) -> Result<()>;

    /// Starts an object under a key that nobody has used. It need not be visible before [`publish`](Self::publish).
    fn upload(&self, key: &str) -> Result<Box<dyn Upload>>;

    /// Makes finished uploads visible, durably. Returns the keys of those that a [`sweep`](Self::sweep) deleted first.
    fn publish(&self, keys: &[String]) -> Result<Vec<String>>;

    /// Frees the resources of an upload, whether or not it succeeded. A published object stays.
    fn release(&self, key: &str);

    /// Frees what the uploads of dead processes left directly under `prefix`.
    fn sweep(&self, prefix: &str) -> Result<Sweep>;

    /// Deletes an object. It is not an error if the object is missing.
    fn delete(&self, key: &str) -> Result<()>;
}

/// An object being written.
pub trait Upload: Send {
    /// Adds bytes at the end.
    fn append(&mut self, bytes: &[u8]) -> Result<()>;

    /// Returns once the bytes are durable.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// The result of [`Storage::stat`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stat {
    /// In bytes.
    pub size: u64,
    /// A change shows tampering. It counts as an age only where objects [may be purged](Storage::may_be_purged).
    pub modified: SystemTime,
}

/// How [`Storage::create`] ended. In each case, whatever is now under the key is durable.
#[derive(Debug)]
pub enum Creation {
    /// This call created the object.
    Created,
    /// The key is taken, perhaps by an earlier copy of this very request.
    Taken,
    /// The request may or may not have been carried out.
    Unknown(Error),
}

/// What [`Storage::sweep`] found.
#[derive(Debug, Default)]
pub struct Sweep {
    /// Bytes freed.
    pub freed: u64,
    /// Keys whose writers seem to be alive. Clean-up spares them to save those writers work. Safety does not need it.
    pub in_progress: HashSet<String>,
}

/// The storage that a location names. This sends no request, and writes nothing.
pub(crate) fn open(location: &Path) -> Result<Arc<dyn Storage>> {
    if let Some(url) = url_in(location)? {
        return Ok(Arc::new(S3::new(&url)?));
    }
    Ok(Arc::new(Directory::new(expand_home(location))?))
}

/// The location as a URL of any scheme, unless it is a directory.
pub(crate) fn url_in(location: &Path) -> Result<Option<String>> {
    let text = location.to_string_lossy();
    if text.is_empty() || text.contains('\0') {
        return Err(Error::invalid(format!("{text:?} is not a valid location for a store")).hint("give a directory"));
    }
    let Some((scheme, rest)) = text.trim_start().split_once(":/") else { return Ok(None) };
    let consists_of = |others: &str| scheme.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
    // A URL that went through a path type has lost a slash. A scheme of one letter is a Windows drive.
    let is_url = scheme.len() != 1 && (consists_of("") || (rest.starts_with('/') && consists_of("+-._:")));
    Ok(is_url.then(|| text.trim_start().into()))
}
