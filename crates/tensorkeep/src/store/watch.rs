//! Follows a run from another process, checkpoint by checkpoint.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Store, display};
use crate::catalog::{Catalog, Checkpoint};
use crate::schema::record::{self, Status};
use crate::util::error::Result;
use crate::util::id::Id;
use crate::util::{retry, waiting};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Each look at a bucket costs requests.
const LONGEST_REMOTE_PAUSE: Duration = Duration::from_secs(5);

/// What a [`Watch`] has found.
#[derive(Debug)]
pub enum Watched {
    /// The oldest held checkpoint that it has not returned before.
    Checkpoint(Box<Checkpoint>),
    /// The run has finished, failed or been removed, and there are no more.
    Ended,
    /// Nothing came in time.
    TimedOut,
}

/// Returns each held checkpoint of a run once. It waits for a run that does not exist yet, or was killed or preempted.
pub struct Watch {
    store: Store,
    run: String,
    returned: HashSet<Id>,
    /// The length of the log at the first look.
    since: Option<u64>,
    has_warned: bool,
}

impl Store {
    /// Follows a run, which need not exist yet.
    pub fn watch(&self, run: &str) -> Result<Watch> {
        record::check_run_name(run)?;
        Ok(Watch { store: self.clone(), run: run.into(), returned: HashSet::new(), since: None, has_warned: false })
    }
}

impl Watch {
    /// Waits for the next checkpoint, for good or for `timeout`. It outlasts an outage of the storage.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Watched> {
        let (context, began) = (self.store.context.clone(), Instant::now());
        let longest = if context.storage.is_remote() { LONGEST_REMOTE_PAUSE } else { LONGEST_PAUSE };
        let mut pauses = retry::pauses(FIRST_PAUSE, longest);
        loop {
            let found = context.read_or_empty(|catalog| Ok(self.look(catalog)));
            // A process that only looked at the run may have ended it, while its trainer goes on.
            let found = found.and_then(|found| match found {
                Some(Watched::Ended) if !self.store.alive(|run| run == self.run)?.is_empty() => Ok(None),
                other => Ok(other),
            });
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            match found {
                Ok(Some(found)) => {
                    self.warn_of_missed();
                    return Ok(found);
                }
                Err(error) if !error.is_retryable() || self.since.is_none() || left == Some(Duration::ZERO) => {
                    return Err(error);
                }
                _ if left == Some(Duration::ZERO) => return Ok(Watched::TimedOut),
                _ => waiting::sleep(&*context.watcher, pauses.next().unwrap_or(longest).min(left.unwrap_or(longest)))?,
            }
        }
    }

    fn look(&mut self, catalog: &Catalog) -> Option<Watched> {
        self.since.get_or_insert(catalog.next);
        let run = catalog.runs.get(&self.run)?;
        let new = run.held.iter().find(|(_, id)| !self.returned.contains(id));
        if let Some(saved) = new.and_then(|(_, id)| catalog.checkpoints.get(id)) {
            self.returned.insert(saved.record.id);
            return Some(Watched::Checkpoint(Box::new(catalog.view(saved))));
        }
        // The record of a file that it has loaded makes a run exist before its first attempt.
        let has_begun = !run.listed_attempts().is_empty() || !self.returned.is_empty();
        (has_begun && matches!(run.status, Status::Finished | Status::Failed)).then_some(Watched::Ended)
    }

    fn warn_of_missed(&mut self) {
        if self.has_warned {
            return;
        }
        let missed = self.store.context.peek(|catalog| {
            let new = catalog.checkpoints.values().filter(|saved| Some(saved.entry) >= self.since);
            let dropped =
                new.filter(|saved| saved.record.run == self.run && saved.copied && !saved.held && !saved.unlisted);
            dropped.filter(|saved| !self.returned.contains(&saved.record.id)).count()
        });
        if missed > 0 {
            self.has_warned = true;
            self.store.context.watcher.warning(&format!(
                "run {:?} has dropped {} before this watch could report them\n\
                 hint: train with Keep(..., unscored=N), where N is how many checkpoints the watch may fall behind",
                self.run,
                display::count(missed as u64, "checkpoint")
            ));
        }
    }
}
