//! Looks at everything in a store, and works out where each checkpoint's chunks are to be found from now on.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::rescue::Rescue;
use crate::catalog::{Catalog, Content};
use crate::chunks::{Context, Uploads};
use crate::maintenance::verify::{self, Packs};
use crate::schema::layout::{self, MANIFESTS, manifest_key, pack_key};
use crate::schema::log::Audit;
use crate::schema::manifest::{Manifest, ManifestRef};
use crate::schema::pack::PackRef;
use crate::schema::record::{self, Details, Kind, Record};
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::{Digest, Id};

pub(super) struct Findings {
    pub audit: Audit,
    pub doubts: u64,
    /// Whether a lost entry is missing from the catalog too. A summary may have made up for it.
    pub is_incomplete: bool,
    held: Vec<(Id, Arc<Content>)>,
    /// Manifests that no entry names.
    orphans: Vec<Id>,
    packs: Packs,
    /// The live packs that no lost entry can have retired.
    sure: HashSet<Id>,
}

impl Findings {
    pub fn gather(context: &Context) -> Result<Self> {
        let storage = &*context.storage;
        let understood = |catalog: &Catalog| catalog.check_understood().map_err(|error| error.context("cannot repair"));
        let doubts = context.read(|catalog| understood(catalog).map(|()| catalog.doubts))?;
        let mut orphans = layout::list_ids(storage, MANIFESTS)?;
        orphans.sort_unstable();
        let mut held: Vec<_> = context.read(|catalog| {
            orphans.retain(|name| !catalog.manifests.contains_key(name));
            Ok(catalog.held().map(|(saved, content)| (saved.record.id, content.clone())).collect())
        })?;
        let packs = verify::check_packs(context)?;
        let (sure, is_incomplete) = context.peek(|catalog| {
            // Clean-up may have moved chunks during the check.
            let now = |id| Some((id, catalog.checkpoints.get(&id)?.held_content().ok()?.clone()));
            held = held.iter().filter_map(|(id, _)| now(*id)).collect();
            let sure = catalog.packs.iter().filter(|(_, pack)| !catalog.may_be_retired(pack));
            (sure.map(|(name, _)| *name).collect(), catalog.lost.is_some())
        });
        let audit = context.audit_log()?;
        orphans.retain(|name| !audit.retired.contains(name));
        Ok(Self { audit, doubts, is_incomplete, held, orphans, packs, sure })
    }

    /// The pack to rely on for a chunk, or `None` if it must be copied into a new one.
    ///
    /// A retirement leaves a copy of each needed chunk. So the only copy may stay where it is, but among several in
    /// doubt nobody can tell which a stalled clean-up is yet to delete.
    fn home_of(&self, hash: Digest, named: &BTreeSet<Id>) -> Option<PackRef> {
        let copies = self.packs.sound.get(&hash)?;
        let usable = || copies.iter().filter(|pack| !self.audit.retired.contains(&pack.name));
        let sure = usable().filter(|pack| self.sure.contains(&pack.name)).max_by_key(|pack| named.contains(&pack.name));
        sure.or_else(|| usable().next().filter(|_| self.packs.holders(&hash).count() == 1)).copied()
    }

    /// Like [`home_of`](Self::home_of), but a difference will do, and then comes with the pack of its base.
    fn homes_of(&self, hash: Digest, named: &BTreeSet<Id>) -> Option<Vec<PackRef>> {
        let is_only_copy = self.packs.holders(&hash).count() == 1;
        let with_base = |(pack, base): &(PackRef, Digest)| {
            let stays = self.sure.contains(&pack.name) || (is_only_copy && !self.audit.retired.contains(&pack.name));
            Some(vec![*pack, self.home_of(*base, named).filter(|_| stays)?])
        };
        let differences = self.packs.differences_of(&hash).iter().filter_map(with_base);
        let choices = differences.chain(self.home_of(hash, named).map(|home| vec![home]));
        choices.max_by_key(|homes| homes.iter().all(|home| named.contains(&home.name)))
    }
}

/// The objects that hold what can be read of a checkpoint.
#[derive(Default)]
pub(super) struct Placed {
    pub manifests: Vec<ManifestRef>,
    pub packs: BTreeMap<Id, PackRef>,
    /// What cannot be read.
    pub fault: Option<Error>,
    /// Chunks that are on their way into new packs.
    copied: Vec<Digest>,
    /// Whether a copy that was found sound has been deleted since.
    pub is_outdated: bool,
    /// Whether a lost entry must have dropped it, since its manifest has been deleted.
    pub was_dropped: bool,
    /// Whether the log says otherwise.
    pub is_news: bool,
}

pub(super) struct Orphan {
    pub manifest: Id,
    /// Its run is empty if the record is lost.
    pub record: Record,
    pub placed: Placed,
}

pub(super) struct Plan {
    pub held: Vec<(Id, Placed)>,
    pub orphans: Vec<Orphan>,
    /// The packs that this repair wrote.
    pub written: HashSet<Id>,
}

