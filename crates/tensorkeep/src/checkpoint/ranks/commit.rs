//! The commit on rank 0: it checks what all ranks have reported, and writes the manifest and the log entry.

use std::collections::{BTreeMap, HashMap};

use super::WriteResult;
use super::layout::Layout;
use crate::checkpoint::save::{Committed, Save, SavingAttempt, StoredState};
use crate::chunks::{Context, Uploads, WrittenPack};
use crate::schema::layout::pack_key;
use crate::schema::manifest::Manifest;
use crate::schema::pack::PackRef;
use crate::schema::record::{self, Details};
use crate::tree::State;
use crate::util::error::{Error, Result};
use crate::util::id::{Digest, Id};
use crate::util::parallel::Task;

/// How many ranks' packs are looked for at a time.
const MAX_LOOKUPS: usize = 16;

pub(crate) fn commit_parts(
    context: &Context,
    run: &str,
    attempt: Option<&dyn SavingAttempt>,
    parts: &[WriteResult],
    details: Details,
) -> Result<Option<(Committed, State)>> {
    record::check_run_name(run)?;
    details.check()?;
    let entries = parts.iter().map(|part| part.entries).min();
    let entries = entries.ok_or_else(|| Error::invalid("a checkpoint needs at least one part"))?;
    let Layout { state, shards, chunks, nan_in } = Layout::of(parts, &*context.watcher)?;
    let reported: HashMap<Id, (PackRef, bool)> =
        parts.iter().flat_map(|part| &part.packs).map(|&(pack, is_new)| (pack.name, (pack, is_new))).collect();
    let mut hashes_in: BTreeMap<Id, Vec<Digest>> = BTreeMap::new();
    for (hash, pack) in chunks.iter().flatten() {
        hashes_in.entry(*pack).or_default().push(*hash);
    }
    let (mut packs, mut written) = (BTreeMap::new(), Vec::new());
    for (name, hashes) in hashes_in {
        let &(pack, is_new) = reported.get(&name).ok_or_else(|| Error::invalid("a part names a pack that it lacks"))?;
        packs.insert(name, pack);
        if is_new {
            written.push(WrittenPack { pack, hashes });
        }
    }

    let unseen = first_unseen(context, parts)?;
    let generation = context.read_or_empty(|catalog| {
        let is_retired = reported.keys().any(|pack| catalog.retired.contains(pack));
        Ok((entries >= catalog.retired_since && !is_retired).then_some(catalog.generation))
    })?;
    let Some(generation) = generation else { return Ok(None) };
    if let Some(rank) = unseen {
        return Err(different_stores(rank, &context.storage.location()));
    }

    let mut uploads = Uploads::new(context);
    let manifest = uploads.write_manifest(&Manifest::seal_parts(&state, shards, &chunks)?)?;
    if !uploads.publish()?.is_empty() {
        return Ok(None);
    }
    context.add_to_index(&written);
    let save = Save { context, run, attempt, state: &state, details };
    let committed =
        save.commit(save.record()?, StoredState { manifest, packs, written: &written, nan_in }, generation)?;
    Ok(committed.map(|committed| (committed, state)))
}

/// The first rank whose packs are not in this store. It is enough to look for one pack of each rank.
fn first_unseen(context: &Context, parts: &[WriteResult]) -> Result<Option<usize>> {
    let samples = parts.iter().enumerate().filter_map(|(rank, part)| {
        part.packs.iter().max_by_key(|(_, is_new)| *is_new).map(|(pack, _)| (rank, pack.name))
    });
    let mut unseen = vec![Vec::new(); MAX_LOOKUPS.min(parts.len())];
    Task::new(&*context.watcher, "committing", 0).run(&mut unseen, samples, |unseen, (rank, pack)| {
        unseen.extend(context.storage.stat(&pack_key(pack))?.is_none().then_some(rank));
        Ok(0)
    })?;
    Ok(unseen.into_iter().flatten().min())
}

pub(crate) fn different_stores(rank: usize, location: &str) -> Error {
    Error::conflict(format!("rank {rank} does not see the same store at {location} as the rank that commits"))
        .hint("put the store on a file system that all machines share, or in a bucket")
}
