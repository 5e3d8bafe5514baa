//! Clusters purge scratch files by age, so whatever the newest checkpoint needs is rewritten before it gets old.

use std::time::Duration;

use crate::storage::{Stat, Storage};
use crate::util::error::Result;

/// The promised limit of ten days, less 12 hours for a long save and for a file server whose clock differs.
const MAX_AGE: Duration = Duration::from_secs((10 * 24 - 12) * 3600);

/// The age of an object, if it is so old that a save must not rely on it.
pub(crate) fn age_if_old(storage: &dyn Storage, stat: Stat) -> Option<Duration> {
    stat.modified.elapsed().ok().filter(|age| storage.may_be_purged() && *age > MAX_AGE)
}

pub(crate) fn is_old_or_gone(storage: &dyn Storage, key: &str) -> Result<bool> {
    Ok(storage.may_be_purged() && storage.stat(key)?.is_none_or(|stat| age_if_old(storage, stat).is_some()))
}
