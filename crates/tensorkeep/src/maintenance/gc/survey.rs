//! What the log and the storage hold at one moment, as far as clean-up cares.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{Reach, missing_end};
use crate::catalog::{Catalog, CheckpointEntry, Content, LivePack};
use crate::chunks::Context;
use crate::schema::layout::{self, MANIFESTS, PACKS, SUMMARIES};
use crate::schema::log::{self, Commit};
use crate::storage::{Storage, Sweep};
use crate::util::error::Result;
use crate::util::id::Id;

/// How long the clean-up after a save spares the packs of an unfinished transfer or save. Safety does not need it.
const TRANSFER_GRACE: SignedDuration = SignedDuration::from_hours(24);

pub(super) struct Survey {
    pub reach: Reach,
    /// How many entries the log had.
    pub entries: u64,
    pub generation: u64,
    /// The contents of all held checkpoints, newest first.
    pub held: Vec<Arc<Content>>,
    pub live: HashMap<Id, LivePack>,
    /// The packs to look into. Those that are not live are orphans.
    pub candidates: BTreeSet<Id>,
    pub dead_manifests: BTreeSet<Id>,
    /// Bytes of temporary files that were freed on the way.
    pub swept: u64,
}

impl Survey {
    /// Unless it is a `dry_run`, this also deletes the temporary files of dead writers.
    pub fn take(context: &Context, reach: Reach, dry_run: bool) -> Result<Self> {
        let complete = |catalog: &Catalog| catalog.check_complete().map_err(|error| error.context("cannot clean up"));
        context.read(complete)?;
        // The storage is listed before the log is read, so that a save that commits in between leaves no false orphans.
        let mut found =
            if reach > Reach::Dropped { Listed::list(&*context.storage, dry_run)? } else { Listed::default() };
        if reach == Reach::Leftovers && missing_end::is_suspected(context, &found.manifests)? {
            found.packs.clear();
            found.manifests.clear();
        }
        context.read(|catalog| complete(catalog).map(|()| Self::of(catalog, reach, found, &[])))
    }

    /// The survey as it will be once `commit` is in the log, and the checkpoints in `dropped` are dropped.
    pub fn after(catalog: &Catalog, commit: &Commit, dropped: &[Id]) -> Self {
        let mut survey = Self::of(catalog, Reach::Dropped, Listed::default(), dropped);
        let packs = commit.packs.iter().map(|pack| pack.name).collect();
        survey.held.insert(0, Arc::new(Content { manifests: commit.manifests.clone(), packs }));
        for pack in &commit.packs {
            survey.live.entry(pack.name).or_insert(LivePack::new(pack.size, catalog.next));
        }
        survey
    }

    fn of(catalog: &Catalog, reach: Reach, found: Listed, being_dropped: &[Id]) -> Self {
        let being_dropped: HashSet<&Id> = being_dropped.iter().collect();
        let stays = |saved: &CheckpointEntry| saved.held && !being_dropped.contains(&saved.record.id);
        let mut held: Vec<_> = catalog.held().filter(|(saved, _)| stays(saved)).collect();
        held.sort_by_key(|(saved, _)| Reverse(saved.entry));
        let held: Vec<_> = held.into_iter().map(|(_, content)| content.clone()).collect();
        let dropped = catalog.checkpoints.values().filter(|saved| saved.content.is_some() && !stays(saved));

        let mut dead_manifests: BTreeSet<Id> =
            found.manifests.into_iter().filter(|name| !catalog.manifests.contains_key(name)).collect();
        let mut candidates: BTreeSet<Id> =
            found.packs.into_iter().filter(|name| !catalog.packs.contains_key(name)).collect();
        for content in dropped.filter_map(|saved| saved.content.as_ref()) {
            dead_manifests.extend(content.manifests.iter().map(|manifest| manifest.name));
            candidates.extend(content.packs.iter().filter(|name| catalog.packs.contains_key(name)));
        }
        let listed: HashSet<&Id> = held.iter().flat_map(|content| &content.packs).collect();
        candidates.extend(catalog.packs.keys().filter(|name| reach == Reach::Everything || !listed.contains(name)));
        let is_in_progress = |name: &Id| found.in_progress.contains(&layout::pack_key(*name));
        // In a bucket only the newest packs of a long save show that its writer is alive.
        let is_delivering = found.is_remote
            && catalog.packs.iter().any(|(name, pack)| pack.delivered.is_some() && is_in_progress(name));
        candidates.retain(|name| match catalog.packs.get(name).and_then(|pack| pack.delivered) {
            Some(_) if reach == Reach::Everything => !is_delivering && !is_in_progress(name),
            Some(delivered) => Timestamp::now().duration_since(delivered) > TRANSFER_GRACE,
            None => true,
        });

        let (entries, generation, live) = (catalog.next, catalog.generation, catalog.packs.clone());
        Self { reach, entries, generation, held, live, candidates, dead_manifests, swept: found.swept }
    }
}

/// The objects in the storage, less those of saves that seem to be in progress.
#[derive(Default)]
struct Listed {
    packs: Vec<Id>,
    manifests: Vec<Id>,
    in_progress: HashSet<String>,
    is_remote: bool,
    swept: u64,
}

impl Listed {
    fn list(storage: &dyn Storage, dry_run: bool) -> Result<Self> {
        let sweep = |directory: &str| if dry_run { Ok(Sweep::default()) } else { storage.sweep(directory) };
        let (mut swept, mut in_progress) = (0, HashSet::new());
        let mut settled = |directory: &str| {
            let mut names = layout::list_ids(storage, directory)?;
            let sweep = sweep(directory)?;
            swept += sweep.freed;
            names.retain(|name| !sweep.in_progress.contains(&format!("{directory}/{name}")));
            in_progress.extend(sweep.in_progress);
            Ok(names)
        };
        let (packs, manifests): (Result<_>, Result<_>) = (settled(PACKS), settled(MANIFESTS));
        // Only a file system has temporary files.
        if !storage.is_remote() {
            log::Overwritten::check_none(storage).map_err(|error| error.context("cannot clean up"))?;
            let newest_of_log = log::directories(storage)?.into_iter().rev().take(2);
            for directory in newest_of_log.chain([SUMMARIES.into(), String::new()]) {
                swept += sweep(&directory)?.freed;
            }
        }
        Ok(Self { packs: packs?, manifests: manifests?, in_progress, is_remote: storage.is_remote(), swept })
    }
}
