//! Exports that lineage can follow, and those that are made once in the cache directory.

use std::path::{Path, PathBuf};

use super::Store;
use crate::interop::export::{ExportOptions, Exported, cache};
use crate::interop::files::Files;
use crate::interop::source::{OpenedSource, SourceName};
use crate::schema::log::Change;
use crate::util::error::{ErrorKind, Result};

impl Store {
    /// Like [`OpenedSource::export`]. The store also notes the export's digest, so that it leads back to its checkpoint.
    pub fn export(&self, source: impl Into<SourceName>, dest: &Path, options: &ExportOptions) -> Result<Exported> {
        let opened = self.open_source(source)?;
        opened.export_with(dest, options).inspect(|exported| self.note_export(&opened, exported))
    }

    /// A read-only export in the cache directory. It is made once, however many processes ask for it at the same time.
    pub fn path(&self, source: impl Into<SourceName>, options: &ExportOptions) -> Result<PathBuf> {
        let opened = self.open_source(source)?;
        opened.cached(options, |exported| self.note_export(&opened, exported))
    }

    /// Deletes what [`path`](Self::path) has made for `source`, or for all sources of any store. Returns the bytes freed.
    pub fn clear_paths(&self, source: Option<SourceName>) -> Result<u64> {
        let key = source.map(|source| self.open_source(source)?.cache_key()).transpose()?;
        cache::clear(key.as_deref(), &*self.context.watcher)
    }

    /// The export is complete, so a failure here is only a warning.
    fn note_export(&self, opened: &OpenedSource, exported: &Exported) {
        let (Some(checkpoint), watcher) = (opened.checkpoint(), &*self.context.watcher) else { return };
        // A copy of all of a checkpoint's files is known by the digest that they were saved with.
        if checkpoint.digest.is_some() && checkpoint.size == exported.size {
            return;
        }
        let noted = Files::at(&exported.path, watcher).and_then(|files| files.identity(watcher)).and_then(|identity| {
            self.context.transact(|catalog| {
                let is_new = catalog.checkpoints.get(&checkpoint.id).is_some_and(|saved| !saved.has_content(&identity));
                Ok((Vec::from_iter(is_new.then(|| Change::exporting(checkpoint.id, vec![identity.clone()]))), ()))
            })
        });
        match noted {
            // Those who only read a store, as servers do, leave no trace in it.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Storage { errno: Some(libc::EACCES | libc::EPERM | libc::EROFS), .. }
                ) => {}
            Err(error) => {
                let (path, label) = (exported.path.display(), checkpoint.label());
                watcher.warning(&error.context(format!("the lineage of {path} will not lead to {label}")).to_string());
            }
            Ok(()) => {}
        }
    }
}
