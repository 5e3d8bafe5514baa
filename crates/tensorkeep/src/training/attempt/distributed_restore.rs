//! Restoring on every rank. The leader chooses the checkpoint, and all load it or fall back together.

use serde::{Deserialize, Serialize};

use super::{Attempt, Resumed};
use crate::catalog::Checkpoint;
use crate::interop::reader::Reader;
use crate::interop::source::{OpenedSource, SourceName};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Id;

pub(super) type Load<'a, T> = &'a mut dyn FnMut(Reader) -> Result<T>;

/// What the leader tells the other ranks.
#[derive(Serialize, Deserialize)]
enum Instruction {
    /// Load this checkpoint. Files have no id, so for those each rank opens the source that it was given.
    Load(Option<Id>),
    Done {
        restored: Option<Box<(Checkpoint, Vec<Checkpoint>)>>,
        step: Option<u64>,
    },
}

impl Attempt {
    /// Only the leader runs `search`. Each checkpoint that it tries is loaded on every rank, with `load`.
    pub(super) fn restore_on_all_ranks<T>(
        &self,
        source: Option<&SourceName>,
        load: Load<T>,
        search: impl FnOnce(Load<T>) -> Result<Option<Resumed<T>>>,
    ) -> Result<Option<Resumed<T>>> {
        self.ranks.all_succeed_unless_interrupted(self.wait_for_save())?;
        let resumed = match self.ranks.rank() {
            0 => self.restore_as_leader(load, search),
            _ => self.restore_as_follower(source, load),
        }?;
        // With a mirror, the run's rules are known only now.
        self.ranks.share_metric(self.ranked_by())?;
        Ok(resumed)
    }

    /// Fails if the load of another rank has failed. A loading function calls this before it changes anything.
    ///
    /// Every rank must call it equally often.
    pub fn check_other_ranks(&self) -> Result<()> {
        self.ranks.check_load()
    }

    fn restore_as_leader<T>(
        &self,
        load: Load<T>,
        search: impl FnOnce(Load<T>) -> Result<Option<Resumed<T>>>,
    ) -> Result<Option<Resumed<T>>> {
        let mut resumed = None;
        self.ranks.ask_leader(|| {
            resumed = search(&mut |reader| {
                self.ranks.ask_leader(|| Ok(Instruction::Load(reader.checkpoint().map(|checkpoint| checkpoint.id))))?;
                self.ranks.load_together(|| load(reader))
            })?;
            let restored = resumed.as_ref().map(|one| Box::new((one.checkpoint.clone(), one.skipped.clone())));
            Ok(Instruction::Done { restored, step: self.state()?.step })
        })?;
        Ok(resumed)
    }

    fn restore_as_follower<T>(&self, source: Option<&SourceName>, load: Load<T>) -> Result<Option<Resumed<T>>> {
        let mut loaded = None;
        loop {
            match self.ranks.ask_leader(|| Err(Error::conflict(format!("run {:?} is closed", self.run()))))? {
                Instruction::Load(id) => {
                    let source = id.map(|id| SourceName::Ref(id.to_string())).or(source.cloned());
                    let source = source.ok_or_else(|| Error::invalid("rank 0 restores files, and this rank does not"));
                    // If this fails, the leader has heard of it, and says what comes next.
                    loaded = self.ranks.load_together(|| load(self.open_as_follower(&source?)?)).ok();
                }
                Instruction::Done { restored, step } => {
                    self.follow_leader_to(step)?;
                    let Some(((checkpoint, skipped), loaded)) = restored.map(|boxed| *boxed).zip(loaded) else {
                        return Ok(None);
                    };
                    return Ok(Some(Resumed { checkpoint, skipped, loaded }));
                }
            }
        }
    }

    /// A read-only leader pulls nothing, so what it has chosen may be only in the mirror.
    pub(crate) fn open_as_follower(&self, source: &SourceName) -> Result<Reader> {
        self.state()?.has_failed_restore = true;
        let opened = match (OpenedSource::find(&self.context, source), self.fetch()?) {
            (Err(error), Some(fetch)) if *error.kind() == ErrorKind::NotFound => {
                OpenedSource::find(&fetch.mirror, source)
            }
            (opened, _) => opened,
        };
        opened?.reader()
    }

    pub(crate) fn follow_leader_to(&self, step: Option<u64>) -> Result<()> {
        self.state()?.begin_from(step, Vec::new());
        Ok(())
    }
}
