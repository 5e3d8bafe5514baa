//! Clusters delete scratch files by age. So whatever the newest checkpoint needs is written afresh before it is old.

use std::time::Duration;

use crate::storage::{Stat, Storage};
use crate::util::error::Result;

/// Ten days are promised. The rest allows for a long save, and for a file server with another clock.
const MAX_AGE: Duration = Duration::from_secs((10 * 24 - 12) * 3600);

/// The age of an object, if that is so great that a save must not rely on it.
pub(crate) fn age_if_old(storage: &dyn Storage, stat: Stat) -> Option<Duration> {
    stat.modified.elapsed().ok().filter(|age| storage.may_be_purged() && *age > MAX_AGE)
}

pub(crate) fn is_old_or_gone(storage: &dyn Storage, key: &str) -> Result<bool> {
    Ok(storage.may_be_purged() && storage.stat(key)?.is_none_or(|stat| age_if_old(storage, stat).is_some()))
}
