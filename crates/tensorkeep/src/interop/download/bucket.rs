//! An object in a bucket, or a folder of them, as a source of files.

use std::io::Write;
use std::sync::Arc;

use super::accept;
use crate::interop::files::Files;
use crate::storage::MARKER;
use crate::storage::cache::{Cache, Slot};
use crate::storage::remote::plain::{PlainObject, PlainObjects};
use crate::util::error::{Error, Result};
use crate::util::id::Digest;
use crate::util::parallel::Task;
use crate::util::waiting::READS_IN_FLIGHT;
use crate::util::watch::Watcher;
use crate::util::{file_names, waiting};

const PART: u64 = 8 << 20;

pub(crate) fn fetch(url: &str, watcher: &Arc<dyn Watcher>) -> Result<Files> {
    let (objects, cache) = (PlainObjects::open(url, watcher)?, Cache::from_environment()?);
    let (name, location) = (&objects.name, objects.url(&objects.name));
    let single = if name.is_empty() || url.ends_with('/') { None } else { objects.look_at(name)? };
    // An empty object may stand for a folder.
    let paths = if single.as_ref().is_some_and(|object| object.size > 0) { Vec::new() } else { objects.paths()? };
    if paths.is_empty() {
        let object = single.ok_or_else(|| missing(&location))?;
        return fetch_one(&objects, name, &object, &cache, true, watcher);
    }
    if paths.iter().any(|path| path.rsplit('/').next() == Some(MARKER)) {
        return Err(Error::invalid(format!("{location} holds a store, not plain files"))
            .hint("open that as a store, or copy a checkpoint from it with `tensorkeep pull`"));
    }
    let fetch = |path: String| {
        file_names::check_relative(&path)?;
        let name = if name.is_empty() { path.clone() } else { format!("{name}/{path}") };
        let object = objects.look_at(&name)?.ok_or_else(|| missing(&objects.url(&name)))?;
        // Trimming looks at every file in the cache, which is too slow to do after each of many small objects.
        Ok((path, fetch_one(&objects, &name, &object, &cache, object.size > PART, watcher)?))
    };
    let folder = location.rsplit('/').next().unwrap_or_default();
    let files = Files::joined(&location, folder, paths.into_iter().map(fetch), &**watcher);
    cache.trim();
    files
}

fn missing(url: &str) -> Error {
    Error::not_found(format!("there is no object or folder at {url}")).hint("check the URL")
}

fn fetch_one(
    objects: &PlainObjects,
    name: &str,
    object: &PlainObject,
    cache: &Cache,
    should_trim: bool,
    watcher: &Arc<dyn Watcher>,
) -> Result<Files> {
    let url = objects.url(name);
    let file_name = name.rsplit('/').next().unwrap_or(name);
    file_names::check_relative(file_name)?;
    let slot = cache.claim(&Digest::of(format!("{} {url}", objects.endpoint()?).as_bytes()), &**watcher)?;
    if let Some(file) = slot.open_complete() {
        let files = Files::downloaded(&url, file_name, file)?;
        if slot.version().as_ref() == Some(&object.version) && files.size() == object.size {
            return Ok(files);
        }
        slot.clear();
    }
    let files = transfer(objects, object, &slot, &**watcher)
        .and_then(|()| accept(Files::downloaded(&url, file_name, slot.open_partial()?)?, &slot, watcher));
    if should_trim {
        cache.trim();
    }
    files
}

/// Returns once the slot's partial file is whole and durable. It goes on from where an earlier try stopped.
fn transfer(objects: &PlainObjects, object: &PlainObject, slot: &Slot, watcher: &dyn Watcher) -> Result<()> {
    let failed = |cause| slot.failure(&cause);
    let partial = slot.open_partial()?;
    let length = || partial.metadata().map(|seen| seen.len()).map_err(failed);
    if slot.validator().as_ref() != Some(&object.version) || length()? > object.size {
        slot.restart(&partial, &object.version)?;
    }
    let starts = Vec::from_iter((length()?..object.size).step_by(PART as usize));
    let task = Task::new(watcher, "downloading", object.size);
    task.advance(length()?)?;
    // The file only grows at its end, so that its length says how much is there.
    for starts in starts.chunks(READS_IN_FLIGHT) {
        let read = |&start: &u64| objects.read(object, start..object.size.min(start + PART));
        for part in waiting::par_map(watcher, starts, read)? {
            (&partial).write_all(&part).map_err(failed)?;
            task.advance(part.len() as u64)?;
        }
    }
    partial.sync_all().map_err(failed)
}
