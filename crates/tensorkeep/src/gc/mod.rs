//! Clean-up: work out what nothing needs, retire it in the log, and only then delete it.

mod plan;
mod repack;
mod survey;

use std::collections::HashSet;

use plan::Plan;
use serde::Serialize;
use survey::Survey;

use crate::catalog::Catalog;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::layout::{manifest_key, pack_key};
use crate::log::{self, Change, Move, Retirement};
use crate::save::Uploads;

/// How often clean-up starts over because another got in its way.
const ROUNDS: usize = 10;

/// How far clean-up looks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// At what dropped checkpoints held.
    Dropped,
    /// Also for what killed saves and failed deletions left behind.
    Leftovers,
    /// At every pack.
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
    let mut collected = Collected::default();
    let mut may_copy = true;
    for _ in 0..ROUNDS {
        let survey = Survey::take(context, reach)?;
        collected.freed += survey.swept;
        match round(context, &survey, may_copy, &mut collected) {
            Ok(true) => return Ok(collected),
            Ok(false) => {}
            // Deleting whole packs needs no room, and is just what a full disk calls for.
            Err(error) if error.is_out_of_space() && may_copy => may_copy = false,
            Err(error) => return Err(error),
        }
    }
    Err(Error::conflict("other clean-ups kept getting in the way of this one").hint("try again later"))
}

/// Returns `false` if it must be done again.
fn round(context: &Context, survey: &Survey, may_copy: bool, collected: &mut Collected) -> Result<bool> {
    let mut plan = Plan::make(context, survey, may_copy)?;
    if plan.victims.is_empty() && survey.dead_manifests.is_empty() {
        return Ok(true);
    }
    let mut uploads = Uploads::new(&*context.storage);
    let copied = repack::copy_out(context, &uploads, &mut plan)?;
    if !uploads.publish()?.is_empty() {
        return Ok(false);
    }
    let Some(retired) = context.transact(|catalog| Ok(decide(catalog, survey, &plan)))? else { return Ok(false) };
    // If a rival's entry retired them all, we wrote none, and a power cut must not undo theirs.
    log::sync(&*context.storage, context.peek(|catalog| catalog.next.saturating_sub(1)))?;

    let keys = retired.packs.into_iter().map(pack_key).chain(retired.manifests.into_iter().map(manifest_key));
    collected.freed = (collected.freed + delete(context, keys, &mut collected.left)?).saturating_sub(copied);
    Ok(true)
}

/// Checks the plan against what the log gained since the survey. Returns what may be deleted once the changes are in.
fn decide(catalog: &Catalog, survey: &Survey, plan: &Plan) -> (Vec<Change>, Option<Retirement>) {
    let is_retired = |name: &Id| catalog.retired.contains(name);
    let named_since = |name: &Id| catalog.packs.get(name).is_some_and(|pack| pack.last_named >= survey.entries);
    let victims: Vec<_> = plan.victims.iter().filter(|victim| !named_since(&victim.name)).collect();
    let lost_a_home = victims.iter().flat_map(|victim| victim.homes.values()).any(|home| is_retired(&home.name));
    if catalog.doubts != survey.doubts || catalog.check_complete().is_err() || lost_a_home {
        return (Vec::new(), None);
    }
    let held: HashSet<Id> =
        catalog.held().flat_map(|(_, content)| &content.manifests).map(|manifest| manifest.name).collect();
    let deletable = Retirement {
        packs: victims.iter().map(|victim| victim.name).collect(),
        manifests: survey.dead_manifests.iter().copied().filter(|name| !held.contains(name)).collect(),
        moves: Vec::new(),
    };
    let moved = victims.iter().filter(|victim| !victim.homes.is_empty());
    let retirement = Retirement {
        packs: deletable.packs.iter().copied().filter(|name| !is_retired(name)).collect(),
        manifests: deletable.manifests.iter().copied().filter(|name| !is_retired(name)).collect(),
        moves: moved.map(|victim| Move { from: victim.name, to: victim.homes.values().copied().collect() }).collect(),
    };
    let changes = if retirement == Retirement::default() { Vec::new() } else { vec![Change::Retire(retirement)] };
    (changes, Some(deletable))
}

/// Returns the bytes freed. A file that will not go is no reason to stop: it is retired, and can go at any time.
fn delete(context: &Context, keys: impl Iterator<Item = String>, left: &mut u64) -> Result<u64> {
    let (mut freed, mut first_failure) = (0, None);
    let delete = |key: &String| {
        let size = context.storage.stat(key).ok().flatten().map_or(0, |stat| stat.size);
        match context.storage.delete(key) {
            // A network that is down would be waited for again at each file.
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
