//! Clean-up that goes into a save's own log entry, so that a save with retention costs one entry.

use super::decide;
use super::plan::Plan;
use super::survey::Survey;
use crate::catalog::Catalog;
use crate::chunks::Context;
use crate::schema::log::{Change, Commit, Retirement};
use crate::util::error::{ErrorKind, Result};
use crate::util::id::Id;

/// What is dead once a checkpoint is committed and others are dropped.
pub(crate) struct PlannedRetirement {
    survey: Survey,
    plan: Plan,
    dropped: Vec<Id>,
}

impl PlannedRetirement {
    /// Returns `None` if chunks would have to be moved. That must not delay the commit, so it is done afterwards.
    pub fn make(context: &Context, commit: &Commit, dropped: Vec<Id>) -> Result<Option<Self>> {
        if dropped.is_empty() {
            return Ok(None);
        }
        let survey = context.peek(|catalog| Survey::after(catalog, commit, &dropped));
        let plan = match Plan::make(context, &survey, true) {
            Ok(plan) => plan,
            Err(error) if *error.kind() == ErrorKind::Interrupted => return Err(error),
            // The clean-up after the save will hit the same error, and report it.
            Err(_) => return Ok(None),
        };
        let moves_chunks = plan.victims.iter().any(|victim| !victim.to_copy.is_empty() || !victim.elsewhere.is_empty());
        Ok((!moves_chunks && plan.expansions.is_empty()).then_some(Self { survey, plan, dropped }))
    }

    /// The changes that follow the commit and the drop of `dropped`, and what may then be deleted.
    pub fn decide(&self, catalog: &Catalog, dropped: &[Id]) -> (Vec<Change>, Option<Retirement>) {
        if self.dropped != dropped {
            return (Vec::new(), None);
        }
        decide(catalog, &self.survey, &self.plan, dropped)
    }
}
