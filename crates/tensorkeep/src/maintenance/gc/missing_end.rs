//! Tells the orphans of killed saves from checkpoints whose entries are missing from the end of the log.

use std::collections::{HashMap, HashSet};

use crate::catalog::Catalog;
use crate::chunks::Context;
use crate::schema::{layout, record};
use crate::util::error::Result;
use crate::util::id::Id;

/// A killed attempt leaves at most one orphan manifest. This many suggest that the end of the log is missing.
const SUSPECT_ORPHANS: usize = 3;

/// Whether the `listed` manifests suggest that the end of the log is missing. If so, it warns.
pub(super) fn is_suspected(context: &Context, listed: &[Id]) -> Result<bool> {
    let is_orphan =
        |catalog: &Catalog, name: &Id| !catalog.manifests.contains_key(name) && !catalog.retired.contains(name);
    if !context.peek(|catalog| listed.iter().any(|name| is_orphan(catalog, name))) {
        return Ok(false);
    }
    // Missing entries may also have dropped checkpoints that still seem to be held.
    let mut gone = HashSet::new();
    for name in context.peek(|catalog| held_but_unlisted(catalog, listed)) {
        if context.storage.stat(&layout::manifest_key(name))?.is_none() {
            gone.insert(name);
        }
    }
    let (mut orphans, lacks_held, knows_all_retired) = context.read(|catalog| {
        let orphans: Vec<Id> = listed.iter().copied().filter(|name| is_orphan(catalog, name)).collect();
        let lacks_held = held_but_unlisted(catalog, listed).iter().any(|name| gone.contains(name));
        Ok((orphans, lacks_held, catalog.retired_since == 0))
    })?;
    let threshold = if lacks_held { 1 } else { SUSPECT_ORPHANS };
    if orphans.len() < threshold {
        return Ok(false);
    }
    // A summary does not say what was retired, and a clean-up may not have got as far as deleting it.
    if !knows_all_retired {
        let retired = context.audit_log()?.retired;
        orphans.retain(|name| !retired.contains(name));
    }
    if most_between_two_starts(context, &orphans)? < threshold {
        return Ok(false);
    }
    if context.is_first_time("suspect orphans".into()) {
        context.watcher.warning(&format!(
            "{} has the files of checkpoints that its log does not know, so it may be only partly copied\n\
             hint: finish the copy, or recover them with `tensorkeep repair`; `tensorkeep gc` deletes them",
            context.storage.location()
        ));
    }
    Ok(true)
}

fn held_but_unlisted(catalog: &Catalog, listed: &[Id]) -> Vec<Id> {
    let listed: HashSet<&Id> = listed.iter().collect();
    let manifests = catalog.held().filter(|(saved, _)| !saved.damaged).flat_map(|(_, content)| &content.manifests);
    manifests.map(|manifest| manifest.name).filter(|name| !listed.contains(name)).collect()
}

/// The most manifests that were written with no start of an attempt between them.
fn most_between_two_starts(context: &Context, manifests: &[Id]) -> Result<usize> {
    let mut starts: Vec<_> = context.peek(|catalog| {
        let attempts = catalog.runs.values().flat_map(|run| &run.attempts);
        attempts.map(|attempt| record::system_time(attempt.started)).collect()
    });
    starts.sort_unstable();
    let mut counts = HashMap::new();
    for &name in manifests {
        if let Some(stat) = context.storage.stat(&layout::manifest_key(name))? {
            *counts.entry(starts.partition_point(|&start| start <= stat.modified)).or_insert(0) += 1;
        }
    }
    Ok(counts.into_values().max().unwrap_or(0))
}
