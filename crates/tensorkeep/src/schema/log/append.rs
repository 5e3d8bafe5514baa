//! Adding an entry to the log.

use std::time::Duration;

use super::{Entry, MAGIC, entry_key, receipts, reserve};
use crate::schema::envelope;
use crate::storage::{Creation, Storage};
use crate::util::error::{Error, Result};
use crate::util::{fail_point, retry};

/// How many times to send an entry while the outcome stays unknown.
const SENDS: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(640);

/// Tries to add `entry`, whose predecessor must be durable. Returns `false` if another took its number.
pub(crate) fn append(storage: &dyn Storage, entry: &Entry, warnings: &mut Vec<String>) -> Result<bool> {
    let bytes = envelope::seal(MAGIC, entry)?;
    let created = create(storage, entry, &bytes);
    if created.as_ref().is_err_and(Error::is_out_of_space) {
        // The reserve was spent in vain, so refill it before another program takes the space.
        let _ = reserve::ensure_reserve(storage);
    }
    if storage.creates_atomically() {
        return created;
    }
    Ok(receipts::confirm(storage, (entry, &bytes), created?, warnings))
}

fn create(storage: &dyn Storage, entry: &Entry, bytes: &[u8]) -> Result<bool> {
    let key = entry_key(entry.number);
    let mut failure = None;
    for pause in retry::pauses(FIRST_PAUSE, LONGEST_PAUSE).take(SENDS) {
        match storage.create(&key, bytes) {
            Ok(Creation::Created) => return Ok(true),
            Ok(Creation::Taken) => {}
            Ok(Creation::Unknown(_)) if fail_point::is_off("read-back") => return Ok(true),
            Ok(Creation::Unknown(error)) => {
                if error.is_out_of_space() {
                    reserve::spend(storage, &entry.changes);
                }
                failure = Some(error);
            }
            Err(error) if error.is_out_of_space() && reserve::spend(storage, &entry.changes) => {
                // Retry only if the entry was not created. If it was, the sync failed, and that is final.
                match storage.read(&key)? {
                    Some(found) if found == bytes => return Err(error),
                    Some(_) => return Ok(false),
                    None => failure = Some(error),
                }
                continue;
            }
            Err(error) => return Err(error),
        }
        match storage.read(&key)? {
            Some(found) => return Ok(found == bytes || fail_point::is_off("lost-race")),
            // The storage has already retried until its timeout, so more tries are pointless.
            None if failure.as_ref().is_some_and(Error::is_retryable) => break,
            None => std::thread::sleep(pause),
        }
    }
    let invisible = || std::io::Error::other("the name is taken, but nothing can be read under it");
    Err(failure
        .unwrap_or_else(|| Error::storage("create", format!("{}/{key}", storage.location()).as_ref(), &invisible())))
}
