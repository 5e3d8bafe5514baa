//! The history of a run: its points, in segments that lie outside the log.

mod block;
mod name;
mod segment;

use std::collections::BTreeMap;

pub(crate) use block::{BlockReader, Point, Row};
pub(crate) use name::{Listing, SegmentName};
pub(crate) use segment::{Contents, Segment, Series};
use serde::{Deserialize, Serialize};

use super::layout::GITIGNORE;
use super::record::is_default;
use crate::storage::{Creation, Storage};
use crate::util::error::Result;
use crate::util::id::{Digest, Id};

pub(crate) const HISTORY: &str = "history";

/// A run's name may be no name for a file, so its hash is used.
pub(crate) fn directory_of(run: &str) -> String {
    format!("{HISTORY}/{}", Id::derived(Digest::of(run.as_bytes())))
}

/// The directories of all runs that have had points.
pub(crate) fn directories(storage: &dyn Storage) -> Result<Vec<String>> {
    let ours = storage.list(HISTORY)?.into_iter().filter(|name| Id::parse(name).is_some());
    Ok(ours.map(|name| format!("{HISTORY}/{name}")).collect())
}

/// A name stands for its content, so one that is taken is as good as written.
pub(crate) fn create(storage: &dyn Storage, key: &str, bytes: &[u8]) -> Result<()> {
    // The store's own `.gitignore` may be from before there was history, and the directory may be a user's too.
    let gitignore = format!("{HISTORY}/{GITIGNORE}");
    if !storage.is_remote() && storage.stat(&gitignore)?.is_none() {
        storage.create(&gitignore, format!("/{GITIGNORE}\n/{}/\n", "[0-9a-f]".repeat(32)).as_bytes())?;
    }
    match storage.create(key, bytes)? {
        Creation::Unknown(error) => Err(error),
        Creation::Created | Creation::Taken => Ok(()),
    }
}

/// Names the points and checkpoints of one attempt between two of its restores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct BranchId {
    pub attempt: Option<Id>,
    /// As in a record. It is `None` outside a training loop, where nobody knows from which step training went on.
    pub number: Option<u32>,
}

/// What each segment says of its branch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Branch {
    pub id: BranchId,
    /// In microseconds.
    pub started: i64,
    pub origin: Option<Origin>,
    /// The run's next sequence number when it began, which tells whether a rewind came before or after.
    #[serde(rename = "place")]
    pub sequence: u64,
    /// Whether it has gone past its origin. One that has only scored a checkpoint abandons nothing.
    pub has_trained: bool,
    /// Whether its default step is the last tick. It then is so after a resume too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_ticked: bool,
    /// Whether the metrics of its checkpoints may be from earlier steps, and so are no points.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_stale_scores: bool,
    /// When it was imported, in microseconds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub imported: Option<i64>,
}

impl Branch {
    pub fn new(id: BranchId, started: i64, origin: Option<Origin>, sequence: u64) -> Self {
        let (has_trained, has_ticked, has_stale_scores, imported) = Default::default();
        Self { id, started, origin, sequence, has_trained, has_ticked, has_stale_scores, imported }
    }
}

/// The checkpoint that a branch resumed from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub run: String,
    pub branch: BranchId,
    pub step: u64,
}

/// How far logging had come when `step` was saved, where the step does not tell.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SaveMark {
    pub step: u64,
    /// The last step of each metric that counts in other units, such as tokens.
    pub ahead: BTreeMap<String, u64>,
    /// The first step after the save of each metric that counts more slowly than the ticks, such as in epochs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub behind: BTreeMap<String, u64>,
    /// The next step of a loop that gives none.
    pub count: Option<u64>,
}
