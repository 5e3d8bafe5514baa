//! Looks at everything in a store, and works out where each checkpoint's chunks are to be found from now on.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::rescue::Rescue;
use crate::catalog::{Catalog, Content};
use crate::chunks::{Context, Uploads};
use crate::maintenance::verify::{self, CheckedPacks};
use crate::schema::layout::{self, MANIFESTS, manifest_key, pack_key};
use crate::schema::log::Audit;
use crate::schema::manifest::{Manifest, ManifestRef};
use crate::schema::pack::PackRef;
use crate::schema::record::{self, Details, Kind, Record};
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::{Digest, Id};

pub(super) struct Inspection {
    pub audit: Audit,
    pub generation: u64,
    /// Whether the catalog lacks a lost entry's changes. It does not if a summary covered that entry.
    pub is_incomplete: bool,
    held: Vec<(Id, Arc<Content>)>,
    /// Manifests that no entry names.
    orphans: Vec<Id>,
    packs: CheckedPacks,
    /// The live packs that no lost entry can have retired.
    trusted: HashSet<Id>,
}

impl Inspection {
    pub fn gather(context: &Context) -> Result<Self> {
        let storage = &*context.storage;
        let understood = |catalog: &Catalog| catalog.check_understood().map_err(|error| error.context("cannot repair"));
        let generation = context.read(|catalog| understood(catalog).map(|()| catalog.generation))?;
        let mut orphans = layout::list_ids(storage, MANIFESTS)?;
        orphans.sort_unstable();
        let mut held: Vec<_> = context.read(|catalog| {
            orphans.retain(|name| !catalog.manifests.contains_key(name));
            Ok(catalog.held().map(|(saved, content)| (saved.record.id, content.clone())).collect())
        })?;
        let packs = verify::check_packs(context)?;
        let (trusted, is_incomplete) = context.peek(|catalog| {
            // Clean-up may have moved chunks during the check.
            let now = |id| Some((id, catalog.checkpoints.get(&id)?.held_content().ok()?.clone()));
            held = held.iter().filter_map(|(id, _)| now(*id)).collect();
            let trusted = catalog.packs.iter().filter(|(_, pack)| !catalog.may_be_retired(pack));
            (trusted.map(|(name, _)| *name).collect(), catalog.lost.is_some())
        });
        let audit = context.audit_log()?;
        orphans.retain(|name| !audit.retired.contains(name));
        Ok(Self { audit, generation, is_incomplete, held, orphans, packs, trusted })
    }

    /// The pack to rely on for a chunk, or `None` if it must be copied into a new one.
    ///
    /// A retirement always leaves a copy of each needed chunk, so a sole copy may stay where it is. Among several
    /// doubtful copies, nobody can tell which one a stalled clean-up will still delete.
    fn location_of(&self, hash: Digest, named: &BTreeSet<Id>) -> Option<PackRef> {
        let copies = self.packs.valid.get(&hash)?;
        let usable = || copies.iter().filter(|pack| !self.audit.retired.contains(&pack.name));
        let trusted =
            usable().filter(|pack| self.trusted.contains(&pack.name)).max_by_key(|pack| named.contains(&pack.name));
        trusted.or_else(|| usable().next().filter(|_| self.packs.holders(&hash).count() == 1)).copied()
    }

    /// Like [`location_of`](Self::location_of), but also accepts a difference, and then adds the pack of its base.
    fn locations_of(&self, hash: Digest, named: &BTreeSet<Id>) -> Option<Vec<PackRef>> {
        let is_only_copy = self.packs.holders(&hash).count() == 1;
        let with_base = |(pack, base): &(PackRef, Digest)| {
            let stays = self.trusted.contains(&pack.name) || (is_only_copy && !self.audit.retired.contains(&pack.name));
            Some(vec![*pack, self.location_of(*base, named).filter(|_| stays)?])
        };
        let differences = self.packs.differences_of(&hash).iter().filter_map(with_base);
        let choices = differences.chain(self.location_of(hash, named).map(|location| vec![location]));
        choices.max_by_key(|locations| locations.iter().all(|location| named.contains(&location.name)))
    }
}

/// The objects that hold what can be read of a checkpoint.
#[derive(Default)]
pub(super) struct CheckpointPlan {
    pub manifests: Vec<ManifestRef>,
    pub packs: BTreeMap<Id, PackRef>,
    /// The first error, if part of the checkpoint cannot be read.
    pub fault: Option<Error>,
    /// Chunks that are on their way into new packs.
    copied: Vec<Digest>,
    /// Whether a copy that was found valid has been deleted since.
    pub is_outdated: bool,
    /// Whether a lost entry must have dropped it, since its manifest has been deleted.
    pub was_dropped: bool,
    /// Whether this plan names objects that the log does not.
    pub is_changed: bool,
}

pub(super) struct Orphan {
    pub manifest: Id,
    /// Its run is empty if the record is lost.
    pub record: Record,
    pub planned: CheckpointPlan,
}

pub(super) struct Plan {
    pub held: Vec<(Id, CheckpointPlan)>,
    pub orphans: Vec<Orphan>,
    /// The packs that this repair wrote.
    pub written: HashSet<Id>,
}