impl Plan {
    /// Without `uploads` nothing is written.
    pub fn make(
        context: &Context,
        findings: &Findings,
        mirror: Option<&Context>,
        uploads: Option<&Uploads>,
    ) -> Result<Self> {
        let mut planner = Planner { context, findings, rescue: Rescue::new(context, mirror, uploads) };
        let (mut held, mut orphans) = (Vec::new(), Vec::new());
        for (id, content) in &findings.held {
            held.push((*id, planner.place_held(*id, content)?));
        }
        for &name in &findings.orphans {
            orphans.extend(planner.recover(name)?);
        }
        planner.keep_evidence(&held, &mut orphans)?;
        let homes = planner.rescue.finish()?;
        for placed in held.iter_mut().map(|(_, placed)| placed).chain(orphans.iter_mut().map(|one| &mut one.placed)) {
            placed.packs.extend(placed.copied.iter().filter_map(|hash| homes.get(hash)).map(|pack| (pack.name, *pack)));
        }
        Ok(Self { held, orphans, written: homes.values().map(|pack| pack.name).collect() })
    }
}

struct Planner<'a> {
    context: &'a Context,
    findings: &'a Findings,
    rescue: Rescue<'a>,
}

impl Planner<'_> {
    fn place_held(&mut self, id: Id, content: &Content) -> Result<Placed> {
        let mut placed = Placed::default();
        for stored in &content.manifests {
            let (mut stored, mut manifest) = (*stored, split_damage(Manifest::read(&*self.context.storage, stored))?);
            if manifest.is_err()
                && let Some(bytes) = self.rescue.manifest_in_mirror(id, stored.hash)?
            {
                manifest = Ok(Manifest::open(&bytes, stored.name)?);
                (stored, placed.is_news) = (self.rescue.write_manifest(&bytes)?, true);
            }
            if manifest.is_err() && self.findings.is_incomplete {
                placed.was_dropped |= self.context.storage.stat(&manifest_key(stored.name))?.is_none();
            }
            placed.manifests.push(stored);
            self.place_chunks(manifest, &content.packs, &mut placed)?;
        }
        placed.is_news |= !placed.copied.is_empty() || placed.packs.keys().any(|name| !content.packs.contains(name));
        Ok(placed)
    }

    fn place_chunks(&mut self, manifest: Result<Manifest>, named: &BTreeSet<Id>, placed: &mut Placed) -> Result<()> {
        self.context.check_interrupt()?;
        let manifest = match manifest {
            Ok(manifest) => manifest,
            Err(damage) => {
                placed.fault.get_or_insert(damage);
                return Ok(());
            }
        };
        let mut broken = BTreeSet::new();
        for (tensor, hash) in manifest.chunks() {
            match self.findings.homes_of(hash, named) {
                Some(homes) => placed.packs.extend(homes.into_iter().map(|home| (home.name, home))),
                None if self.rescue.copy_chunk(hash, &self.findings.packs)? => placed.copied.push(hash),
                None if !self.findings.packs.can_give(&hash) => _ = broken.insert(tensor),
                None => placed.is_outdated = true,
            }
        }
        if !broken.is_empty() {
            placed.fault.get_or_insert(verify::unreadable(&verify::paths_of(manifest, &broken)));
        }
        Ok(())
    }

    /// With a whole log, an orphan that is incomplete is only what a killed save left.
    fn recover(&mut self, name: Id) -> Result<Option<Orphan>> {
        let Some(bytes) = self.context.storage.read(&manifest_key(name))? else { return Ok(None) };
        let open = || split_damage(Manifest::open(&bytes, name));
        let mut placed = Placed::default();
        self.place_chunks(open()?, &BTreeSet::new(), &mut placed)?;
        // The part of one rank is no checkpoint by itself.
        let contents = open()?.and_then(Manifest::into_contents).ok();
        if (placed.fault.is_some() || contents.is_none()) && !self.findings.is_incomplete {
            return Ok(None);
        }
        // Under a new name, since its writer may be alive, or a lost entry may have retired it.
        placed.manifests.push(self.rescue.write_manifest(&bytes)?);
        let is_files = contents.as_ref().is_some_and(|contents| !contents.listing.files.is_empty());
        let anonymous = Record {
            id: Id::random()?,
            run: String::new(),
            place: 0,
            attempt: None,
            kind: if is_files { Kind::Files } else { Kind::State },
            created: record::now(),
            details: Details::default(),
            path: None,
            digest: None,
            members: Vec::new(),
            tracker: None,
            tags: Vec::new(),
            size: contents.map_or(0, |contents| contents.state.size()),
            added: 0,
            has_nan: false,
        };
        let record = self.rescue.record_in_mirror(Digest::of(&bytes))?.unwrap_or(anonymous);
        Ok(Some(Orphan { manifest: name, record, placed }))
    }

    /// What is missing from an orphan may be in any pack that nothing else claims, so clean-up must not take those.
    fn keep_evidence(&self, held: &[(Id, Placed)], orphans: &mut [Orphan]) -> Result<()> {
        let Findings { packs, sure, audit, .. } = self.findings;
        let claimed: HashSet<&Id> = held.iter().flat_map(|(_, placed)| placed.packs.keys()).collect();
        let sound = packs.sound.values().flatten().chain(packs.differences.values().flatten().map(|(pack, _)| pack));
        let all = sound.map(|pack| pack.name).chain(packs.faults.iter().map(|(name, _)| *name));
        let is_unclaimed = |name: &Id| !(claimed.contains(name) || sure.contains(name) || audit.retired.contains(name));
        let unclaimed: BTreeSet<Id> = all.filter(is_unclaimed).collect();
        for orphan in orphans.iter_mut().filter(|orphan| orphan.placed.fault.is_some()) {
            for &name in &unclaimed {
                let stat = self.context.storage.stat(&pack_key(name))?;
                orphan.placed.packs.extend(stat.map(|stat| (name, PackRef { name, size: stat.size })));
            }
        }
        Ok(())
    }
}
