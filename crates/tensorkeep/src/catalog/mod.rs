//! What the log adds up to: runs, checkpoints, models and live packs.
//!
//! A [`Catalog`] is built by applying the log's entries in order, and [`cache`] keeps one up to date and appends to the
//! log. Refs and retention are pure functions of a catalog.

pub(crate) mod cache;
mod copies;
mod edits;
mod line;
mod models;
mod refs;
mod repairs;
pub(crate) mod retention;
mod run_edits;
mod run_summary;
mod runs;
mod similar;
mod tracked;
mod views;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub(crate) use edits::{EditTimes, Field};
use jiff::Timestamp;
pub(crate) use line::Branch;
pub(crate) use models::AliasHistory;
use models::Model;
pub use models::{ModelVersion, VersionStatus};
pub(crate) use run_summary::{MIN_FOR_RUN_SUMMARIES, RunSummaries};
pub(crate) use runs::{AttemptState, RunState};
use serde::{Deserialize, Serialize};
pub(crate) use similar::did_you_mean;
pub use views::{AttemptRecord, Checkpoint, Filter, RetentionStatus, Run};

use crate::schema::envelope::FORMAT_VERSION;
use crate::schema::log::{Change, Commit, Entry, Retirement, entry_key};
use crate::schema::manifest::ManifestRef;
use crate::schema::pack::PackRef;
use crate::schema::record::{Annotation, Identity, Record};
use crate::util::error::{Error, Result};
use crate::util::fail_point;
use crate::util::id::Id;

/// What the log says, up to some entry.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Catalog {
    /// The number that the next entry will have.
    pub next: u64,
    /// The number and id of the last entry that could be read.
    pub last_entry: Option<(u64, Id)>,
    pub checkpoints: BTreeMap<Id, CheckpointEntry>,
    pub runs: BTreeMap<String, RunState>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, Model>,
    pub packs: HashMap<Id, LivePack>,
    /// The checkpoint of each manifest that is committed and not retired.
    pub manifests: HashMap<Id, Id>,
    /// Whether it covers a change that the first release does not know. This field makes that release pass it over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub later_kinds: bool,
    /// The packs and manifests retired since this was loaded. Work begun since then needs to know of no others.
    #[serde(skip)]
    pub retired: HashSet<Id>,
    /// The packs that have become live since this was loaded, in that order.
    #[serde(skip)]
    pub arrivals: Vec<Id>,
    /// From this entry on, no retirement is missing from `retired`.
    #[serde(skip)]
    pub retired_since: u64,
    /// Rises whenever this process may have missed a retirement. A save that sees it change must write its packs again.
    #[serde(skip)]
    pub generation: u64,
    /// The number of the last entry that is damaged or missing, and its error.
    #[serde(skip)]
    pub lost: Option<(u64, Error)>,
    /// How many entries are damaged or missing.
    #[serde(skip)]
    lost_count: u64,
    /// An entry with a change that this version does not know.
    #[serde(skip)]
    unknown: Option<u64>,
    /// An entry that this version may not write after.
    #[serde(skip)]
    closed_by: Option<u64>,
}

/// A checkpoint's record, with everything that later entries changed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CheckpointEntry {
    pub record: Record,
    /// The number of the entry that committed or rewound it, which orders checkpoints across runs.
    pub entry: u64,
    /// The attempt, by position in its run, whose config and labels it has.
    pub settings: Option<usize>,
    pub tags: Vec<String>,
    pub note: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub edited: EditTimes,
    /// Whether it was committed with content. If not, it is only a record of something that is elsewhere.
    pub copied: bool,
    pub held: bool,
    pub pinned: bool,
    pub damaged: bool,
    /// The model and number of each version that points at it and is not archived.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<(String, u64)>,
    /// When a user last rewound the run to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewound: Option<Timestamp>,
    /// The files that were exported from it, and that lead back to it when they are loaded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exports: Vec<Identity>,
    /// Whether a more complete record has taken its place, or its run was removed while it had no content.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unlisted: bool,
    /// Stays after a drop, until clean-up retires the manifests.
    pub content: Option<Arc<Content>>,
}

