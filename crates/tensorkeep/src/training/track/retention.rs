//! Which of the versions that were saved to one path stay.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::PathKeep;
use crate::catalog::retention::Reason;
use crate::catalog::{Catalog, CheckpointEntry};
use crate::schema::keep::{Keep, Retention};
use crate::store::Store;
use crate::training::mirroring::TrackedRules;
use crate::util::id::Id;

#[derive(Clone)]
pub(super) struct PathRules {
    pub keep: PathKeep,
    pub unscored: Option<u64>,
}

impl PathRules {
    /// The default inherits the run's `best` rule, so that leaving `keep` out does not drop the best checkpoint.
    fn default_rules(catalog: &Catalog, run: &str) -> Retention {
        Retention::from(Keep::last(2)).inheriting(catalog.best_rules(run))
    }

    /// The rules to record in the log. The default is recorded only if it has a `best` rule, which `@best` needs.
    pub fn recorded(&self, store: &Store, run: &str) -> Option<Retention> {
        match &self.keep {
            PathKeep::All => None,
            PathKeep::Rules(keep) => Some(Retention::new(keep.clone(), self.unscored)),
            PathKeep::LikeTheScript => {
                let rules = store.context.read_or_empty(|catalog| Ok(Self::default_rules(catalog, run)));
                rules.ok().filter(|rules| rules.best.is_some())
            }
        }
    }

    /// The versions at these paths that retention drops.
    pub fn expired(&self, catalog: &Catalog, run: &str, paths: &[PathBuf], were_deleted: bool) -> Vec<Id> {
        let (keep, is_default) = match &self.keep {
            PathKeep::All => return Vec::new(),
            PathKeep::Rules(keep) => (Retention::new(keep.clone(), self.unscored), false),
            PathKeep::LikeTheScript => (Self::default_rules(catalog, run), true),
        };
        let counts = |reason: &Reason| match reason {
            Reason::Name | Reason::NoNan => !is_default,
            Reason::Newest | Reason::Last => !(is_default && were_deleted),
            _ => true,
        };
        let paths: HashSet<&Path> = paths.iter().map(PathBuf::as_path).collect();
        catalog.expired_files(run, &keep, |path| paths.contains(path), counts)
    }

    /// The rules for a mirror. A file counts as deleted only if this process saw it go: it may be another machine's.
    pub fn in_mirror(self, run: String) -> TrackedRules {
        Box::new(move |catalog, gone| {
            let tracked = catalog.tracked(&run);
            let paths: Vec<PathBuf> = tracked.iter().map(|(path, _)| path.into()).collect();
            let is_deleted =
                |(path, saved): &&(&Path, &CheckpointEntry)| gone.contains(&saved.record.id) && !path.exists();
            let deleted: Vec<PathBuf> = tracked.iter().filter(is_deleted).map(|(path, _)| path.into()).collect();
            let mut expired = self.expired(catalog, &run, &deleted, true);
            expired.retain(|id| gone.contains(id));
            expired.extend(self.expired(catalog, &run, &paths, false));
            expired
        })
    }
}
