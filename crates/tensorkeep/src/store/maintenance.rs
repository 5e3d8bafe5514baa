//! Cleaning up, compacting, checking and repairing.

use super::Store;
use crate::curves::removal;
use crate::maintenance::compact::{self, Compacted};
use crate::maintenance::full_disk;
use crate::maintenance::gc::{self, Collected};
use crate::maintenance::repair::{self, Repaired};
use crate::maintenance::verify::{self, Report};
use crate::util::error::{ErrorKind, Result};

impl Store {
    /// Frees the space that no checkpoint needs. It is safe while others save and load.
    pub fn gc(&self) -> Result<Collected> {
        self.with_points(full_disk::collect(&self.context)?, false)
    }

    /// Estimates what [`gc`](Self::gc) would free, apart from temporary files. Writes and deletes nothing.
    pub fn gc_dry_run(&self) -> Result<Collected> {
        self.with_points(gc::estimate(&self.context)?, true)
    }

    fn with_points(&self, mut collected: Collected, dry_run: bool) -> Result<Collected> {
        match removal::collect(&self.context, dry_run) {
            Ok(freed) => collected.freed += freed,
            Err(error) if *error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => {
                self.context.watcher.warning(&error.context("could not delete old logged metrics").to_string())
            }
        }
        Ok(collected)
    }

    /// Reads and checks everything, and records which checkpoints are damaged.
    pub fn verify(&self) -> Result<Report> {
        verify::verify(&self.context)
    }

    /// Stores older checkpoints as lossless differences where that is smaller. A `dry_run` only measures.
    ///
    /// Each run's newest stays self-contained. It is safe while others work, and an interruption keeps what is done.
    pub fn compact(&self, dry_run: bool) -> Result<Compacted> {
        compact::compact(&self.context, dry_run)
    }

    /// Repairs a damaged store as far as possible, with chunks and manifests from `mirror` if they are needed.
    ///
    /// It reads everything, deletes nothing, and is safe while others work. A `dry_run` writes nothing either.
    pub fn repair(&self, mirror: Option<&Store>, dry_run: bool) -> Result<Repaired> {
        mirror.map_or(Ok(()), Store::check_exists)?;
        repair::repair(&self.context, mirror.map(|mirror| &mirror.context), dry_run)
    }
}