/// The objects that hold a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Content {
    pub manifests: Vec<ManifestRef>,
    pub packs: BTreeSet<Id>,
}

/// A pack that an entry has named and none has retired.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LivePack {
    pub size: u64,
    pub first_named: u64,
    pub last_named: u64,
    /// When an unfinished save or transfer delivered it. This is cleared when another change names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivered: Option<Timestamp>,
    /// Whether an entry that a repair wrote off may have retired it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub doubtful: bool,
}

impl LivePack {
    /// A pack that `entry` is the first to name.
    pub fn new(size: u64, entry: u64) -> Self {
        Self { size, first_named: entry, last_named: entry, delivered: None, doubtful: false }
    }
}

impl Catalog {
    pub fn apply(&mut self, entry: Entry, writer: u16) {
        if writer > FORMAT_VERSION {
            self.closed_by = Some(entry.number);
        }
        self.next = entry.number;
        entry.changes.into_iter().for_each(|change| self.apply_change(change));
        self.last_entry = Some((entry.number, entry.id));
        self.next += 1;
    }

    /// Skips the entries up to and including `last`, which cannot be read.
    pub fn mark_lost(&mut self, last: u64, cause: Error) {
        self.lost = Some((last, cause));
        self.lost_count += last + 1 - self.next;
        self.generation += 1;
        self.next = last + 1;
        self.retired_since = self.next;
    }

    // A change may name what a lost entry would have introduced. It is then ignored.
    fn apply_change(&mut self, change: Change) {
        self.later_kinds |= change.is_later_kind();
        match change {
            Change::Start(start) => self.runs.entry(start.run.clone()).or_default().start(*start),
            Change::End { run, attempt, status, ended } => {
                if let Some(run) = self.runs.get_mut(&run) {
                    run.end(attempt, status, ended);
                }
            }
            Change::Commit(commit) => self.commit(*commit),
            Change::Drop { checkpoints } => checkpoints.into_iter().for_each(|id| self.drop_checkpoint(id)),
            Change::Retire(retirement) => self.retire(retirement),
            Change::Pin { checkpoint, pinned } => self.edit(checkpoint, |saved| saved.pinned = pinned),
            Change::Mark { checkpoint, damaged } => self.edit(checkpoint, |saved| saved.damaged = damaged),
            Change::Annotate { checkpoint, annotation, edited, exports } => {
                self.edit(checkpoint, |saved| {
                    saved.apply_edit(annotation, edited);
                    saved.exports.extend(exports);
                });
            }
            Change::Rewind { checkpoint, sequence, time } => self.rewind(checkpoint, sequence, time),
            Change::Copy(copy) => self.copy(*copy),
            Change::CopyAttempt(attempt) => self.copy_attempt(*attempt),
            Change::CopyRestart { run, sequence, time } => {
                self.runs.entry(run).or_default().copy_restart(sequence, time)
            }
            Change::Deliver { packs, time } => self.deliver(&packs, time),
            Change::Input { run, attempt, checkpoint } => {
                self.runs.entry(run).or_default().inputs.push((attempt, checkpoint));
            }
            Change::Rename { checkpoint, path, name, step } => {
                self.edit(checkpoint, |CheckpointEntry { record, .. }| {
                    (record.path, record.details.name, record.details.step) = (Some(path), name, step);
                })
            }
            Change::Register { model, version, checkpoint, created } => {
                self.register(model, version, checkpoint, created)
            }
            Change::Alias { model, alias, version } => self.move_alias(model, alias, version),
            Change::Publish { model, version } => self.advance_version(&model, version, VersionStatus::Published),
            Change::Archive { model, version } => self.advance_version(&model, version, VersionStatus::Archived),
            Change::Unarchive { model, version } => self.unarchive(model, version),
            Change::Keep { run, rules } => self.runs.entry(run).or_default().set_rules(*rules),
            Change::AnnotateRun { run, annotation } => self.runs.entry(run).or_default().annotation = Some(annotation),
            Change::RemoveRun { run } => self.remove_run(&run),
            Change::Repair(repair) => self.repair(*repair),
            Change::Unknown(_) => self.unknown = Some(self.next),
        }
    }

