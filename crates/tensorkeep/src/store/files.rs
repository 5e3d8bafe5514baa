//! Reading and storing the files of other libraries.

use super::Store;
use crate::catalog::Checkpoint;
use crate::interop::files::{self, Files};
use crate::interop::import::{self, Imported};
use crate::interop::source::{OpenedSource, SourceName};
use crate::schema::record::{Details, Record};
use crate::util::error::Result;

impl Store {
    /// Opens a checkpoint, a file, a directory or a URL. Of a directory of checkpoints, this takes the newest intact one.
    ///
    /// Only a ref needs the store to exist. Nothing is written to it.
    pub fn open_source(&self, source: impl Into<SourceName>) -> Result<OpenedSource> {
        OpenedSource::find(&self.context, &source.into())
    }

    /// The checkpoint whose content, or whose weights, these files are. Of several, it returns the likeliest origin.
    pub fn origin_of(&self, files: &Files) -> Result<Option<Checkpoint>> {
        let identity = files.identity(&*self.context.watcher)?;
        let record = Record::of_files("any", files.location(), None, Details::default())?.known_as(Some(&identity));
        self.context.read_or_empty(|catalog| Ok(catalog.same_as(&record)))
    }

    /// Saves every byte of `files`, whatever they hold, and returns once that is durable. Drops nothing.
    pub fn save_files(&self, run: &str, files: &Files, details: Details) -> Result<Checkpoint> {
        files::save_files(&self.context, run, files, details, None)
    }

    /// Copies a file, a model directory, a URL or a directory of checkpoints into `run`. What the run holds is not added again.
    ///
    /// The scalars in TensorBoard event files become the run's history.
    ///
    /// `name` and `step` replace those that the files suggest, and so suit only one checkpoint.
    pub fn import(
        &self,
        source: impl Into<SourceName>,
        run: &str,
        name: Option<&str>,
        step: Option<u64>,
    ) -> Result<Imported> {
        import::import(&self.context, &source.into(), run, name, step)
    }
}
