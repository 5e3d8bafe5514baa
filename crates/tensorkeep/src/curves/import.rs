//! Adds points that another tool has logged.

use std::collections::BTreeMap;

use super::merge;
use crate::chunks::Context;
use crate::schema::history::{self, Branch, BranchId, Contents, Listing, Point, SegmentName};
use crate::schema::layout;
use crate::schema::log::Change;
use crate::schema::record::{self, Start, Status};
use crate::util::error::Result;
use crate::util::id::{Digest, Id};

/// Makes the run if there is none.
pub(crate) fn ensure_run(context: &Context, run: &str) -> Result<()> {
    context.read_or_empty(|catalog| catalog.check_writable())?;
    layout::ensure(&*context.storage)?;
    let (attempt, now) = (Id::random()?, record::now());
    context.transact(|catalog| {
        let start = Change::Start(Box::new(Start::bare(attempt, run, now)));
        let end = Change::End { run: run.into(), attempt, status: Status::Finished, ended: now };
        Ok((if catalog.run(run).is_ok() { Vec::new() } else { vec![start, end] }, ()))
    })
}

/// Adds the points of one `source` as a branch, and returns how many are new. The source may have grown since last time.
pub(crate) fn add(context: &Context, run: &str, source: &str, points: BTreeMap<String, Vec<Point>>) -> Result<u64> {
    let count: u64 = points.values().map(|points| points.len() as u64).sum();
    let Some(started) = points.values().flatten().map(|point| point.time.saturating_mul(1000)).min() else {
        return Ok(0);
    };
    // A run that was removed and made again must not take its former points for its own.
    let former = context.peek(|catalog| catalog.runs.get(run).map_or(0, |known| known.first_attempt));
    let writer = Id::derived(Digest::of(format!("{run}/{former}/{started}/{source}").as_bytes()));
    // Each point counts as a flush, so that a longer import covers a shorter one.
    let name = SegmentName { writer, first: 0, last: count - 1, is_rest: false };
    let (storage, directory) = (&*context.storage, history::directory_of(run));
    let listing = Listing::take(storage, &directory)?;
    if listing.covers(name) {
        return Ok(0);
    }
    let known = listing.current.iter().filter(|(known, _)| known.writer == writer && !known.is_rest);
    let known = known.map(|(known, _)| known.last + 1).max().unwrap_or(0);
    let id = BranchId { attempt: Some(writer), number: None };
    let imported = Some(record::now().as_microsecond());
    let branch = Some(Branch { has_trained: true, imported, ..Branch::new(id, started, None, 0) });
    history::create(storage, &name.key(&directory), &Contents { branch, saves: Vec::new(), points }.encode()?)?;
    merge::delete_covered(context, &directory, &Listing::take(storage, &directory)?)?;
    Ok(count.saturating_sub(known))
}