    fn edit(&mut self, id: Id, edit: impl FnOnce(&mut CheckpointEntry)) {
        if let Some(saved) = self.checkpoints.get_mut(&id) {
            edit(saved);
        }
    }

    fn commit(&mut self, Commit { record, manifests, packs }: Commit) {
        let run = self.runs.entry(record.run.clone()).or_default();
        let settings = run.commit(&record, !manifests.is_empty());
        let of_attempt = settings.map(|attempt| &run.attempts[attempt].tags);
        let mut tags = run.annotation.as_ref().map(|given| &given.tags).or(of_attempt).cloned().unwrap_or_default();
        add_tags(&mut tags, record.tags.iter().cloned());
        self.manifests.extend(manifests.iter().map(|manifest| (manifest.name, record.id)));
        packs.iter().for_each(|pack| self.name_pack(pack));
        let content = Content { manifests, packs: packs.iter().map(|pack| pack.name).collect() };
        let saved = CheckpointEntry { entry: self.next, settings, tags, ..CheckpointEntry::new(record, Some(content)) };
        let saved = self.in_place_of_parts(saved);
        self.checkpoints.insert(saved.record.id, saved);
    }

    fn name_pack(&mut self, pack: &PackRef) {
        if !self.packs.contains_key(&pack.name) {
            self.arrivals.push(pack.name);
        }
        let live = self.packs.entry(pack.name).or_insert(LivePack::new(pack.size, self.next));
        (live.last_named, live.delivered) = (self.next, None);
    }

    fn drop_checkpoint(&mut self, id: Id) {
        if let Some(saved) = self.checkpoints.get_mut(&id) {
            saved.held = false;
            if let Some(run) = self.runs.get_mut(&saved.record.run) {
                run.held.remove(&(saved.record.sequence, id));
            }
        }
    }

    fn rewind(&mut self, id: Id, sequence: u64, time: Option<Timestamp>) {
        if let Some(saved) = self.checkpoints.get_mut(&id).filter(|saved| saved.held) {
            if let Some(run) = self.runs.get_mut(&saved.record.run) {
                run.rewind(id, saved.record.sequence, sequence);
            }
            (saved.record.sequence, saved.entry, saved.rewound) = (sequence, self.next, saved.rewound.max(time));
        }
    }

    fn retire(&mut self, Retirement { packs, manifests, moves }: Retirement) {
        for manifest in &manifests {
            if let Some(checkpoint) = self.manifests.remove(manifest) {
                // It was dropped before, unless the entry that said so is lost.
                self.drop_checkpoint(checkpoint);
                self.edit(checkpoint, |saved| saved.content = None);
            }
        }
        packs.iter().for_each(|pack| _ = self.packs.remove(pack));
        self.retired.extend(packs.into_iter().chain(manifests));
        if moves.is_empty() {
            return;
        }
        moves.iter().flat_map(|moved| &moved.to).for_each(|pack| self.name_pack(pack));
        let moves: HashMap<Id, Vec<PackRef>> = moves.into_iter().map(|moved| (moved.from, moved.to)).collect();
        for content in self.checkpoints.values_mut().filter_map(|saved| saved.content.as_mut()) {
            let moved: Vec<_> = content.packs.iter().filter_map(|name| moves.get_key_value(name)).collect();
            for (from, to) in moved {
                let packs = &mut Arc::make_mut(content).packs;
                packs.remove(from);
                packs.extend(to.iter().map(|pack| pack.name));
            }
        }
    }

