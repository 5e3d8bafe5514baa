//! What becomes of a run's `Keep` when the run is opened again.

use std::collections::HashSet;

use crate::catalog::Catalog;
use crate::id::Id;
use crate::keep::Keep;
use crate::record::{self, Details};
use crate::retention::Candidate;
use crate::spell;

/// How many saves to look ahead, at most.
const MAX_LOOKAHEAD: u64 = 1000;

/// `default`, with the most recent `best` rule that the run had.
pub(super) fn inherited(catalog: &Catalog, run: &str, default: &Keep) -> Keep {
    Keep { best: catalog.best_rule(run).or(default.best.as_ref()).cloned(), ..default.clone() }
}

/// A warning if `keep` will drop checkpoints that the run's earlier rules would have kept.
pub(super) fn stricter_rules(catalog: &Catalog, run: &str, keep: &Keep, is_default: bool) -> Option<String> {
    let known = catalog.runs.get(run).filter(|known| is_default || !known.attempts.is_empty())?;
    // Those that `last` keeps today are gone a few saves later.
    let details = Details::default();
    let next = Candidate::new(&details, record::now(), false);
    let coming = vec![next; keep.last.unwrap_or(1).min(MAX_LOOKAHEAD) as usize];
    let due_anyway: HashSet<Id> =
        known.keep().into_iter().flat_map(|keep| catalog.unkept(run, keep, &coming)).collect();
    let mut at_risk = catalog.unkept(run, keep, &coming);
    at_risk.retain(|id| !due_anyway.contains(id));
    let newest = catalog.checkpoints.get(at_risk.last()?)?.record.label();
    let rules = if is_default { "without `keep`, and the default is stricter" } else { "with a stricter Keep" };
    Some(format!(
        "run {run:?} is opened {rules}: its next saves drop {} that it kept so far, up to {newest}\n\
         hint: pass the same keep as before, or pin what should stay",
        spell::count(at_risk.len() as u64, "checkpoint")
    ))
}
