//! Clean-up: work out what nothing needs, retire it in the log, and only then delete it.

mod bases;
mod missing_end;
mod plan;
mod recode;
mod repack;
mod rewrite;
mod survey;
mod with_commit;

use std::collections::HashSet;

use plan::Plan;
pub(crate) use recode::{Form, Job};
pub(crate) use rewrite::Rewrite;
use serde::Serialize;
use survey::Survey;
pub(crate) use with_commit::PlannedRetirement;

use crate::catalog::Catalog;
use crate::chunks::{Context, Uploads};
use crate::schema::layout::{manifest_key, pack_key};
use crate::schema::log::{self, Change, Move, Retirement};
use crate::util::error::{Error, Result};
use crate::util::fail_point;
use crate::util::id::Id;

/// How many rounds a clean-up gets if other clean-ups keep interfering.
const ROUNDS: usize = 10;

/// How far clean-up looks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// It looks at the objects of dropped checkpoints.
    Dropped,
    /// It also looks for what killed saves and failed deletions left behind.
    Leftovers,
    /// It looks at every pack.
    Everything,
}

impl Reach {
    /// The share of a pack that may be dead before its live chunks are worth copying out.
    fn tolerance(self) -> f64 {
        if self == Self::Everything { 0.02 } else { 0.15 }
    }
}

/// What a clean-up did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// By how many bytes the store shrank.
    pub freed: u64,
    /// Files that could not be deleted, and are left for the next clean-up.
    pub left: u64,
}

pub(crate) fn collect(context: &Context, reach: Reach) -> Result<Collected> {
    let mut collector =
        Collector { context, may_copy: true, may_expand: true, spent: 0, collected: Collected::default() };
    let mut has_finished_once = false;
    for _ in 0..ROUNDS {
        let survey = Survey::take(context, reach, false)?;
        collector.collected.freed += survey.swept;
        match collector.round(&survey) {
            Ok(Round::Done) => return Ok(collector.outcome()),
            Ok(Round::MoreToFree) => (has_finished_once, collector.may_expand) = (true, true),
            Ok(Round::Again) => {}
            // Deleting whole packs needs no room, and is just what a full disk calls for.
            Err(error) if error.is_out_of_space() && collector.may_copy => collector.may_copy = false,
            Err(error) => return Err(error),
        }
    }
    let conflict = || Error::conflict("this clean-up was repeatedly interrupted by others").hint("try again later");
    has_finished_once.then(|| collector.outcome()).ok_or_else(conflict)
}

pub(crate) fn estimate(context: &Context) -> Result<Collected> {
    let survey = Survey::take(context, Reach::Everything, true)?;
    let victims = Plan::make(context, &survey, true)?.victims;
    let copied = victims.iter().flat_map(|victim| &victim.to_copy).map(|chunk| u64::from(chunk.length)).sum();
    let keys = victims.iter().map(|victim| pack_key(victim.name));
    let keys: Vec<_> = keys.chain(survey.dead_manifests.iter().copied().map(manifest_key)).collect();
    let sizes = context.each(&keys, |key| Ok(context.storage.stat(key)?.map_or(0, |stat| stat.size)))?;
    Ok(Collected { freed: sizes.iter().sum::<u64>().saturating_sub(copied), left: 0 })
}

enum Round {
    Done,
    MoreToFree,
    Again,
}

struct Collector<'a> {
    context: &'a Context,
    may_copy: bool,
    may_expand: bool,
    /// The bytes written, which count against those freed.
    spent: u64,
    collected: Collected,
}

