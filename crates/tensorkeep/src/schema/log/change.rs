//! The changes that a log entry can record.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::schema::keep::Retention;
use crate::schema::layout::{manifest_key, pack_key};
use crate::schema::manifest::ManifestRef;
use crate::schema::pack::PackRef;
use crate::schema::record::{Annotation, Identity, Record, Start, Status};
use crate::util::id::Id;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    Start(Box<Start>),
    End {
        run: String,
        attempt: Id,
        status: Status,
        #[serde(with = "jiff::fmt::serde::timestamp::microsecond::required")]
        ended: Timestamp,
    },
    Commit(Box<Commit>),
    /// Drops the content of these checkpoints. Their records stay.
    Drop {
        checkpoints: Vec<Id>,
    },
    Retire(Retirement),
    Pin {
        checkpoint: Id,
        pinned: bool,
    },
    /// Moves a checkpoint to a new sequence number, after all others of its run.
    Rewind {
        checkpoint: Id,
        #[serde(rename = "place")]
        sequence: u64,
        /// When a user asked for it.
        #[serde(default, with = "jiff::fmt::serde::timestamp::microsecond::optional")]
        time: Option<Timestamp>,
    },
    Copy(Box<CopiedCheckpoint>),
    CopyAttempt(Box<CopiedAttempt>),
    /// The run was restarted in another store, and its checkpoints before `sequence` no longer count.
    CopyRestart {
        run: String,
        #[serde(rename = "place")]
        sequence: u64,
        #[serde(with = "jiff::fmt::serde::timestamp::microsecond::optional")]
        time: Option<Timestamp>,
    },
    /// Makes the packs of an unfinished transfer or save live, so that clean-up spares them and a retry reuses them.
    Deliver {
        packs: Vec<PackRef>,
        #[serde(with = "jiff::fmt::serde::timestamp::microsecond::required")]
        time: Timestamp,
    },
    Annotate {
        checkpoint: Id,
        annotation: Annotation,
        /// When each field was edited. `CheckpointEntry::annotating` fills this in.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        edited: BTreeMap<String, i64>,
        /// Files that were exported from it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        exports: Vec<Identity>,
    },
    /// An attempt loaded this checkpoint.
    Input {
        run: String,
        attempt: Id,
        checkpoint: Id,
    },
    /// The script renamed the files of a tracked checkpoint.
    Rename {
        checkpoint: Id,
        path: String,
        name: Option<String>,
        step: Option<u64>,
    },
    /// Records whether the latest check of a checkpoint found damage.
    Mark {
        checkpoint: Id,
        damaged: bool,
    },
    Register {
        model: String,
        version: u64,
        checkpoint: Id,
        #[serde(with = "jiff::fmt::serde::timestamp::microsecond::required")]
        created: Timestamp,
    },
    /// Points an alias at a version, or removes it if `version` is `None`.
    Alias {
        model: String,
        alias: String,
        version: Option<u64>,
    },
    Publish {
        model: String,
        version: u64,
    },
    Archive {
        model: String,
        version: u64,
    },
    Unarchive {
        model: String,
        version: u64,
    },
    /// Sets the rules of a run, until an attempt that starts later saves.
    Keep {
        run: String,
        rules: Box<RunRules>,
    },
    AnnotateRun {
        run: String,
        annotation: RunAnnotation,
    },
    /// Takes a run out of the listings. Its checkpoints are dropped earlier in the same entry.
    RemoveRun {
        run: String,
    },
    Repair(Box<Repair>),
    /// A kind that a later version added.
    #[serde(untagged, skip_serializing)]
    Unknown(IgnoredAny),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub record: Record,
    /// The first holds the tree; any others hold the shards of further ranks.
    pub manifests: Vec<ManifestRef>,
    /// Together these hold every chunk that the manifests name.
    pub packs: Vec<PackRef>,
}

/// The rules that a user has given a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunRules {
    pub keep: Retention,
    /// In microseconds. Copies between stores use it to pick the newer rules.
    pub time: i64,
}

/// The tags and the note that a user has given a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunAnnotation {
    pub tags: Vec<String>,
    pub note: Option<String>,
    /// In microseconds. Copies between stores use it to pick the newer annotation.
    pub time: i64,
}

/// A checkpoint from another store, with its annotations. If it has no manifests, only its record is copied.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CopiedCheckpoint {
    pub commit: Commit,
    /// Whether it ever had content.
    pub copied: bool,
    /// The attempt whose config and labels it has.
    pub settings: Option<Id>,
    pub tags: Vec<String>,
    pub note: Option<String>,
    pub pinned: bool,
    #[serde(with = "jiff::fmt::serde::timestamp::microsecond::optional")]
    pub rewound: Option<Timestamp>,
}

/// An attempt from another store. Its `start` has the config, labels and tags in full.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CopiedAttempt {
    pub start: Start,
    pub status: Status,
    #[serde(with = "jiff::fmt::serde::timestamp::microsecond::optional")]
    pub ended: Option<Timestamp>,
}

/// The part of a repair that the other kinds of change cannot express.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Repair {
    /// A catalog summary that replaces all earlier entries, including the lost ones.
    pub catalog: Option<ByteBuf>,
    /// Packs that a lost entry may have retired. They are live, but nothing new may come to rely on them.
    pub doubtful: Vec<PackRef>,
    pub mended: Vec<Mended>,
}

/// The objects that hold a checkpoint from now on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mended {
    pub checkpoint: Id,
    pub manifests: Vec<ManifestRef>,
    pub packs: Vec<PackRef>,
}

/// Names objects that nobody may use again, and that may therefore be deleted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Retirement {
    pub packs: Vec<Id>,
    pub manifests: Vec<Id>,
    pub moves: Vec<Move>,
}

impl Retirement {
    pub fn keys(self) -> impl Iterator<Item = String> {
        self.packs.into_iter().map(pack_key).chain(self.manifests.into_iter().map(manifest_key))
    }
}

/// Says which packs now hold the chunks of a retired one that are still needed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Move {
    pub from: Id,
    pub to: Vec<PackRef>,
}

impl Change {
    /// Whether the first release does not know this kind.
    pub fn is_later_kind(&self) -> bool {
        matches!(self, Self::Unarchive { .. } | Self::Keep { .. } | Self::AnnotateRun { .. } | Self::RemoveRun { .. })
    }

    pub fn exporting(checkpoint: Id, exports: Vec<Identity>) -> Self {
        Self::Annotate { checkpoint, annotation: Annotation::default(), edited: BTreeMap::new(), exports }
    }

    pub fn retiring(manifests: impl IntoIterator<Item = Id>) -> Self {
        Self::Retire(Retirement { manifests: manifests.into_iter().collect(), ..Retirement::default() })
    }
}
