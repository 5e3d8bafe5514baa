//! Compaction: stores the older checkpoints of each run as differences from a few that stay self-contained.

mod choice;
mod history;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use choice::BaseChoice;
use history::History;
use serde::Serialize;

use super::gc::{Job, Rewrite};
use crate::chunks::Context;
use crate::chunks::pack_cache::OpenPack;
use crate::codec;
use crate::schema::layout::pack_key;
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::Id;

/// How many tries a compaction gets if clean-up keeps changing the store.
const ROUNDS: usize = 10;

/// What a compaction did, or in a dry run would do.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Compacted {
    /// By how many bytes the store shrank.
    pub saved: u64,
    /// How many chunks became differences.
    pub chunks: u64,
    /// How many packs were left as they are, because they are damaged or other work used them meanwhile.
    pub skipped: u64,
}

pub(crate) fn compact(context: &Context, dry_run: bool) -> Result<Compacted> {
    for _ in 0..ROUNDS {
        if let Some((rewrite, jobs)) = plan(context, dry_run).map_err(explain)? {
            let done = rewrite.run("compacting", &jobs)?;
            let saved = done.before.saturating_sub(done.after);
            return Ok(Compacted { saved, chunks: done.chunks, skipped: done.skipped });
        }
    }
    Err(Error::conflict("this compaction was repeatedly interrupted by a clean-up in another process")
        .hint("try again later"))
}

fn explain(error: Error) -> Error {
    let error = error.context("cannot compact");
    if error.is_damage() && error.hint_text().is_none() { error.hint("run `tensorkeep verify`") } else { error }
}

/// Returns `None` if clean-up deleted a pack before its index was read.
fn plan(context: &Context, dry_run: bool) -> Result<Option<(Rewrite<'_>, Vec<Job>)>> {
    let (generation, live, reusable, history) = context.read(|catalog| {
        catalog.check_complete()?;
        Ok((catalog.generation, catalog.packs.clone(), catalog.reusable_packs(), History::of(catalog)))
    })?;
    let mut names: Vec<Id> = live.keys().copied().collect();
    names.sort_by_key(|name| (live[name].first_named, *name));
    let Some(packs) = open_all(context, &names)? else { return Ok(None) };

    let mut choice = BaseChoice::new(&packs);
    history.choose(context, &mut choice)?;
    let job = |pack: Arc<OpenPack>| {
        let plain = pack.index.chunks.values().filter(|chunk| chunk.base.is_none());
        let forms: HashMap<_, _> = plain.filter_map(|chunk| Some((chunk.hash, choice.form_of(chunk.hash)?))).collect();
        (reusable.contains_key(&pack.name) && !forms.is_empty()).then_some(Job { pack, forms })
    };
    let jobs = packs.into_iter().filter_map(job).collect();
    let last_named = live.into_iter().map(|(name, pack)| (name, pack.last_named)).collect();
    Ok(Some((Rewrite { context, generation, last_named, dry_run }, jobs)))
}

/// Fails if a pack that a checkpoint names is unreadable, since it may hold differences whose bases must stay.
fn open_all(context: &Context, names: &[Id]) -> Result<Option<Vec<Arc<OpenPack>>>> {
    let open = |&name: &Id| split_damage(context.packs().open(&*context.storage, name));
    let (mut packs, mut unreadable) = (Vec::new(), HashMap::new());
    for (&name, pack) in names.iter().zip(context.each(names, open)?) {
        match pack {
            Ok(pack) if pack.index.chunks.values().all(|chunk| codec::is_known(chunk.codec)) => packs.push(pack),
            Ok(_) => return Err(Error::too_new(format!("{} uses an unknown codec", pack_key(name)))),
            Err(damage) => _ = unreadable.insert(name, damage),
        }
    }
    if unreadable.is_empty() {
        return Ok(Some(packs));
    }
    context.read(|catalog| {
        if unreadable.keys().any(|name| !catalog.packs.contains_key(name)) {
            return Ok(None);
        }
        let named: HashSet<&Id> = catalog.held().flat_map(|(_, content)| &content.packs).collect();
        unreadable.into_iter().find(|(name, _)| named.contains(name)).map_or(Ok(Some(packs)), |(_, damage)| Err(damage))
    })
}
