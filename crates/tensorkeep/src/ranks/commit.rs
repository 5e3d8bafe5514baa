//! The work of the one rank that commits: it checks what all have reported, and writes the manifest and the entry.

use std::collections::{BTreeMap, HashMap};

use super::Part;
use super::layout::Layout;
use crate::catalog::Checkpoint;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::id::{Digest, Id};
use crate::layout::pack_key;
use crate::log::Commit;
use crate::manifest::Manifest;
use crate::pack::PackRef;
use crate::parallel::Task;
use crate::record::{self, Details};
use crate::save::{Author, Committed, Save, Uploads, write_manifest};
use crate::store::Store;
use crate::tree::State;

/// How many ranks' packs are looked for at a time.
const LOOKERS: usize = 16;

impl Store {
    /// Makes one checkpoint of the parts of all ranks, in their order, and returns once that is durable. Drops nothing.
    ///
    /// Returns `None` if clean-up may have retired a pack that one of them names. All ranks then
    /// [`write`](super::PartWriter::write) again. Fails if the parts leave out any byte of a tensor, or if
    /// their [checksums](super::Share::checksum) differ.
    pub fn commit_parts(&self, run: &str, parts: &[Part], details: Details) -> Result<Option<Checkpoint>> {
        Ok(commit_parts(&self.context, run, None, parts, details)?.map(|(committed, _)| committed.checkpoint))
    }
}

pub(crate) fn commit_parts(
    context: &Context,
    run: &str,
    attempt: Option<&dyn Author>,
    parts: &[Part],
    details: Details,
) -> Result<Option<(Committed, State)>> {
    record::check_run_name(run)?;
    details.check()?;
    let entries = parts.iter().map(|part| part.entries).min();
    let entries = entries.ok_or_else(|| Error::invalid("a checkpoint needs at least one part"))?;
    let Layout { state, shards, chunks, nan_in } = Layout::of(parts, &*context.watcher)?;
    let reported: HashMap<Id, (PackRef, bool)> =
        parts.iter().flat_map(|part| &part.packs).map(|&(pack, is_new)| (pack.name, (pack, is_new))).collect();
    let mut packs: BTreeMap<Id, (PackRef, bool, Vec<Digest>)> = BTreeMap::new();
    for (hash, home) in chunks.iter().flatten() {
        let &(pack, is_new) = reported.get(home).ok_or_else(|| Error::invalid("a part names a pack that it lacks"))?;
        packs.entry(*home).or_insert((pack, is_new, Vec::new())).2.push(*hash);
    }

    let unseen = first_unseen(context, parts)?;
    let doubts = context.read_or_empty(|catalog| {
        let is_retired = reported.keys().any(|pack| catalog.retired.contains(pack));
        Ok((entries >= catalog.retired_since && !is_retired).then_some(catalog.doubts))
    })?;
    let Some(doubts) = doubts else { return Ok(None) };
    if let Some(rank) = unseen {
        return Err(different_stores(rank, &context.storage.location()));
    }

    let mut uploads = Uploads::new(&*context.storage);
    let manifest = write_manifest(&uploads, &Manifest::seal_parts(&state, shards, &chunks)?)?;
    if !uploads.publish()?.is_empty() {
        return Ok(None);
    }
    let new = || packs.values().filter(|(_, is_new, _)| *is_new);
    let save = Save { context, run, attempt, state: &state, details };
    let added = manifest.size + new().map(|(pack, ..)| pack.size).sum::<u64>();
    let record = save.record(Id::random()?, record::now(), added, nan_in.is_some());
    let commit = Commit { record, manifests: vec![manifest], packs: packs.values().map(|(pack, ..)| *pack).collect() };
    save.remember(new().map(|(pack, _, hashes)| (pack.name, &hashes[..])));
    let committed = save.commit(&commit, doubts, nan_in)?;
    Ok(committed.map(|committed| (committed, state)))
}

/// The first rank whose packs are not in this store. One pack of each tells.
fn first_unseen(context: &Context, parts: &[Part]) -> Result<Option<usize>> {
    let samples = parts.iter().enumerate().filter_map(|(rank, part)| {
        part.packs.iter().max_by_key(|(_, is_new)| *is_new).map(|(pack, _)| (rank, pack.name))
    });
    let mut unseen = vec![Vec::new(); LOOKERS.min(parts.len())];
    Task::new(&*context.watcher, "committing", 0).run(&mut unseen, samples, |unseen, (rank, pack)| {
        unseen.extend(context.storage.stat(&pack_key(pack))?.is_none().then_some(rank));
        Ok(0)
    })?;
    Ok(unseen.into_iter().flatten().min())
}

pub(crate) fn different_stores(rank: usize, location: &str) -> Error {
    Error::conflict(format!("rank {rank} does not see the same store at {location} as the rank that commits"))
        .hint("put the store on a file system that all machines share, or on S3")
}
