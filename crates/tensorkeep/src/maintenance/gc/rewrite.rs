//! Replaces packs with copies in which some chunks have another form. The old packs are retired in the usual way.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::recode::{Job, Recoder, Replacement};
use crate::catalog::Catalog;
use crate::chunks::Context;
use crate::schema::layout::pack_key;
use crate::schema::log::{Change, Move, Retirement};
use crate::schema::pack::PackRef;
use crate::util::error::{ErrorKind, Result, split_damage};
use crate::util::fail_point;
use crate::util::id::Id;
use crate::util::parallel::{Task, threads_for};
use crate::util::process::lock;
use crate::util::watch::Unwatched;

/// Packs of about this many bytes are replaced by one entry. That bounds the room that is needed, and what a kill costs.
const BATCH: u64 = 512 << 20;
/// A smaller pack counts as this large, which bounds the number of packs in a batch.
const MIN_WEIGHT: u64 = 512 << 10;

/// The totals of a rewrite.
#[derive(Default)]
pub(crate) struct Rewritten {
    /// The bytes of the packs that were replaced, and of those that replace them.
    pub before: u64,
    pub after: u64,
    /// How many chunks changed their form.
    pub chunks: u64,
    /// How many packs stay as they are because they are damaged, or because other work came to rely on them.
    pub skipped: u64,
}

pub(crate) struct Rewrite<'a> {
    pub context: &'a Context,
    /// The catalog's generation when the jobs were planned.
    pub generation: u64,
    /// The last entry that had named each pack at that time. A later entry that names it may rely on its old form.
    pub last_named: HashMap<Id, u64>,
    pub dry_run: bool,
}

impl Rewrite<'_> {
    pub fn run(mut self, task: &'static str, jobs: &[Job]) -> Result<Rewritten> {
        let context = self.context;
        let size_of = |jobs: &[Job]| jobs.iter().map(|job| job.pack.size()).sum::<u64>();
        let (task, mut rewritten) = (Task::new(&*context.watcher, task, size_of(jobs)), Rewritten::default());
        let mut filled = 0;
        let ends_batch = |job: &Job| {
            filled = if filled >= BATCH { 0 } else { filled } + job.pack.size().max(MIN_WEIGHT);
            filled >= BATCH
        };
        for batch in jobs.split_inclusive(ends_batch) {
            let (live, mut open) = context.read(|catalog| {
                let open = batch.iter().filter(|job| self.is_untouched(catalog, job.pack.name));
                Ok((catalog.reusable_packs(), open.collect::<Vec<_>>()))
            })?;
            rewritten.skipped += (batch.len() - open.len()) as u64;
            context.update_index(&live)?;
            let threads = threads_for(size_of(batch), 4 << 20);
            let recoder = |_| Recoder::new(context, &live, self.dry_run);
            let mut recoders = (0..threads).map(recoder).collect::<Result<Vec<_>>>()?;
            let outcomes = Mutex::new(Vec::new());
            let ran = task.run(&mut recoders, open.drain(..), |recoder, job| {
                let outcome = split_damage(recoder.recode(job))?;
                lock(&outcomes).push(outcome);
                Ok(job.pack.size())
            });
            let mut replacements = Vec::new();
            for outcome in std::mem::take(&mut *lock(&outcomes)) {
                match outcome {
                    Ok(replacement) => replacements.extend(replacement),
                    Err(damage) => {
                        rewritten.skipped += 1;
                        // Warn only if no pack was retired meanwhile, since a deleted pack also looks damaged.
                        if context.read(|catalog| Ok(live.keys().all(|name| catalog.packs.contains_key(name))))? {
                            context.watcher.warning(&damage.hint("run `tensorkeep verify`").to_string());
                        }
                    }
                }
            }
            match ran {
                Ok(()) => self.finish(context, &replacements, &mut rewritten)?,
                Err(error) if *error.kind() == ErrorKind::Interrupted => {
                    self.finish(&context.watched(Arc::new(Unwatched)), &replacements, &mut rewritten)?;
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(rewritten)
    }

    fn is_untouched(&self, catalog: &Catalog, name: Id) -> bool {
        let is_as_planned =
            |now| Some(&now) == self.last_named.get(&name) || fail_point::is_off("compaction-spares-newly-named");
        catalog.generation == self.generation
            && catalog.packs.get(&name).is_some_and(|pack| is_as_planned(pack.last_named))
    }

    fn finish(&mut self, context: &Context, replacements: &[Replacement], rewritten: &mut Rewritten) -> Result<()> {
        let mut accepted: Vec<&Replacement> = replacements.iter().collect();
        if !self.dry_run && !replacements.is_empty() {
            let (retirement, entry, ours);
            (accepted, retirement, entry, ours) = context.transact(|catalog| {
                catalog.check_complete()?;
                let (accepted, retirement) = self.decide(catalog, replacements);
                let named = retirement.moves.iter().flat_map(|moved| &moved.to).map(|pack| pack.name);
                let ours: Vec<Id> = named.filter(|&name| self.is_untouched(catalog, name)).collect();
                let changes =
                    if !retirement.packs.is_empty() { vec![Change::Retire(retirement.clone())] } else { Vec::new() };
                Ok((changes, (accepted, retirement, catalog.next, ours)))
            })?;
            // Our own entry names the packs of the bases. That must not make later batches skip them.
            self.last_named.extend(ours.into_iter().map(|name| (name, entry)));
            super::delete(context, retirement.packs.into_iter().map(pack_key), &mut 0)?;
        }
        rewritten.skipped += (replacements.len() - accepted.len()) as u64;
        for replacement in accepted {
            rewritten.before += replacement.old.size;
            rewritten.after += replacement.size;
            rewritten.chunks += replacement.recoded;
        }
        Ok(())
    }

    /// A move also names the packs of the bases, so that loads find them and concurrent clean-ups spare them.
    fn decide<'r>(&self, catalog: &Catalog, replacements: &'r [Replacement]) -> (Vec<&'r Replacement>, Retirement) {
        let is_unretired =
            |pack: &PackRef| catalog.generation == self.generation && !catalog.retired.contains(&pack.name);
        let (accepted, refused): (Vec<_>, Vec<_>) = replacements.iter().partition(|one| {
            self.is_untouched(catalog, one.old.name) && one.new.iter().chain(one.bases.values()).all(is_unretired)
        });
        let mut retirement = Retirement::default();
        for one in &accepted {
            let mut to: BTreeMap<Id, PackRef> = one.new.iter().map(|pack| (pack.name, *pack)).collect();
            for pack in one.bases.values() {
                let successors = accepted.iter().find(|other| other.old.name == pack.name).map(|other| &other.new[..]);
                to.extend(successors.unwrap_or(std::slice::from_ref(pack)).iter().map(|pack| (pack.name, *pack)));
            }
            retirement.packs.push(one.old.name);
            retirement.moves.push(Move { from: one.old.name, to: to.into_values().collect() });
        }
        let is_unused = |pack: &&PackRef| is_unretired(pack) && !catalog.packs.contains_key(&pack.name);
        retirement.packs.extend(refused.iter().flat_map(|one| &one.new).filter(is_unused).map(|pack| pack.name));
        (accepted, retirement)
    }
}
