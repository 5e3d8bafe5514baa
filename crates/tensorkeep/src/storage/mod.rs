//! Where a store's objects live. A key is a `/`-joined path below the store, such as `packs/3fa9…`.

mod directory;
mod temporary;

use std::collections::HashSet;
use std::ffi::OsString;
use std::time::SystemTime;

pub use directory::Directory;

use crate::error::{Error, Result};

/// The operations that the commit and clean-up protocol needs. An object never changes once it is visible.
pub trait Storage: Send + Sync {
    /// Where this is, for messages.
    fn location(&self) -> String;

    /// What opens it again, if [`location`](Self::location) does not.
    fn exact_location(&self) -> OsString {
        self.location().into()
    }

    /// The names directly under `prefix` (`""` for the top), in any order. None if there is no such place.
    fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// The size and age of an object, if it exists.
    fn stat(&self, key: &str) -> Result<Option<Stat>>;

    /// A whole object, if it exists.
    fn read(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Fills `buffer` from `offset` on. Returns `false` if the object is missing or too short.
    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool>;

    /// Creates an object unless the key is taken, atomically and durably. An error means that it must not be relied on.
    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation>;

    /// Makes durable whatever any process has created directly under `prefix`.
    fn sync(&self, prefix: &str) -> Result<()>;

    /// Starts an object under a key that nobody has used. It need not be visible before [`publish`](Self::publish).
    fn upload(&self, key: &str) -> Result<Box<dyn Upload>>;

    /// Makes finished uploads visible, durably. Returns the keys of those that a [`sweep`](Self::sweep) took first.
    fn publish(&self, keys: &[String]) -> Result<Vec<String>>;

    /// Ends an upload, whatever became of it, and frees what it held. A visible object stays.
    fn release(&self, key: &str);

    /// Frees what the uploads of dead processes left directly under `prefix`.
    fn sweep(&self, prefix: &str) -> Result<Sweep>;

    /// Deletes an object. One that is missing is no error.
    fn delete(&self, key: &str) -> Result<()>;
}

/// An object being written.
pub trait Upload: Send {
    /// Adds bytes at the end.
    fn append(&mut self, bytes: &[u8]) -> Result<()>;

    /// Returns once the bytes are durable.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// What [`Storage::stat`] tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stat {
    /// In bytes.
    pub size: u64,
    /// Only ever compared for equality, to notice that an object was tampered with.
    pub modified: SystemTime,
}

/// How [`Storage::create`] ended. In each case, whatever is now under the key is durable.
#[derive(Debug)]
pub enum Creation {
    /// The object is ours.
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
    /// Keys whose writers seem to be alive. Clean-up spares them, which saves those writers work and nothing more.
    pub in_progress: HashSet<String>,
}
