//! What an attempt needs of the transport between its ranks.

use std::sync::{Arc, Mutex};

use crate::checkpoint::ranks::Communicator;
use crate::util::error::Result;
use crate::util::parallel::{new_thread, no_thread};
use crate::util::process::lock;

/// Connects the ranks of an attempt. It only carries messages: the attempt decides what they say.
pub trait ProcessGroup: Send + Sync {
    /// How many ranks there are.
    fn size(&self) -> usize;

    /// The channel for calls from the training thread.
    fn calls(&self) -> &dyn Communicator;

    /// The channel for saves. It is separate, since a save may run in the background.
    fn saves(&self) -> &dyn Communicator;

    /// The largest of the numbers that all ranks pass. Only one thread calls this.
    fn maximum(&self, number: u64) -> Result<u64>;

    /// Runs `job` on a new thread, from which it can use this group.
    fn spawn(&self, job: Job) -> Result<()> {
        new_thread("tensorkeep-save")?.spawn(move || job.run()).map(drop).map_err(no_thread)
    }

    /// Disconnects this rank. Whoever waits for it, here or on another rank, gets an error.
    fn close(&self);
}

type Work = Box<dyn FnOnce() + Send>;

/// Work for another thread. It is done once, by the first call of [`run`](Self::run) on the job or on a clone.
#[derive(Clone)]
pub struct Job {
    work: Arc<Mutex<Option<Work>>>,
    /// Whether it runs until the group is closed, so that the process must not wait for it at exit.
    pub is_daemon: bool,
}

impl Job {
    pub(crate) fn new(is_daemon: bool, work: impl FnOnce() + Send + 'static) -> Self {
        Self { work: Arc::new(Mutex::new(Some(Box::new(work)))), is_daemon }
    }

    /// Does the work on this thread.
    pub fn run(&self) {
        let work = lock(&self.work).take();
        if let Some(work) = work {
            work();
        }
    }
}

/// A single process is a group of one rank.
pub(super) struct SingleProcess;

impl ProcessGroup for SingleProcess {
    fn size(&self) -> usize {
        1
    }

    fn calls(&self) -> &dyn Communicator {
        self
    }

    fn saves(&self) -> &dyn Communicator {
        self
    }

    fn maximum(&self, number: u64) -> Result<u64> {
        Ok(number)
    }

    fn close(&self) {}
}

impl Communicator for SingleProcess {
    fn rank(&self) -> usize {
        0
    }

    fn gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message])
    }

    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        Ok(message)
    }
}