impl Collector<'_> {
    fn outcome(&self) -> Collected {
        Collected { freed: self.collected.freed.saturating_sub(self.spent), ..self.collected }
    }

    fn round(&mut self, survey: &Survey) -> Result<Round> {
        let context = self.context;
        let mut plan = Plan::make(context, survey, self.may_copy)?;
        if !plan.expansions.is_empty() && self.may_copy && std::mem::take(&mut self.may_expand) {
            let last_named = survey.live.iter().map(|(name, pack)| (*name, pack.last_named)).collect();
            let rewrite = Rewrite { context, generation: survey.generation, last_named, dry_run: false };
            let rewritten = rewrite.run("repacking", &plan.expansions)?;
            self.spent += rewritten.after.saturating_sub(rewritten.before);
            return Ok(Round::Again);
        }
        if plan.victims.is_empty() && survey.dead_manifests.is_empty() {
            return Ok(Round::Done);
        }
        let mut uploads = Uploads::new(context);
        let copied = repack::copy_out(context, &uploads, &mut plan)?;
        if !uploads.publish()?.is_empty() {
            return Ok(Round::Again);
        }
        let retired = context.transact(|catalog| Ok(decide(catalog, survey, &plan, &[])))?;
        let Some(retired) = retired else { return Ok(Round::Again) };
        // If another clean-up retired them all, we wrote no entry. Its entry must be durable before we delete.
        log::sync(&*context.storage, context.peek(|catalog| catalog.next.saturating_sub(1)))?;

        self.collected.freed += delete(context, retired.keys(), &mut self.collected.left)?;
        self.spent += copied;
        Ok(if plan.frees_bases { Round::MoreToFree } else { Round::Done })
    }
}

/// Checks the plan against what the log gained since the survey. Returns what may be deleted once the changes are in.
///
/// The checkpoints that are `being_dropped` earlier in the same entry no longer count as held.
fn decide(catalog: &Catalog, survey: &Survey, plan: &Plan, being_dropped: &[Id]) -> (Vec<Change>, Option<Retirement>) {
    let is_retired = |name: &Id| catalog.retired.contains(name);
    let named_since = |name: &Id| {
        catalog.packs.get(name).is_some_and(|pack| pack.last_named >= survey.entries)
            && !fail_point::is_off("gc-spares-newly-named")
    };
    let victims: Vec<_> = plan.victims.iter().filter(|victim| !named_since(&victim.name)).collect();
    let lost_a_location =
        victims.iter().flat_map(|victim| victim.locations.values()).any(|location| is_retired(&location.name));
    if catalog.generation != survey.generation
        || catalog.check_complete().is_err()
        || (lost_a_location && !fail_point::is_off("gc-checks-remaining-packs"))
    {
        return (Vec::new(), None);
    }
    let being_dropped: HashSet<&Id> = being_dropped.iter().collect();
    let held = catalog.held().filter(|(saved, _)| !being_dropped.contains(&saved.record.id));
    let held: HashSet<Id> = held.flat_map(|(_, content)| &content.manifests).map(|manifest| manifest.name).collect();
    let needs_retiring = |name: &Id| {
        !is_retired(name) && (catalog.packs.contains_key(name) || !fail_point::is_off("retire-before-delete"))
    };
    let deletable = Retirement {
        packs: victims.iter().map(|victim| victim.name).collect(),
        manifests: survey.dead_manifests.iter().copied().filter(|name| !held.contains(name)).collect(),
        moves: Vec::new(),
    };
    let moved = victims.iter().filter(|victim| !victim.locations.is_empty());
    let retirement = Retirement {
        packs: deletable.packs.iter().copied().filter(needs_retiring).collect(),
        manifests: deletable.manifests.iter().copied().filter(|name| !is_retired(name)).collect(),
        moves: moved
            .map(|victim| Move { from: victim.name, to: victim.locations.values().copied().collect() })
            .collect(),
    };
    let changes = if retirement == Retirement::default() { Vec::new() } else { vec![Change::Retire(retirement)] };
    (changes, Some(deletable))
}

/// Returns the bytes freed. A file that cannot be deleted is counted in `left`. It is retired, so it can go later.
pub(crate) fn delete(context: &Context, keys: impl Iterator<Item = String>, left: &mut u64) -> Result<u64> {
    let (mut freed, mut first_failure) = (0, None);
    let delete = |key: &String| {
        let size = context.storage.stat(key).ok().flatten().map_or(0, |stat| stat.size);
        match context.storage.delete(key) {
            // Stop during an outage, or each remaining file would wait for the network again.
            Err(error) if context.storage.is_remote() && error.is_outage() => Err(error),
            other => Ok(other.map(|()| size)),
        }
    };
    for outcome in context.each(&Vec::from_iter(keys), delete)? {
        match outcome {
            Ok(size) => freed += size,
            Err(error) => {
                *left += 1;
                first_failure.get_or_insert(error);
            }
        }
    }
    if let Some(error) = first_failure {
        context.watcher.warning(&format!("{}; the next clean-up will try again", error.message()));
    }
    Ok(freed)
}
