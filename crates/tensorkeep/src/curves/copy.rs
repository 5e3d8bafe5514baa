//! Copies the history of a run to another store, with what it shows of the runs that it was forked from.

use std::collections::{BTreeMap, HashSet};

use super::branches::{Runs, warn_of_damage};
use super::removal::needed_by;
use super::{despite_merges, merge};
use crate::chunks::Context;
use crate::schema::history::{self, Listing, Segment, SegmentName};
use crate::util::error::{Error, ErrorKind, Result, split_damage};

/// Returns the bytes written. The destination must be a store.
pub(crate) fn copy(from: &Context, to: &Context, run: &str) -> Result<u64> {
    let mut sent = 0;
    despite_merges(|| {
        let runs = Runs::load(from, &[run])?;
        let mut wanted: BTreeMap<&str, HashSet<SegmentName>> = BTreeMap::new();
        for (run, branch) in needed_by(&runs, run).filter(|(_, branch)| !branch.segments.is_empty()) {
            wanted.entry(run).or_default().extend(branch.segments.iter().map(|segment| segment.name));
        }
        for (run, names) in wanted {
            let directory = history::directory_of(run);
            let there = Listing::take(&*to.storage, &directory)?;
            let mut lacking = Vec::from_iter(names.into_iter().filter(|name| !there.covers(*name)));
            // In this order, a copy that is broken off leaves no gap.
            lacking.sort();
            for name in &lacking {
                match copy_segment(from, Some(to), &directory, *name)? {
                    Ok(size) => sent += size,
                    Err(damage) => warn_of_damage(from, &damage),
                }
            }
            if !lacking.is_empty() {
                merge::delete_covered(to, &directory, &Listing::take(&*to.storage, &directory)?)?;
            }
        }
        Ok(())
    })?;
    Ok(sent)
}

/// Like [`copy`], where trouble with points must not get in the way of checkpoints.
pub(crate) fn copy_or_warn(from: &Context, to: &Context, run: &str) -> Result<()> {
    copy(from, to, run).map(drop).or_else(|error| warn_of_failure(from, run, error))
}

pub(crate) fn warn_of_failure(context: &Context, run: &str, error: Error) -> Result<()> {
    if *error.kind() == ErrorKind::Interrupted {
        return Err(error);
    }
    if context.is_first_time(format!("copying the points of {run}")) {
        let error = error.context(format!("the latest points of run {run:?} are not in both stores"));
        context
            .watcher
            .warning(&error.hint("it is tried again; `tensorkeep push` and `pull` copy them too").to_string());
    }
    Ok(())
}

/// Checks a segment, and writes it to `to` unless it is damaged. Returns its size.
pub(super) fn copy_segment(
    from: &Context,
    to: Option<&Context>,
    directory: &str,
    name: SegmentName,
) -> Result<Result<u64>> {
    let checked = Segment::read(&*from.storage, directory, name)
        .and_then(|segment| segment.contents(&*from.storage)?.1.map_or(Ok(segment), Err));
    let segment = match split_damage(checked)? {
        Ok(segment) => segment,
        Err(damage) => return Ok(Err(damage)),
    };
    to.map_or(Ok(()), |to| history::create(&*to.storage, &segment.key, segment.bytes()))?;
    Ok(Ok(segment.bytes().len() as u64))
}
