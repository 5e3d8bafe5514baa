//! Decides which packs go, and where each chunk in them that is still needed will be found.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::Reach;
use super::bases::Differences;
use super::recode::Job;
use super::survey::Survey;
use crate::catalog::Content;
use crate::chunks::Context;
use crate::chunks::pack_cache::OpenPack;
use crate::codec;
use crate::schema::layout::pack_key;
use crate::schema::manifest::Manifest;
use crate::schema::pack::{PackRef, StoredChunk};
use crate::schema::purge;
use crate::util::error::{Error, Result, split_damage};
use crate::util::fail_point;
use crate::util::id::{Digest, Id};

#[derive(Default)]
pub(super) struct Plan {
    pub victims: Vec<Victim>,
    /// Jobs that expand differences whose base costs more than they save.
    pub expansions: Vec<Job>,
    /// Whether a difference gives way to another copy, so that the next round may find its base dead.
    pub frees_bases: bool,
}

/// A pack to retire.
pub(super) struct Victim {
    pub name: Id,
    /// Needed chunks that have no other valid copy.
    pub to_copy: Vec<StoredChunk>,
    /// Needed chunks whose valid copy is in the given pack, which may itself be a victim.
    pub elsewhere: Vec<(Digest, PackRef)>,
    /// The packs that hold its needed chunks afterwards. Filled in once they are copied.
    pub locations: BTreeMap<Id, PackRef>,
}

impl Plan {
    pub fn make(context: &Context, survey: &Survey, may_copy: bool) -> Result<Self> {
        let mut planner =
            Planner { context, survey, candidates: BTreeMap::new(), locations: HashMap::new(), buffer: Vec::new() };
        let mut victims = planner.open_candidates()?;
        if survey.reach < Reach::Everything {
            planner.spare_mostly_live()?;
        }
        if planner.candidates.is_empty() {
            return Ok(Self { victims, ..Self::default() });
        }
        context.update_index(&survey.live.iter().map(|(name, pack)| (*name, pack.size)).collect())?;
        let (mut needed, differences) = planner.needed_chunks()?;
        let chunks = planner.candidates.values().flat_map(|pack| pack.index.chunks.values());
        let bases: Vec<_> = chunks.filter(|chunk| differences.is_base(&chunk.hash)).copied().collect();
        let otherwise_dead = bases.iter().filter(|base| !needed.contains(&base.hash));
        let expansions = differences.expansions(otherwise_dead, |name| survey.live.contains_key(name));
        if !fail_point::is_off("bases-are-needed") {
            needed.extend(bases.iter().map(|base| base.hash));
        }
        for pack in planner.candidates.clone().into_values() {
            context.check_interrupt()?;
            victims.extend(planner.victim_of(&pack, &needed)?.filter(|victim| may_copy || victim.to_copy.is_empty()));
        }
        let loses_difference = |victim: &Victim| {
            let is_difference = |hash| planner.candidates[&victim.name].index.chunks[hash].base.is_some();
            victim.elsewhere.iter().any(|(hash, _)| is_difference(hash))
        };
        Ok(Self { frees_bases: victims.iter().any(loses_difference), victims, expansions })
    }
}

struct Planner<'a> {
    context: &'a Context,
    survey: &'a Survey,
    candidates: BTreeMap<Id, Arc<OpenPack>>,
    /// For each chunk with several copies, the pack of the copy to keep, or `None` if no copy is valid. The second hash
    /// in the key is the base that the copy must have, if it is a difference.
    locations: HashMap<(Digest, Option<Digest>), Option<PackRef>>,
    buffer: Vec<u8>,
}

