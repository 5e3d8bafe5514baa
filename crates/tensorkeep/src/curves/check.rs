//! Finds damaged and missing segments, and mends them as far as that can be done.

use std::collections::HashMap;

use super::branches::missing;
use super::copy::copy_segment;
use super::despite_merges;
use crate::chunks::Context;
use crate::schema::history::{self, Branch, Contents, Listing, Segment, SegmentName};
use crate::util::error::{Error, ErrorKind, Result, split_damage};

/// A segment that is damaged or missing.
pub(crate) struct Fault {
    directory: String,
    name: SegmentName,
    pub message: String,
}

/// Reads and checks every segment. Also returns why some could not be read.
pub(crate) fn faults(context: &Context) -> Result<(Vec<Fault>, Vec<String>)> {
    let mut unread = Vec::new();
    let mut note = |error: Error| {
        if *error.kind() == ErrorKind::Interrupted {
            return Err(error);
        }
        unread.push(format!("some history is not checked: {}", error.message()));
        Ok(())
    };
    let directories = history::directories(&*context.storage).or_else(|error| note(error).map(|()| Vec::new()))?;
    let runs: HashMap<String, String> = context
        .read(|catalog| Ok(catalog.runs.keys().map(|run| (history::directory_of(run), run.clone())).collect()))?;
    let mut faults = Vec::new();
    for directory in &directories {
        let fault = |name, damage: Error| {
            let whose = runs.get(directory).map_or("a run".into(), |run| format!("run {run:?}"));
            Fault {
                directory: directory.clone(),
                name,
                message: format!("the history of {whose}: {}", damage.message()),
            }
        };
        let found = despite_merges(|| {
            let listing = Listing::take(&*context.storage, directory)?;
            let mut faults: Vec<_> =
                listing.missing.iter().map(|&name| fault(name, missing(directory, name))).collect();
            for (name, _) in listing.current {
                context.check_interrupt()?;
                faults.extend(copy_segment(context, None, directory, name)?.err().map(|damage| fault(name, damage)));
            }
            Ok(faults)
        });
        faults.extend(found.or_else(|error| note(error).map(|()| Vec::new()))?);
    }
    Ok((faults, unread))
}

impl Fault {
    /// Puts the mirror's copy in the segment's place, or else what is sound of it. Returns whether nothing is lost.
    pub fn mend(&self, context: &Context, mirror: Option<&Context>, dry_run: bool) -> Result<bool> {
        let (storage, key) = (&*context.storage, self.name.key(&self.directory));
        let copies = mirror.map(|mirror| despite_merges(|| self.sound_copies(mirror))).transpose()?.unwrap_or_default();
        let mut next = Some(self.name.first);
        for copy in &copies {
            next = next
                .map(|next| if copy.name.first <= next { next.max(copy.name.last.saturating_add(1)) } else { next });
        }
        let is_whole = next > Some(self.name.last);
        if dry_run {
            return Ok(is_whole);
        }
        let mut rest = None;
        if !is_whole {
            rest = Some(self.sound_part(context)?.encode()?);
        }
        if let Some(damaged) = storage.read(&key)? {
            history::create(storage, &format!("{key}.damaged"), &damaged)?;
            storage.delete(&key)?;
        }
        if let Some(rest) = rest {
            history::create(storage, &SegmentName { is_rest: true, ..self.name }.key(&self.directory), &rest)?;
        }
        copies.iter().try_for_each(|copy| history::create(storage, &copy.key, copy.bytes())).map(|()| is_whole)
    }

    /// The mirror may have merged more of the flushes, or fewer.
    fn sound_copies(&self, mirror: &Context) -> Result<Vec<Segment>> {
        let overlaps = |name: &SegmentName| {
            name.writer == self.name.writer && name.first <= self.name.last && self.name.first <= name.last
        };
        let listed = Listing::take(&*mirror.storage, &self.directory)?.current.into_iter().map(|(name, _)| name);
        let mut copies = Vec::new();
        for name in listed.filter(overlaps).filter(|name| !name.is_rest) {
            if let Ok(copy) = split_damage(Segment::read(&*mirror.storage, &self.directory, name))?
                && copy.contents(&*mirror.storage)?.1.is_none()
            {
                copies.push(copy);
            }
        }
        Ok(copies)
    }

    fn sound_part(&self, context: &Context) -> Result<Contents> {
        let storage = &*context.storage;
        if storage.stat(&self.name.key(&self.directory))?.is_some()
            && let Ok(segment) = split_damage(Segment::read(storage, &self.directory, self.name))?
        {
            return Ok(segment.contents(storage)?.0);
        }
        Ok(Contents { branch: self.branch_of_writer(context)?, ..Contents::default() })
    }

    /// With its branch, an empty segment is copied and removed along with the writer's others.
    fn branch_of_writer(&self, context: &Context) -> Result<Option<Branch>> {
        let listed = Listing::take(&*context.storage, &self.directory)?.current.into_iter();
        let open = |(name, size)| Segment::open(&*context.storage, &self.directory, name, size).ok()?.index.branch;
        Ok(listed.filter(|(name, _)| name.writer == self.name.writer).find_map(open))
    }
}
