//! What an attempt does to the store: it records its start and end, saves, and applies its `Keep`.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::catalog::{Catalog, Checkpoint};
use crate::context::Context;
use crate::error::{ErrorKind, Result};
use crate::gc::{self, Reach};
use crate::id::Id;
use crate::keep::Keep;
use crate::layout;
use crate::log::Change;
use crate::process::lock;
use crate::record::{self, Details, Start, Status};
use crate::save::{Committed, Save, Source};
use crate::spell;
use crate::sync::Signal;
use crate::tree::State;

/// How often clean-up lists the store for what killed saves left behind.
const LEFTOVERS_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct Writer {
    pub start: Start,
    started: AtomicBool,
    saved_nan: AtomicBool,
    leftovers_cleared: Mutex<Option<Instant>>,
    feeder: OnceLock<Arc<Signal>>,
    /// The checkpoint on its way to the mirror, and whether retention would have dropped it meanwhile.
    spared: Mutex<Option<(Id, bool)>>,
}

impl Writer {
    pub fn new(start: Start) -> Self {
        let (started, saved_nan, leftovers_cleared, feeder, spared) = Default::default();
        Self { start, started, saved_nan, leftovers_cleared, feeder, spared }
    }

    /// Has each save wake this feeder.
    pub fn feeds(&self, feeder: Arc<Signal>) {
        let _ = self.feeder.set(feeder);
    }

    pub fn wake_feeder(&self) {
        self.feeder.get().map(|feeder| feeder.ask());
    }

    /// Puts off dropping this checkpoint. Otherwise a mirror that is slower than the saves would never get a whole one.
    pub fn spare(&self, checkpoint: Id) {
        *lock(&self.spared) = Some((checkpoint, false));
    }

    pub fn leave_out_spared(&self, unkept: &mut Vec<Id>) {
        if let Some((spared, is_due)) = &mut *lock(&self.spared) {
            *is_due |= unkept.contains(spared);
            unkept.retain(|checkpoint| checkpoint != spared);
        }
    }

    /// Ends [`spare`](Self::spare), and makes up for it. If that fails, the next save does.
    pub fn release(&self, context: &Context) {
        let Some((spared, true)) = lock(&self.spared).take() else { return };
        let dropped = context.transact(|catalog| {
            let goes = catalog.checkpoints.get(&spared).is_some_and(|saved| match saved.record.tracker {
                Some(_) => saved.held && !saved.pinned && saved.versions.is_empty(),
                None => self.unkept(catalog).contains(&spared),
            });
            catalog.check_complete()?;
            Ok((Vec::from_iter(goes.then(|| Change::Drop { checkpoints: vec![spared] })), ()))
        });
        let _ = dropped.and_then(|()| self.clean_up(context, false));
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

    /// A forgotten `keep` would otherwise cost the run its best checkpoint in silence.
    pub fn warn_of_stricter_rules(&self, context: &Context) -> Result<()> {
        let Start { run, keep: Some(keep), restart: false, .. } = &self.start else { return Ok(()) };
        let differs = |catalog: &Catalog| Ok(catalog.runs.get(run).is_some_and(|known| known.keep() != Some(keep)));
        if context.focused(run).read_or_empty(differs)? {
            let warning = context.read(|catalog| Ok(Self::stricter_rules(catalog, run, keep)))?;
            warning.inspect(|warning| context.watcher.warning(warning));
        }
        Ok(())
    }

    fn stricter_rules(catalog: &Catalog, run: &str, keep: &Keep) -> Option<String> {
        let earlier = catalog.runs.get(run).filter(|known| !known.attempts.is_empty())?.keep();
        let unkept = |keep| catalog.reasons(run, keep).into_iter().filter(|(_, why)| why.is_empty()).map(|(id, _)| id);
        let due_anyway: HashSet<Id> = earlier.into_iter().flat_map(unkept).collect();
        let at_risk: Vec<Id> = unkept(keep).filter(|id| !due_anyway.contains(id)).collect();
        let newest = catalog.checkpoints.get(at_risk.last()?)?.record.label();
        Some(format!(
            "run {run:?} is opened with a stricter Keep, and its next save drops {} that it kept so far, up to {newest}\n\
             hint: pass the same keep as before, or pin what should stay",
            spell::count(at_risk.len() as u64, "checkpoint")
        ))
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
        self.wake_feeder();
        checkpoint
    }

    /// Those that the attempt's `Keep` drops. After a takeover, the newer attempt's rules decide.
    pub fn unkept(&self, catalog: &Catalog) -> Vec<Id> {
        let Start { run, id, keep: Some(keep), .. } = &self.start else { return Vec::new() };
        if catalog.run(run).and_then(|known| known.check_owner(run, *id)).is_err() {
            return Vec::new();
        }
        let unkept = catalog.reasons(run, keep).into_iter().filter(|(_, reasons)| reasons.is_empty());
        unkept.map(|(checkpoint, _)| checkpoint).collect()
    }

    fn drop_unkept(&self, context: &Context) -> Result<()> {
        if self.start.keep.is_none() {
            return Ok(());
        }
        context.transact(|catalog| {
            let mut checkpoints = self.unkept(catalog);
            self.leave_out_spared(&mut checkpoints);
            if checkpoints.is_empty() {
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
