//! The keys in a store, the marker file that identifies a store, and the creation of a new one.

use serde::{Deserialize, Serialize};

use super::envelope::{FORMAT_VERSION, Magic};
use super::{manifest, purge};
use crate::storage::{Creation, Storage};
use crate::util::error::{Error, Result};
use crate::util::id::{Id, checksum};

pub(crate) use crate::storage::MARKER;

pub(crate) const PACKS: &str = "packs";
pub(crate) const MANIFESTS: &str = "manifests";
pub(crate) const LOG: &str = "log";
pub(crate) const SUMMARIES: &str = "summaries";
const DIRECTORIES: [&str; 4] = [PACKS, MANIFESTS, LOG, SUMMARIES];
pub(crate) const GITIGNORE: &str = ".gitignore";

pub(crate) fn pack_key(id: Id) -> String {
    format!("{PACKS}/{id}")
}

pub(crate) fn manifest_key(id: Id) -> String {
    format!("{MANIFESTS}/{id}")
}

/// The objects in `directory`. Other files there are not ours, and are never touched.
pub(crate) fn list_ids(storage: &dyn Storage, directory: &str) -> Result<Vec<Id>> {
    Ok(storage.list(directory)?.iter().filter_map(|name| Id::parse(name)).collect())
}

#[derive(Serialize, Deserialize, PartialEq)]
struct Marker {
    format: String,
    version: u64,
    #[serde(default)]
    checksum: String,
}

impl Marker {
    fn of(version: u64) -> Self {
        let checksum = format!("{:016x}", checksum(format!("tensorkeep {version}").as_bytes()));
        Self { format: "tensorkeep".into(), version, checksum }
    }
}

/// What is at a location.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Store,
    /// There is a log or a manifest, but no valid marker. Nothing is lost, since each object carries its own version.
    UnmarkedStore,
    NoStore,
}

pub(crate) fn look(storage: &dyn Storage) -> Result<Presence> {
    Ok(match has_marker(storage)? {
        true => Presence::Store,
        false if !crate::schema::log::exists(storage)? && !has_manifest(storage)? => Presence::NoStore,
        // Another process may have made the store since the first look.
        false if has_marker(storage)? => Presence::Store,
        false => Presence::UnmarkedStore,
    })
}

/// Checks the magic bytes, since another program may also have a directory of this name.
fn has_manifest(storage: &dyn Storage) -> Result<bool> {
    let Some(&name) = list_ids(storage, MANIFESTS)?.first() else { return Ok(false) };
    let mut magic = Magic::default();
    Ok(storage.read_at(&manifest_key(name), 0, &mut magic)? && magic == *manifest::MAGIC)
}

fn has_marker(storage: &dyn Storage) -> Result<bool> {
    let parse = |bytes: Vec<u8>| serde_json::from_slice::<Marker>(&bytes).ok();
    match storage.read(MARKER)?.and_then(parse).filter(|marker| marker.format == "tensorkeep") {
        Some(marker) if marker == Marker::of(FORMAT_VERSION.into()) => Ok(true),
        Some(Marker { version, checksum, .. }) if version > FORMAT_VERSION.into() => {
            let error = Error::too_new(format!(
                "{MARKER} in {} names format {version}, and this version reads up to {FORMAT_VERSION}",
                storage.location()
            ));
            let if_damaged = "upgrade tensorkeep; or if no newer one has used this store, that file is damaged: \
                              delete it and run `tensorkeep repair`";
            Err(if checksum == Marker::of(FORMAT_VERSION.into()).checksum { error.hint(if_damaged) } else { error })
        }
        _ => Ok(false),
    }
}

pub(crate) fn damaged_marker(storage: &dyn Storage) -> String {
    format!("{MARKER} in {} is damaged or missing; `tensorkeep repair` writes it again", storage.location())
}

pub(crate) fn no_store(storage: &dyn Storage) -> Error {
    Error::not_found(format!("there is no tensorkeep store at {}", storage.location()))
        .hint(format!("check the location: a store holds a {MARKER}, and is made by the first save"))
}

/// Makes the store if there is none. Several processes may do so at once.
pub(crate) fn ensure(storage: &dyn Storage) -> Result<()> {
    let found = look(storage)?;
    if found == Presence::Store {
        return Ok(());
    }
    // Another process may be making the store now. It writes the marker first, so a second look finds the store.
    if let Some(name) = taken_name(storage)?
        && look(storage)? == Presence::NoStore
    {
        return Err(Error::conflict(format!("cannot make a store at {}: {name} is taken", storage.location()))
            .hint("choose another directory, such as a new one inside this"));
    }
    let marker = serde_json::to_string(&Marker::of(FORMAT_VERSION.into())).map_err(Error::internal)? + "\n";
    match storage.create(MARKER, marker.as_bytes())? {
        Creation::Created => hide_from_git(storage),
        Creation::Taken => Ok(()),
        Creation::Unknown(_) if look(storage)? == Presence::Store => hide_from_git(storage),
        Creation::Unknown(error) => Err(error),
    }
}

/// Rewrites the marker and our `.gitignore` before they are old enough to be purged.
pub(crate) fn renew_if_old(storage: &dyn Storage) -> Result<()> {
    if purge::is_old_or_gone(storage, MARKER)? {
        storage.renew(MARKER)?;
        if storage.read(GITIGNORE)?.is_some_and(|bytes| bytes == git_patterns().as_bytes()) {
            storage.renew(GITIGNORE)?;
        }
    }
    Ok(())
}

fn taken_name(storage: &dyn Storage) -> Result<Option<&'static str>> {
    let names = storage.list("")?;
    Ok(DIRECTORIES.into_iter().chain([MARKER]).find(|ours| names.iter().any(|name| name == ours)))
}

/// Lists only the store's own names, since the directory may hold a user's files. A user's `.gitignore` is not changed.
fn hide_from_git(storage: &dyn Storage) -> Result<()> {
    if storage.is_remote() {
        return Ok(());
    }
    if !matches!(storage.create(GITIGNORE, git_patterns().as_bytes())?, Creation::Created) {
        for directory in DIRECTORIES {
            storage.create(&format!("{directory}/{GITIGNORE}"), b"*\n")?;
        }
    }
    Ok(())
}

fn git_patterns() -> String {
    [GITIGNORE, MARKER].iter().chain(&DIRECTORIES).map(|name| format!("/{name}\n")).collect()
}

/// The key and the bytes of a `.gitignore` that holds nothing of the user's.
pub(crate) fn own_gitignore(storage: &dyn Storage) -> Result<Option<(String, Vec<u8>)>> {
    for (key, patterns) in [(GITIGNORE.into(), git_patterns()), (format!("{SUMMARIES}/{GITIGNORE}"), "*\n".into())] {
        if storage.read(&key)?.is_some_and(|found| found == patterns.as_bytes()) {
            return Ok(Some((key, patterns.into())));
        }
    }
    Ok(None)
}