impl Planner<'_> {
    fn open(&self, name: Id) -> Result<Option<Arc<OpenPack>>> {
        Ok(split_damage(self.context.packs().open(&*self.context.storage, name))?.ok())
    }

    fn age_if_old(&self, pack: &OpenPack) -> Option<Duration> {
        purge::age_if_old(&*self.context.storage, pack.stat)
    }

    /// Opens the candidates, and returns the unreadable ones as victims, except those that a checkpoint names.
    fn open_candidates(&mut self) -> Result<Vec<Victim>> {
        let mut victims = Vec::new();
        let names = Vec::from_iter(self.survey.candidates.iter().copied());
        for (&name, pack) in names.iter().zip(self.context.each(&names, |&name| self.open(name))?) {
            match pack {
                Some(pack) if pack.index.chunks.values().all(|chunk| codec::is_known(chunk.codec)) => {
                    self.candidates.insert(name, pack);
                }
                Some(_) => {
                    return Err(Error::too_new(format!("cannot clean up: {} uses an unknown codec", pack_key(name))));
                }
                None if self.survey.held.iter().any(|content| content.packs.contains(&name)) => {}
                None => victims.push(Victim { name, to_copy: vec![], elsewhere: vec![], locations: BTreeMap::new() }),
            }
        }
        Ok(victims)
    }

    /// The chunks of a checkpoint, or `None` if one of its manifests is damaged.
    fn chunks_of(&self, content: &Content) -> Result<Option<HashSet<Digest>>> {
        self.context.check_interrupt()?;
        let mut chunks = HashSet::new();
        for manifest in &content.manifests {
            let Ok(manifest) = split_damage(Manifest::read(&*self.context.storage, manifest))? else { return Ok(None) };
            chunks.extend(manifest.chunks().map(|(_, hash)| hash));
        }
        Ok(Some(chunks))
    }

    fn is_mostly_live<'a>(&self, pack: &OpenPack, live: impl Iterator<Item = &'a StoredChunk>) -> bool {
        let bytes = |chunk: &StoredChunk| f64::from(chunk.length);
        let (live, all) = (live.map(bytes).sum::<f64>(), pack.index.chunks.values().map(bytes).sum::<f64>());
        self.survey.live.contains_key(&pack.name) && live > 0.0 && all - live <= all * self.survey.reach.tolerance()
    }

    /// Rules out packs that one checkpoint keeps mostly live. For frozen weights, this reads only the newest manifest.
    fn spare_mostly_live(&mut self) -> Result<()> {
        // An old pack stays a candidate, since a newer copy of its chunks may replace it.
        let young = self.candidates.values().filter(|pack| self.age_if_old(pack).is_none());
        let mut unseen: HashSet<Id> = young.map(|pack| pack.name).collect();
        for content in &self.survey.held {
            let first_seen: Vec<_> = content.packs.iter().filter(|name| unseen.remove(name)).collect();
            if first_seen.is_empty() {
                continue;
            }
            let chunks = self.chunks_of(content)?.unwrap_or_default();
            for name in first_seen {
                let pack = &self.candidates[name];
                if self.is_mostly_live(pack, pack.index.chunks.values().filter(|chunk| chunks.contains(&chunk.hash))) {
                    self.candidates.remove(name);
                }
            }
        }
        Ok(())
    }

    /// The differences in `suspects` and in the candidates. Also returns the suspects that cannot be read.
    fn differences_in(&self, suspects: &BTreeSet<Id>) -> Result<(Differences, HashSet<Id>)> {
        let (mut differences, mut unreadable) = (Differences::default(), HashSet::new());
        let others = Vec::from_iter(suspects.iter().copied().filter(|name| !self.candidates.contains_key(name)));
        for (&name, pack) in others.iter().zip(self.context.each(&others, |&name| self.open(name))?) {
            match pack {
                Some(pack) => differences.add(pack),
                None => _ = unreadable.insert(name),
            }
        }
        self.candidates.values().for_each(|pack| differences.add(pack.clone()));
        Ok((differences, unreadable))
    }

    /// The live packs that may hold one of these chunks, or a difference from one.
    fn suspects<'a>(&self, hashes: impl Iterator<Item = &'a Digest>) -> BTreeSet<Id> {
        let (index, live) = (self.context.index(), &self.survey.live);
        let hinted = hashes.flat_map(|&hash| index.packs_with(hash)).filter(|name| live.contains_key(name));
        hinted.chain(live.keys().copied().filter(|name| !index.covers(name))).collect()
    }

    /// The candidates' chunks that a held checkpoint names, and the differences that it needs.
    ///
    /// A checkpoint whose own copy is bad relies on a copy in a pack that it does not name. So this also reads the
    /// checkpoints that name an unreadable pack, or a pack that shares a chunk with a candidate.
    fn needed_chunks(&mut self) -> Result<(HashSet<Digest>, Differences)> {
        let in_candidates: HashSet<Digest> =
            self.candidates.values().flat_map(|pack| pack.index.chunks.keys()).copied().collect();
        let mut concerned: HashSet<Id> = self.survey.candidates.iter().copied().collect();
        if self.survey.reach < Reach::Everything {
            concerned.retain(|name| self.candidates.contains_key(name));
        }
        let suspects = self.suspects(in_candidates.iter());
        let (mut differences, unreadable) = self.differences_in(&suspects)?;
        concerned.extend(suspects.into_iter().chain(self.suspects(differences.hashes())));
        let mut needed = HashSet::new();
        for content in
            self.survey.held.iter().filter(|content| content.packs.iter().any(|name| concerned.contains(name)))
        {
            let chunks = self.chunks_of(content)?;
            if chunks.is_none() || content.packs.iter().any(|name| unreadable.contains(name)) {
                content.packs.iter().for_each(|name| _ = self.candidates.remove(name));
            }
            let chunks = chunks.unwrap_or_default();
            needed.extend(chunks.intersection(&in_candidates));
            differences.need(&chunks);
        }
        Ok((needed, differences))
    }

    fn victim_of(&mut self, pack: &OpenPack, needed: &HashSet<Digest>) -> Result<Option<Victim>> {
        let (mut to_copy, mut elsewhere) = (Vec::new(), Vec::new());
        for chunk in pack.index.in_order().into_iter().filter(|chunk| needed.contains(&chunk.hash)) {
            let mut location = self.location_of(chunk.hash, None, pack.name)?;
            if let (None, Some(base)) = (location, chunk.base) {
                location = self.location_of(chunk.hash, Some(base.hash), pack.name)?;
            }
            match location {
                Some(location) if location.name != pack.name => elsewhere.push((chunk.hash, location)),
                _ => to_copy.push(chunk),
            }
        }
        let goes = !self.is_mostly_live(pack, to_copy.iter());
        Ok(goes.then(|| Victim { name: pack.name, to_copy, elsewhere, locations: BTreeMap::new() }))
    }

    /// If a chunk of the candidate `here` has other copies, returns the pack with the best valid copy.
    fn location_of(&mut self, hash: Digest, base: Option<Digest>, here: Id) -> Result<Option<PackRef>> {
        if let Some(location) = self.locations.get(&(hash, base)) {
            return Ok(*location);
        }
        let live = &self.survey.live;
        let will_stay = |name: &Id| live.get(name).is_some_and(|pack| !pack.doubtful);
        let holders: Vec<Id> = self.context.index().packs_with(hash).filter(will_stay).collect();
        if holders.iter().all(|&holder| holder == here) {
            return Ok(None);
        }
        let holders = holders.into_iter().filter_map(|name| self.open(name).transpose());
        let mut holders = holders.collect::<Result<Vec<_>>>()?;
        // A copy that a purge may take comes last.
        holders.sort_by_key(|pack| {
            (self.age_if_old(pack), self.candidates.contains_key(&pack.name), live[&pack.name].first_named, pack.name)
        });
        let mut location = None;
        for pack in holders {
            let name = pack.name;
            let fits = |chunk: &&StoredChunk| codec::is_known(chunk.codec) && chunk.base.map(|base| base.hash) == base;
            let Some(chunk) = pack.index.chunks.get(&hash).filter(fits) else { continue };
            if fail_point::is_off("check-remaining-copy")
                || split_damage(chunk.read(&*self.context.storage, name, &mut self.buffer))?.is_ok()
            {
                location = Some(PackRef { name, size: live[&name].size });
                break;
            }
        }
        Ok(*self.locations.entry((hash, base)).or_insert(location))
    }
}
