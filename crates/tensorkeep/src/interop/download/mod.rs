//! Gets the files at a URL, through a cache that processes share.

pub(crate) mod bucket;
mod hub;
mod transfer;
mod url;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use hub::HubModel;
pub(crate) use url::Url;

use super::files::Files;
use super::import::validate;
use super::reader::Reader;
use crate::storage::cache::{Cache, Slot};
use crate::util::error::{Error, Result, split_damage};
use crate::util::parallel::Task;
use crate::util::watch::Watcher;

/// Up to this age, a copy that cannot be compared with the server's is used without a warning.
const TRUSTED_FOR: Duration = Duration::from_secs(24 * 3600);

pub(crate) fn fetch(url: &Url, watcher: &Arc<dyn Watcher>) -> Result<Files> {
    let cache = Cache::from_environment()?;
    let slot = cache.claim(&url.key(), &**watcher)?;
    if let Some(file) = slot.open_complete() {
        let files = Files::downloaded(&url.shown, &url.name, file)?;
        if split_damage(check_hash(url, &files, &**watcher))?.is_ok() && !is_outdated(url, &slot, &**watcher) {
            return Ok(files);
        }
        slot.clear();
    }
    let files = download(url, &slot, watcher);
    cache.trim();
    files
}

/// Whether the server has another file by now.
fn is_outdated(url: &Url, slot: &Slot, watcher: &dyn Watcher) -> bool {
    if url.is_immutable {
        return false;
    }
    if let Some(cached) = slot.version()
        && let Some(current) = transfer::current_version(url)
    {
        return cached != current;
    }
    let path = slot.complete_path();
    let age = path.metadata().and_then(|seen| seen.modified()).ok().and_then(|time| time.elapsed().ok());
    if age.is_some_and(|age| age > TRUSTED_FOR) {
        watcher.warning(&format!(
            "cannot tell whether {} has changed since it was downloaded over a day ago, so that copy is used\n\
             hint: delete {} to download it again, or end the URL with #sha256= and its hash",
            url.shown,
            path.display()
        ));
    }
    false
}

fn download(url: &Url, slot: &Slot, watcher: &Arc<dyn Watcher>) -> Result<Files> {
    transfer::run(url, slot, &**watcher)?;
    let files = Files::downloaded(&url.shown, &url.name, slot.open_partial()?)?;
    split_damage(check_hash(url, &files, &**watcher))?.inspect_err(|_| slot.clear())?;
    accept(files, slot, watcher)
}

/// Keeps a download for next time, unless it is an error page or a torn file. Whoever reads that says what is wrong.
fn accept(files: Files, slot: &Slot, watcher: &Arc<dyn Watcher>) -> Result<Files> {
    let read = validate(&files, watcher, Err).and_then(|_| Reader::of_files(&files, watcher));
    match read {
        Err(error) if error.is_damage() => slot.clear(),
        _ => slot.complete()?,
    }
    Ok(files)
}

fn check_hash(url: &Url, files: &Files, watcher: &dyn Watcher) -> Result<()> {
    let Some(expected) = &url.sha256 else { return Ok(()) };
    let mut hasher = ring::digest::Context::new(&ring::digest::SHA256);
    let task = Task::new(watcher, "checking", files.size());
    for entry in files.entries() {
        entry.stream(&task, |bytes| {
            hasher.update(bytes);
            Ok(())
        })?;
    }
    let found = hex::encode(hasher.finish());
    if found != *expected {
        return Err(Error::damaged(format!("{} has the SHA-256 {found}, not {expected}", url.shown))
            .hint("check the URL and the hash; the file may have been replaced"));
    }
    Ok(())
}