    /// The checkpoints whose content is held.
    pub fn held(&self) -> impl Iterator<Item = (&CheckpointEntry, &Arc<Content>)> {
        self.checkpoints.values().filter(|saved| saved.held).filter_map(|saved| Some((saved, saved.content.as_ref()?)))
    }

    /// Whether a dropped checkpoint may be waiting for clean-up, judged by counting manifests and held checkpoints.
    pub fn has_dropped_content(&self) -> bool {
        self.manifests.len() != self.runs.values().map(|run| run.held.len()).sum::<usize>()
    }

    /// The pack, if a save may reuse its chunks: it is live, and no lost entry can have retired it.
    pub fn reusable(&self, name: Id) -> Option<PackRef> {
        self.packs.get(&name).filter(|pack| !self.may_be_retired(pack)).map(|pack| PackRef { name, size: pack.size })
    }

    /// All [`reusable`](Self::reusable) packs, with their sizes.
    pub fn reusable_packs(&self) -> HashMap<Id, u64> {
        let reusable = self.packs.iter().filter(|(_, pack)| !self.may_be_retired(pack));
        reusable.map(|(name, pack)| (*name, pack.size)).collect()
    }

    pub fn check_writable(&self) -> Result<()> {
        let refuse =
            |number| Error::too_new(format!("this version cannot write to the store after {}", entry_key(number)));
        self.closed_by.map(refuse).map_or(Ok(()), Err)
    }

    /// Fails if a later version has written what this one cannot take into account.
    pub fn check_understood(&self) -> Result<()> {
        self.check_writable()?;
        let refuse = |number| Error::too_new(format!("{} holds a change of an unknown kind", entry_key(number)));
        self.unknown.map(refuse).map_or(Ok(()), Err)
    }

    /// Fails unless every entry was read and understood. Otherwise nobody can tell what is still needed.
    pub fn check_complete(&self) -> Result<()> {
        self.check_understood()?;
        let hint = "saves and loads still work, but nothing is deleted until you put that file back from a backup \
                    or run `tensorkeep repair`";
        match &self.lost {
            Some((_, cause)) if !fail_point::is_off("lost-entry-stops-deletion") => Err(cause.clone().hint(hint)),
            _ => Ok(()),
        }
    }
}

fn add_tags(tags: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    for tag in more {
        if !tags.contains(&tag) {
            tags.push(tag);
        }
    }
}

impl CheckpointEntry {
    pub fn new(record: Record, content: Option<Content>) -> Self {
        let content = content.filter(|content| !content.manifests.is_empty()).map(Arc::new);
        let held = content.is_some();
        Self {
            record,
            entry: 0,
            settings: None,
            tags: Vec::new(),
            note: None,
            edited: EditTimes::new(),
            copied: held,
            held,
            pinned: false,
            damaged: false,
            versions: Vec::new(),
            rewound: None,
            exports: Vec::new(),
            unlisted: false,
            content,
        }
    }

    /// Whether it counts as an input of `run` when it is a parent there: it is of another run, or only a record.
    pub fn is_foreign_to(&self, run: &str) -> bool {
        self.record.run != run || !self.copied
    }

    fn annotate(&mut self, Annotation { tags, metrics, note }: Annotation) {
        self.record.details.metrics.extend(metrics);
        if let Some(tags) = tags {
            self.tags = tags;
        }
        if let Some(note) = note {
            self.note = Some(note).filter(|note| !note.is_empty());
        }
    }

    /// Its content, or an error that says that it has none.
    pub fn held_content(&self) -> Result<&Arc<Content>> {
        self.content.as_ref().filter(|_| self.held).ok_or_else(|| {
            if let (false, Some(path)) = (self.copied, &self.record.path) {
                let message = format!("{} is only a record: its files were not copied", self.record.label());
                return Error::not_found(message).hint(format!("they were at {path}"));
            }
            Error::not_found(format!("{} was dropped, and only its record is left", self.record.label()))
                .hint("pin a checkpoint to protect it from being dropped")
        })
    }
}
