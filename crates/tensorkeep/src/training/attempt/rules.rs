//! What becomes of a run's `Keep` when the run is opened again.

use std::collections::HashSet;

use crate::catalog::Catalog;
use crate::catalog::retention::Candidate;
use crate::schema::keep::Retention;
use crate::schema::record::{self, Details};
use crate::store::display;
use crate::util::id::Id;

/// How many saves to look ahead, at most.
const MAX_LOOKAHEAD: u64 = 1000;

/// A warning that new rules will drop checkpoints that the run's earlier rules would have kept.
pub(super) struct StricterRules {
    pub warning: String,
    /// Whether the run already holds more than the new rules keep. Otherwise only a loop that saves needs the warning.
    pub is_urgent: bool,
}

pub(super) fn stricter_rules(
    catalog: &Catalog,
    run: &str,
    keep: &Retention,
    is_default: bool,
) -> Option<StricterRules> {
    let known = catalog.runs.get(run)?;
    let due_now = catalog.expired(run, keep, &[]);
    // A run that was only saved or imported into has no rules of its own.
    if known.listed_attempts().is_empty() && known.pruned.is_none() && (!is_default || due_now.is_empty()) {
        return None;
    }
    // Simulate a few saves: checkpoints that `last` keeps today are gone after them.
    let details = Details::default();
    let next = Candidate::new(&details, record::now(), false);
    let coming = vec![next; keep.last.max(keep.unscored).unwrap_or(1).min(MAX_LOOKAHEAD) as usize];
    let due_anyway: HashSet<Id> =
        known.keep().into_iter().flat_map(|keep| catalog.expired(run, keep, &coming)).collect();
    let mut at_risk = catalog.expired(run, keep, &coming);
    at_risk.retain(|id| !due_anyway.contains(id));
    let newest = catalog.checkpoints.get(at_risk.last()?)?.record.label();
    let rules = if is_default { "without `keep`, so the default rules" } else { "with a stricter Keep, which" };
    let warning = format!(
        "run {run:?} was opened {rules} will soon drop {} that it kept so far, up to {newest}\n\
         hint: pass the same keep as before, or pin what should stay",
        display::count(at_risk.len() as u64, "checkpoint")
    );
    Some(StricterRules { warning, is_urgent: due_now.iter().any(|id| !due_anyway.contains(id)) })
}
