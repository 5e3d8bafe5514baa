//! The log: numbered entries that are only ever added, by create-if-absent. It orders saves and clean-up.

mod append;
mod audit;
mod change;
mod missing;
mod receipts;
mod reserve;

use std::collections::HashMap;

pub(crate) use append::append;
pub(crate) use audit::{Audit, audit};
pub(crate) use change::{
    Change, Commit, CopiedAttempt, CopiedCheckpoint, Mended, Move, Repair, Retirement, RunAnnotation, RunRules,
};
pub(crate) use missing::{AFTER_MISSING, is_missing, mark_empty, unmark_empty};
pub(crate) use receipts::Overwritten;
pub(crate) use reserve::ensure_reserve;
use serde::{Deserialize, Serialize};

use super::envelope::{self, Magic, Unsealed};
use super::layout::LOG;
use crate::storage::Storage;
use crate::util::error::{Error, Result};
use crate::util::id::Id;
use crate::util::waiting::READS_IN_FLIGHT;

const MAGIC: &Magic = b"TKEEPLOG";
const PER_DIRECTORY: u64 = 1000;
const DIRECTORY_DIGITS: usize = 9;
const ENTRY_DIGITS: usize = 12;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub number: u64,
    /// Tells our entry from a rival's with the same number.
    pub id: Id,
    pub changes: Vec<Change>,
}

fn directory_key(directory: u64) -> String {
    format!("{LOG}/{directory:0DIRECTORY_DIGITS$}")
}

pub(crate) fn entry_key(number: u64) -> String {
    format!("{}/{number:0ENTRY_DIGITS$}", directory_key(number / PER_DIRECTORY))
}

fn list_numbers(storage: &dyn Storage, prefix: &str, digits: usize) -> Result<Vec<u64>> {
    Ok(numbers_among(&storage.list(prefix)?, digits))
}

fn numbers_among(names: &[String], digits: usize) -> Vec<u64> {
    let is_ours = |name: &&String| name.len() == digits && name.bytes().all(|byte| byte.is_ascii_digit());
    let mut numbers: Vec<u64> = names.iter().filter(is_ours).filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

/// The keys of the log's directories, in order.
pub(crate) fn directories(storage: &dyn Storage) -> Result<Vec<String>> {
    Ok(list_numbers(storage, LOG, DIRECTORY_DIGITS)?.into_iter().map(directory_key).collect())
}

/// The numbers of the entries from `first` on, in order. Entries made meanwhile may be left out.
pub(crate) fn list_from(storage: &dyn Storage, first: u64) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let before = first.checked_sub(1).map_or(String::new(), |number| format!("{number:0ENTRY_DIGITS$}"));
    for directory in list_numbers(storage, LOG, DIRECTORY_DIGITS)? {
        if directory >= first / PER_DIRECTORY {
            let listed = numbers_among(&storage.list_after(&directory_key(directory), &before)?, ENTRY_DIGITS);
            numbers.extend(listed.into_iter().filter(|&number| number >= first && number / PER_DIRECTORY == directory));
        }
    }
    Ok(numbers)
}

/// The number of the oldest entry that is there.
pub(crate) fn first(storage: &dyn Storage) -> Result<Option<u64>> {
    for directory in directories(storage)? {
        if let Some(&number) = list_numbers(storage, &directory, ENTRY_DIGITS)?.first() {
            return Ok(Some(number));
        }
    }
    Ok(None)
}

pub(crate) fn exists(storage: &dyn Storage) -> Result<bool> {
    Ok(first(storage)?.is_some())
}

pub(crate) fn read(storage: &dyn Storage, number: u64) -> Result<Option<Unsealed<Entry>>> {
    open(number, storage.read(&entry_key(number))?)
}

fn open(number: u64, bytes: Option<Vec<u8>>) -> Result<Option<Unsealed<Entry>>> {
    let (key, Some(bytes)) = (entry_key(number), bytes) else { return Ok(None) };
    let opened = envelope::open::<Entry>(MAGIC, &bytes, &key)?;
    match opened.body.number == number {
        true => Ok(Some(opened)),
        false => Err(Error::damaged(format!("{key} holds entry {}", opened.body.number))),
    }
}

/// One item that [`walk`] visits.
pub(crate) enum Step {
    Entry(Unsealed<Entry>),
    /// The entries up to and including `last` are damaged or missing.
    Lost {
        last: u64,
        cause: Error,
    },
}

/// Visits everything from entry `first` to the end of the log.
pub(crate) fn walk(storage: &dyn Storage, first: u64, mut visit: impl FnMut(Step) -> Result<()>) -> Result<()> {
    // Without a listing, a deleted entry would look like the end, and the next writer would fill the hole.
    let listed = list_from(storage, first)?;
    let (mut number, mut ahead) = (first, HashMap::new());
    loop {
        if storage.is_remote() && ahead.is_empty() {
            let next = listed[listed.partition_point(|&earlier| earlier < number)..].iter().take(4 * READS_IN_FLIGHT);
            let keys: Vec<_> = next.clone().map(|&number| entry_key(number)).collect();
            ahead.extend(next.copied().zip(storage.read_many(&keys)?));
        }
        let entry = ahead.remove(&number).map_or_else(|| read(storage, number), |bytes| open(number, bytes));
        let (last, step) = match entry {
            Ok(Some(entry)) => (number, Step::Entry(entry)),
            Ok(None) => {
                let Some(later) = listed.get(listed.partition_point(|&later| later <= number)) else { return Ok(()) };
                let cause = Error::damaged(format!("{} is missing", entry_key(number)));
                (later - 1, Step::Lost { last: later - 1, cause })
            }
            Err(cause) if cause.is_damage() => (number, Step::Lost { last: number, cause }),
            Err(error) => return Err(error),
        };
        visit(step)?;
        number = last + 1;
    }
}

/// Makes durable the entries up to `number`, which may be visible although their writers have not synced them.
pub(crate) fn sync(storage: &dyn Storage, number: u64) -> Result<()> {
    storage.sync(&directory_key(number / PER_DIRECTORY))
}