impl Plan {
    /// Without `uploads` nothing is written.
    pub fn make(
        context: &Context,
        inspection: &Inspection,
        mirror: Option<&Context>,
        uploads: Option<&Uploads>,
    ) -> Result<Self> {
        let mut planner = Planner { context, inspection, rescue: Rescue::new(context, mirror, uploads) };
        let (mut held, mut orphans) = (Vec::new(), Vec::new());
        for (id, content) in &inspection.held {
            held.push((*id, planner.plan_held(*id, content)?));
        }
        for &name in &inspection.orphans {
            orphans.extend(planner.recover(name)?);
        }
        planner.keep_unclaimed_packs(&held, &mut orphans)?;
        let locations = planner.rescue.finish()?;
        let of_orphans = orphans.iter_mut().map(|orphan| &mut orphan.planned);
        for planned in held.iter_mut().map(|(_, planned)| planned).chain(of_orphans) {
            let new_packs = planned.copied.iter().filter_map(|hash| locations.get(hash));
            planned.packs.extend(new_packs.map(|pack| (pack.name, *pack)));
        }
        Ok(Self { held, orphans, written: locations.values().map(|pack| pack.name).collect() })
    }
}

struct Planner<'a> {
    context: &'a Context,
    inspection: &'a Inspection,
    rescue: Rescue<'a>,
}

impl Planner<'_> {
    fn plan_held(&mut self, id: Id, content: &Content) -> Result<CheckpointPlan> {
        let mut planned = CheckpointPlan::default();
        for stored in &content.manifests {
            let (mut stored, mut manifest) = (*stored, split_damage(Manifest::read(&*self.context.storage, stored))?);
            if manifest.is_err()
                && let Some(bytes) = self.rescue.manifest_in_mirror(id, stored.hash)?
            {
                manifest = Ok(Manifest::open(&bytes, stored.name)?);
                (stored, planned.is_changed) = (self.rescue.write_manifest(&bytes)?, true);
            }
            if manifest.is_err() && self.inspection.is_incomplete {
                planned.was_dropped |= self.context.storage.stat(&manifest_key(stored.name))?.is_none();
            }
            planned.manifests.push(stored);
            self.plan_chunks(manifest, &content.packs, &mut planned)?;
        }
        planned.is_changed |=
            !planned.copied.is_empty() || planned.packs.keys().any(|name| !content.packs.contains(name));
        Ok(planned)
    }

    fn plan_chunks(
        &mut self,
        manifest: Result<Manifest>,
        named: &BTreeSet<Id>,
        planned: &mut CheckpointPlan,
    ) -> Result<()> {
        self.context.check_interrupt()?;
        let manifest = match manifest {
            Ok(manifest) => manifest,
            Err(damage) => {
                planned.fault.get_or_insert(damage);
                return Ok(());
            }
        };
        let mut broken = BTreeSet::new();
        for (tensor, hash) in manifest.chunks() {
            match self.inspection.locations_of(hash, named) {
                Some(packs) => planned.packs.extend(packs.into_iter().map(|pack| (pack.name, pack))),
                None if self.rescue.copy_chunk(hash, &self.inspection.packs)? => planned.copied.push(hash),
                None if !self.inspection.packs.is_readable(&hash) => _ = broken.insert(tensor),
                None => planned.is_outdated = true,
            }
        }
        if !broken.is_empty() {
            planned.fault.get_or_insert(verify::unreadable(&verify::paths_of(manifest, &broken)));
        }
        Ok(())
    }

    /// Plans the recovery of an orphan. Unless an entry is lost, an incomplete one is skipped: a killed save left it.
    fn recover(&mut self, name: Id) -> Result<Option<Orphan>> {
        let Some(bytes) = self.context.storage.read(&manifest_key(name))? else { return Ok(None) };
        let open = || split_damage(Manifest::open(&bytes, name));
        let mut planned = CheckpointPlan::default();
        self.plan_chunks(open()?, &BTreeSet::new(), &mut planned)?;
        // One rank's manifest is not a checkpoint by itself.
        let contents = open()?.and_then(Manifest::into_contents).ok();
        if (planned.fault.is_some() || contents.is_none()) && !self.inspection.is_incomplete {
            return Ok(None);
        }
        // The manifest gets a new name, since its writer may be alive, or a lost entry may have retired it.
        planned.manifests.push(self.rescue.write_manifest(&bytes)?);
        let is_files = contents.as_ref().is_some_and(|contents| !contents.listing.files.is_empty());
        let anonymous = Record {
            branch: 0,
            replaces: Vec::new(),
            id: Id::random()?,
            run: String::new(),
            sequence: 0,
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
        Ok(Some(Orphan { manifest: name, record, planned }))
    }

    /// Adds all unclaimed packs to each damaged orphan, so that clean-up spares them. They may hold its missing chunks.
    fn keep_unclaimed_packs(&self, held: &[(Id, CheckpointPlan)], orphans: &mut [Orphan]) -> Result<()> {
        let Inspection { packs, trusted, audit, .. } = self.inspection;
        let claimed: HashSet<&Id> = held.iter().flat_map(|(_, planned)| planned.packs.keys()).collect();
        let valid = packs.valid.values().flatten().chain(packs.differences.values().flatten().map(|(pack, _)| pack));
        let all = valid.map(|pack| pack.name).chain(packs.faults.iter().map(|(name, _)| *name));
        let is_unclaimed =
            |name: &Id| !(claimed.contains(name) || trusted.contains(name) || audit.retired.contains(name));
        let unclaimed: BTreeSet<Id> = all.filter(is_unclaimed).collect();
        for orphan in orphans.iter_mut().filter(|orphan| orphan.planned.fault.is_some()) {
            for &name in &unclaimed {
                let stat = self.context.storage.stat(&pack_key(name))?;
                orphan.planned.packs.extend(stat.map(|stat| (name, PackRef { name, size: stat.size })));
            }
        }
        Ok(())
    }
}
