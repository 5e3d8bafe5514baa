//! Merges small segments, so that a long run leaves few files. Anyone may do so: a merged segment is durable
//! before those that it covers are deleted.

use crate::chunks::Context;
use crate::schema::history::{self, Contents, Listing, Segment, SegmentName};
use crate::schema::{heartbeat, purge};
use crate::util::error::{ErrorKind, Result};

/// A segment and its size.
type File = (SegmentName, u64);

/// Says how many of a writer's last segments to merge.
pub(super) type Choose = fn(&[File]) -> usize;

/// So many segments of one age become one.
const FAN_IN: usize = 8;

/// A merge holds its points in memory, at five times their stored size.
const MAX_MERGED: u64 = 32 << 20;

/// A job that is being stopped has little time.
const MAX_MERGED_AT_CLOSE: u64 = 8 << 20;

/// Each point is written again about six times in a month.
pub(super) fn as_they_age(files: &[File]) -> usize {
    let age = |(name, _): &File| (name.last - name.first).saturating_add(1).ilog(FAN_IN as u64);
    let ages = || files.iter().rev().map(age);
    let run_up_to = |oldest| ages().take_while(move |age| *age <= oldest);
    let is_full = |oldest: &u32| run_up_to(*oldest).filter(|age| age == oldest).count() >= FAN_IN;
    ages().filter(is_full).max().map_or(0, |oldest| run_up_to(oldest).count())
}

pub(super) fn at_close(files: &[File]) -> usize {
    let totals = files.iter().rev().scan(0, |total, (_, size)| {
        *total += size;
        Some(*total)
    });
    totals.take_while(|total| *total <= MAX_MERGED_AT_CLOSE).count()
}

/// Merges what `choose` picks of a writer's own `files`, and leaves there those that may be merged again.
pub(super) fn merge_own(context: &Context, directory: &str, files: &mut Vec<File>, choose: Choose) -> Result<()> {
    while let count @ 2.. = choose(files) {
        // After a failure they are forgotten, and left to `tidy`.
        let chosen = files.split_off(files.len() - count);
        let merged = merge_groups(context, directory, &chosen)?;
        let is_one = merged.len() == 1;
        if !is_one {
            files.clear();
        }
        files.extend(merged.last());
    }
    Ok(())
}

/// Merges neighbours for as long as they fit in one segment. Returns what there is afterwards.
fn merge_groups(context: &Context, directory: &str, files: &[File]) -> Result<Vec<File>> {
    let mut groups: Vec<Vec<File>> = Vec::new();
    for &(name, size) in files {
        let takes_it = |group: &&mut Vec<File>| {
            let total: u64 = group.iter().map(|(_, size)| size).sum();
            total + size <= MAX_MERGED && group.last().is_some_and(|(last, _)| last.is_followed_by(name))
        };
        match groups.last_mut().filter(takes_it) {
            Some(group) => group.push((name, size)),
            None => groups.push(vec![(name, size)]),
        }
    }
    groups.iter().map(|group| merge(context, directory, group)).collect()
}

/// Fails if one is damaged, since a repair may yet get its points back.
fn merge(context: &Context, directory: &str, group: &[File]) -> Result<File> {
    let [(first, _), .., (last, _)] = *group else { return Ok(group[0]) };
    let storage = &*context.storage;
    let mut merged = Contents::default();
    for segment in context.each(group, |(name, _)| Segment::read(storage, directory, *name))? {
        match segment.contents(storage)? {
            (contents, None) => merged.append(contents),
            (_, Some(damage)) => return Err(damage),
        }
    }
    let (name, bytes) = (SegmentName { first: first.first, ..last }, merged.encode()?);
    history::create(storage, &name.key(directory), &bytes)?;
    delete(context, directory, group)?;
    Ok((name, bytes.len() as u64))
}

/// Returns the bytes freed.
pub(super) fn delete(context: &Context, directory: &str, files: &[File]) -> Result<u64> {
    let delete = |(name, size): &File| context.storage.delete(&name.key(directory)).map(|()| *size);
    Ok(context.each(files, delete)?.iter().sum())
}

/// Deletes covered segments. Whoever wrote the ones that cover them may have died before they were durable.
pub(super) fn delete_covered(context: &Context, directory: &str, listing: &Listing) -> Result<u64> {
    if !listing.covered.is_empty() {
        context.storage.sync(directory)?;
    }
    delete(context, directory, &listing.covered)
}

/// Does what killed writers have left undone. Returns the bytes freed, or with `dry_run` an estimate.
pub(super) fn tidy(context: &Context, directory: &str, dry_run: bool) -> Result<u64> {
    let storage = &*context.storage;
    let listing = Listing::take(storage, directory)?;
    if dry_run {
        return Ok(listing.covered.iter().map(|(_, size)| size).sum());
    }
    let swept = if storage.is_remote() { 0 } else { storage.sweep(directory)?.freed };
    let mut freed = swept + delete_covered(context, directory, &listing)?;
    for files in listing.current.chunk_by(|one, other| one.0.writer == other.0.writer) {
        let [_, .., (newest, _)] = files else { continue };
        if storage.stat(&newest.key(directory))?.is_none_or(|stat| heartbeat::is_recent(stat.modified)) {
            continue;
        }
        let size = |files: &[File]| files.iter().map(|(_, size)| size).sum::<u64>();
        match merge_groups(context, directory, files) {
            Ok(merged) => freed += size(files).saturating_sub(size(&merged)),
            Err(error) if error.is_damage() || error.is_out_of_space() || *error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(freed)
}

/// Writes old segments again before a purge takes them.
pub(super) fn renew_old(context: &Context, directory: &str) -> Result<()> {
    let storage = &*context.storage;
    if storage.is_remote() {
        return Ok(());
    }
    for (name, _) in Listing::take(storage, directory)?.current {
        if purge::is_old_or_gone(storage, &name.key(directory))? {
            storage.renew(&name.key(directory))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::id::Id;

    #[test]
    fn two_days_of_flushes_leave_dozens_of_files() {
        let (mut files, mut most, mut rewritten) = (Vec::new(), 0, 0);
        let flushes = 48 * 1200;
        for serial in 0..flushes {
            files.push((SegmentName { writer: Id::MIN, first: serial, last: serial, is_rest: false }, 1));
            while let count @ 2.. = as_they_age(&files) {
                let chosen = files.split_off(files.len() - count);
                let size = chosen.iter().map(|(_, size)| size).sum();
                files.push((SegmentName { first: chosen[0].0.first, ..chosen[count - 1].0 }, size));
                rewritten += size;
            }
            most = most.max(files.len());
        }
        assert!(most <= 40 && rewritten <= 5 * flushes, "{most} files, {rewritten} rewritten");
    }
}
