//! Without an atomic create, one writer can overwrite another's entry. Each leaves a receipt, so this can be detected.

use std::collections::{BTreeMap, HashSet};
use std::sync::{LazyLock, Mutex};

use super::{Entry, PER_DIRECTORY, directories, directory_key, entry_key};
use crate::storage::Storage;
use crate::util::error::{Error, Result};
use crate::util::process::{PerProcess, lock};

const SUFFIX: &str = ".receipt";

/// An entry number that more than one writer has written.
pub(crate) struct Overwritten {
    number: u64,
    /// The keys of its receipts.
    receipts: Vec<String>,
}

impl Overwritten {
    /// Finds all overwritten entries, which takes a listing of the whole log.
    pub fn find(storage: &dyn Storage) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for directory in directories(storage)? {
            found.extend(Self::find_in(storage, &directory)?);
        }
        Ok(found)
    }

    fn find_in(storage: &dyn Storage, directory: &str) -> Result<Vec<Self>> {
        let number_of = |name: &str| name.strip_suffix(SUFFIX)?.split_once('.')?.0.parse().ok();
        let mut receipts: BTreeMap<u64, Vec<String>> = BTreeMap::new();
        for name in storage.list(directory)? {
            if let Some(number) = number_of(&name) {
                receipts.entry(number).or_default().push(format!("{directory}/{name}"));
            }
        }
        receipts.retain(|_, keys| keys.len() > 1);
        Ok(receipts.into_iter().map(|(number, receipts)| Self { number, receipts }).collect())
    }

    /// Fails if an entry was overwritten, since clean-up would take its first writer's files for orphans.
    pub fn check_none(storage: &dyn Storage) -> Result<()> {
        Self::find(storage)?.first().map_or(Ok(()), |entry| Err(entry.damage()))
    }

    pub fn damage(&self) -> Error {
        Error::damaged(format!("two writers wrote {}, and what one of them recorded is lost", entry_key(self.number)))
            .hint("stop all writers but one, and run `tensorkeep repair`, which recovers the checkpoints")
    }

    /// Deletes all receipts but one. A repair calls this once it has recovered what it could.
    pub fn write_off(&self, storage: &dyn Storage) -> Result<()> {
        self.receipts.iter().skip(1).try_for_each(|key| storage.delete(key))
    }
}

/// Checks an append that was not atomic, and leaves a receipt. Returns whether the entry appears to be ours.
pub(super) fn confirm(
    storage: &dyn Storage,
    (entry, bytes): (&Entry, &[u8]),
    was_created: bool,
    warnings: &mut Vec<String>,
) -> bool {
    let (key, location) = (entry_key(entry.number), storage.location());
    let hint = "hint: write from one machine at a time; if this is a mounted bucket, use its s3://, gs:// or az:// URL";
    warn_once(
        warnings,
        format!(
            "the file system of {location} cannot create a file atomically, so writers on two machines can overwrite \
             each other's checkpoints\n{hint}"
        ),
    );
    if !was_created || matches!(storage.read(&key), Ok(Some(found)) if found != bytes) {
        warn_once(warnings, format!("a second writer is using {location} right now\n{hint}"));
        return false;
    }
    // The entry is in the log, so nothing from here on may fail the append.
    let receipt = format!("{key}.{}{SUFFIX}", entry.id);
    let written = storage.upload(&receipt).and_then(|upload| upload.finish());
    let _ = written.and_then(|()| storage.publish(std::slice::from_ref(&receipt)));
    storage.release(&receipt);
    let overwritten = Overwritten::find_in(storage, &directory_key(entry.number / PER_DIRECTORY));
    if let Some(first) = overwritten.unwrap_or_default().first() {
        warn_once(warnings, first.damage().context(format!("the log in {location} is damaged")).to_string());
    }
    true
}

/// Gives each warning once per process, since a process may reopen the store for every save.
fn warn_once(warnings: &mut Vec<String>, warning: String) {
    static GIVEN: LazyLock<PerProcess<Mutex<HashSet<String>>>> = LazyLock::new(PerProcess::default);
    if lock(GIVEN.get()).insert(warning.clone()) {
        warnings.push(warning);
    }
}
