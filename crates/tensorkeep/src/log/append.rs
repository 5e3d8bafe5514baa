//! Adding an entry to the log.

use super::{Entry, MAGIC, entry_key};
use crate::envelope;
use crate::error::{Error, Result};
use crate::layout::SUMMARIES;
use crate::storage::{Creation, Storage};

/// How often an entry is sent whose fate stays unknown.
const SENDS: u32 = 8;

/// Tries to add `entry`, whose predecessor must be durable. Returns `false` if another took its number.
pub(crate) fn append(storage: &dyn Storage, entry: &Entry) -> Result<bool> {
    let (key, bytes) = (entry_key(entry.number), envelope::seal(MAGIC, entry)?);
    let mut failure = None;
    for send in 0..SENDS {
        match storage.create(&key, &bytes) {
            Ok(Creation::Created) => return Ok(true),
            Ok(Creation::Taken) => {}
            Ok(Creation::Unknown(error)) => failure = Some(error),
            Err(error) if error.is_out_of_space() && spend_reserve(storage) => {
                // Sent again only if it never arrived: otherwise it was the sync that failed, which is final.
                if storage.stat(&key)?.is_some() {
                    return Err(error);
                }
                failure = Some(error);
                continue;
            }
            Err(error) => return Err(error),
        }
        match storage.read(&key)? {
            Some(found) => return Ok(found == bytes),
            None => std::thread::sleep(std::time::Duration::from_millis(4 << send)),
        }
    }
    let invisible = || std::io::Error::other("the name is taken, but nothing can be read under it");
    Err(failure
        .unwrap_or_else(|| Error::storage("create", format!("{}/{key}", storage.location()).as_ref(), &invisible())))
}

/// Freeing space takes log entries, and so space. This file holds some back for when the disk is full.
fn reserve_key() -> String {
    format!("{SUMMARIES}/reserve")
}

pub(crate) fn ensure_reserve(storage: &dyn Storage) -> Result<()> {
    if !storage.is_remote() && storage.stat(&reserve_key())?.is_none() {
        // Noise, since a file system may compress zeros away.
        let mut noise = vec![0; 32 << 10];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        storage.create(&reserve_key(), &noise)?;
    }
    Ok(())
}

fn spend_reserve(storage: &dyn Storage) -> bool {
    matches!(storage.stat(&reserve_key()), Ok(Some(_))) && storage.delete(&reserve_key()).is_ok()
}
