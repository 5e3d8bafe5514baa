//! What an attempt does to the store: it records its start and end, saves, and applies its `Keep`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::catalog::Checkpoint;
use crate::context::Context;
use crate::error::{ErrorKind, Result};
use crate::gc::{self, Reach};
use crate::layout;
use crate::log::Change;
use crate::process::lock;
use crate::record::{self, Details, Start, Status};
use crate::save::{Committed, Save, Source};
use crate::tree::State;

/// How often clean-up lists the store for what killed saves left behind.
const LEFTOVERS_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct Writer {
    pub start: Start,
    started: AtomicBool,
    saved_nan: AtomicBool,
    leftovers_cleared: Mutex<Option<Instant>>,
}

impl Writer {
    pub fn new(start: Start) -> Self {
        Self { start, started: false.into(), saved_nan: false.into(), leftovers_cleared: Mutex::default() }
    }

    /// Records the start, unless the log has it.
    pub fn begin(&self, context: &Context) -> Result<()> {
        context.read_or_empty(|catalog| catalog.check_writable())?;
        layout::ensure(&*context.storage)?;
        context.transact(|catalog| {
            let is_known = catalog.runs.get(&self.start.run).is_some_and(|run| run.position(self.start.id).is_some());
            // If a damaged entry held the start, recording it again must not restart the run a second time.
            let start = Start { restart: self.start.restart && !self.started.load(Relaxed), ..self.start.clone() };
            Ok((Vec::from_iter((!is_known).then(|| Change::Start(Box::new(start)))), ()))
        })?;
        self.started.store(true, Relaxed);
        Ok(())
    }

    pub fn has_begun(&self) -> bool {
        self.started.load(Relaxed)
    }

    pub fn end(&self, context: &Context, status: Status) -> Result<()> {
        let end = Change::End { run: self.start.run.clone(), attempt: self.start.id, status, ended: record::now() };
        context.transact(|_| Ok((vec![end.clone()], ())))
    }

    /// Once the checkpoint is durable nothing here fails: trouble with tidying up is only a warning.
    pub fn save(
        &self,
        context: &Context,
        state: &State,
        source: &mut dyn Source,
        details: Details,
    ) -> Result<Checkpoint> {
        self.begin(context)?;
        let save = Save { context, run: &self.start.run, attempt: Some(self.start.id), state, details };
        let committed = match save.run(source) {
            // What a killed attempt left behind may be just what fills the disk.
            Err(error) if error.is_out_of_space() && self.clean_up(context, true).is_ok_and(|freed| freed > 0) => {
                save.run(source)
            }
            other => other,
        }?;
        Ok(self.after_save(context, state, committed))
    }

    pub fn after_save(&self, context: &Context, state: &State, committed: Committed) -> Checkpoint {
        let Committed { checkpoint, nan_in } = committed;
        if let (false, Some(tensor)) = (self.saved_nan.swap(nan_in.is_some(), Relaxed), nan_in) {
            let (label, path) = (checkpoint.label(), &state.tensor_paths()[tensor]);
            context.watcher.warning(&format!(
                "{label} holds NaN in {path}; the newest checkpoint without NaN, if there is one, is kept\n\
                 hint: `tensorkeep ls` shows it, and `tensorkeep rewind` goes back to it"
            ));
        }
        match self.drop_unkept(context).and_then(|()| self.clean_up(context, false)) {
            Err(error) if *error.kind() == ErrorKind::Interrupted => {}
            Err(error) => context.watcher.warning(&error.context("old checkpoints stay for now").to_string()),
            Ok(_) => {}
        }
        checkpoint
    }

    fn drop_unkept(&self, context: &Context) -> Result<()> {
        let Start { run, id, keep: Some(keep), .. } = &self.start else { return Ok(()) };
        context.transact(|catalog| {
            let unkept = catalog.reasons(run, keep).into_iter().filter(|(_, reasons)| reasons.is_empty());
            let checkpoints: Vec<_> = unkept.map(|(checkpoint, _)| checkpoint).collect();
            // After a takeover, the newer attempt's rules decide.
            if checkpoints.is_empty() || catalog.run(run)?.check_owner(run, *id).is_err() {
                return Ok((Vec::new(), ()));
            }
            catalog.check_complete().map(|()| (vec![Change::Drop { checkpoints }], ()))
        })
    }

    /// Returns the bytes freed.
    pub fn clean_up(&self, context: &Context, is_short_of_space: bool) -> Result<u64> {
        let cleared = lock(&self.leftovers_cleared)
            .take()
            .filter(|when| when.elapsed() < LEFTOVERS_INTERVAL && !is_short_of_space);
        let collected = gc::collect(context, if cleared.is_some() { Reach::Dropped } else { Reach::Leftovers })?;
        *lock(&self.leftovers_cleared) = (collected.left == 0).then(|| cleared.unwrap_or_else(Instant::now));
        Ok(collected.freed)
    }
}
