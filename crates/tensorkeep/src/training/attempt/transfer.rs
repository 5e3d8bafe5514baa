//! Copies from a device into a snapshot that are still on their way when the save begins.

use std::collections::HashSet;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use super::StagingBuffer;
use crate::util::error::{Error, ErrorKind, Result};

/// The device's side of its copies. Drop it once none of them can write any more.
#[doc(hidden)]
pub struct Transfer {
    reports: Sender<Result<Vec<usize>>>,
    /// It stays mapped for the copies, even if the save has ended.
    _memory: Arc<StagingBuffer>,
}

impl Transfer {
    /// Tells the save that all changed bytes of these tensors are in the snapshot.
    pub fn arrived(&self, tensors: Vec<usize>) {
        let _ = self.reports.send(Ok(tensors));
    }

    /// Fails the save.
    pub fn fail(&self, cause: &str) {
        let error = Error::new(ErrorKind::Internal, format!("cannot copy from the GPU: {cause}"));
        let _ = self.reports.send(Err(error.hint("snapshot=\"host\" copies the state before save returns")));
    }
}

/// The save's side.
pub(super) struct Arrivals {
    pub awaited: HashSet<usize>,
    reports: Receiver<Result<Vec<usize>>>,
    /// For more transfers, until the save begins.
    sender: Option<Sender<Result<Vec<usize>>>>,
}

impl Arrivals {
    pub fn new() -> Self {
        let (sender, reports) = crossbeam_channel::unbounded();
        Self { awaited: HashSet::new(), reports, sender: Some(sender) }
    }

    pub fn transfer(&self, memory: Arc<StagingBuffer>) -> Result<Transfer> {
        let reports = self.sender.clone().ok_or_else(|| Error::internal("a transfer began after its save"))?;
        Ok(Transfer { reports, _memory: memory })
    }

    /// Lets no more transfers begin.
    pub fn close(&mut self) {
        self.sender = None;
    }

    /// Passes the `wanted` tensors to `lend` as they arrive, and returns only once every transfer has ended.
    pub fn for_each(&mut self, wanted: &[usize], mut lend: impl FnMut(&[usize]) -> Result<()>) -> Result<()> {
        let mut left = wanted.to_vec();
        let outcome = (|| loop {
            let ready: Vec<usize> = left.extract_if(.., |tensor| !self.awaited.contains(tensor)).collect();
            if !ready.is_empty() {
                lend(&ready)?;
            }
            if left.is_empty() {
                return Ok(());
            }
            self.receive()?;
        })();
        self.reports.iter().flatten().flatten().for_each(|tensor| _ = self.awaited.remove(&tensor));
        outcome
    }

    fn receive(&mut self) -> Result<()> {
        let first = self.reports.recv().map_err(|_| Error::internal("the copy from the GPU was given up"))?;
        for report in std::iter::once(first).chain(self.reports.try_iter()) {
            report?.iter().for_each(|tensor| _ = self.awaited.remove(tensor));
        }
        Ok(())
    }
}
