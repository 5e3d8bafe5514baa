//! Summaries: state computed from the log, stored so that a store opens fast and survives the purge of old entries.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::envelope::{self, Magic};
use super::layout::SUMMARIES;
use crate::storage::{Creation, Storage};
use crate::util::error::Result;

const DIGITS: usize = 12;

/// How many times a reader lists the summaries if a writer keeps replacing the one that it is about to read.
const LISTINGS: usize = 4;

/// One kind of summary. Each is named after the number of entries that it covers.
pub(crate) struct Summary {
    name: &'static str,
    magic: &'static Magic,
}

pub(crate) const CATALOG: Summary = Summary { name: "catalog", magic: b"TKEEPCAT" };
pub(crate) const RUNS: Summary = Summary { name: "runs", magic: b"TKEEPRUN" };
pub(crate) const CHUNKS: Summary = Summary { name: "chunks", magic: b"TKEEPCHK" };

impl Summary {
    /// The keys of those that exist, newest first.
    pub fn keys(&self, storage: &dyn Storage) -> Result<Vec<String>> {
        let is_number = |text: &str| text.len() == DIGITS && text.bytes().all(|byte| byte.is_ascii_digit());
        let is_ours = |name: &String| name.split_once('-').is_some_and(|(kind, n)| kind == self.name && is_number(n));
        let mut names: Vec<_> = storage.list(SUMMARIES)?.into_iter().filter(is_ours).collect();
        names.sort_by(|a, b| b.cmp(a));
        Ok(names.iter().map(|name| format!("{SUMMARIES}/{name}")).collect())
    }

    /// How many entries the newest covers.
    pub fn covered(&self, storage: &dyn Storage) -> Option<u64> {
        self.keys(storage).ok()?.first()?.rsplit_once('-')?.1.parse().ok()
    }

    pub fn seal(&self, body: &impl Serialize) -> Result<Vec<u8>> {
        envelope::seal(self.magic, body)
    }

    pub fn open<T: DeserializeOwned>(&self, bytes: &[u8], key: &str) -> Result<T> {
        Ok(envelope::open(self.magic, bytes, key)?.body)
    }

    pub fn read<T: DeserializeOwned>(&self, storage: &dyn Storage, key: &str) -> Result<Option<T>> {
        storage.read(key)?.map(|bytes| self.open(&bytes, key)).transpose()
    }

    /// The newest summary that can be read and that `accept` returns. Failures cost only time, so they are ignored.
    pub fn newest<T: DeserializeOwned>(
        &self,
        storage: &dyn Storage,
        mut accept: impl FnMut(T) -> Option<T>,
    ) -> Option<T> {
        for _ in 0..LISTINGS {
            let mut was_replaced = false;
            for key in self.keys(storage).ok()? {
                match self.read(storage, &key).map(|found| found.map(&mut accept)) {
                    Ok(Some(Some(summary))) => return Some(summary),
                    Ok(None) => was_replaced = true,
                    _ => {}
                }
            }
            if !was_replaced {
                break;
            }
        }
        None
    }

    /// Writes one that covers `entries`, and deletes the others.
    pub fn replace(&self, storage: &dyn Storage, entries: u64, body: &impl Serialize) -> Result<()> {
        let key = format!("{SUMMARIES}/{}-{entries:0DIGITS$}", self.name);
        let others = self.keys(storage)?;
        if let Creation::Unknown(error) = storage.create(&key, &self.seal(body)?)? {
            return Err(error);
        }
        others.iter().filter(|other| **other != key).try_for_each(|other| storage.delete(other))
    }
}
