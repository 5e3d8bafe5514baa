//! Names that a release exported, and that have since been renamed or replaced. Programs that use them keep working.
//!
//! Rust cannot mark a re-export as deprecated, and an alias would not do for a trait or for the variants of an enum.

#![allow(deprecated)]

use crate::training::attempt::{ActiveSave, decline_save};
use crate::{
    Attempt, Contents, Details, Due, Files, Id, Metrics, Options, Pending, Reader, Result, Snapshot, SourceName, Store,
    WritePlan,
};
#[doc(hidden)]
pub use crate::{Communicator as Peers, Sharding as Holding, TensorSource as Source, display as spell};

macro_rules! renamed {
    ($($old:ident => $new:ident),* $(,)?) => {$(
        #[doc = concat!("The former name of [`", stringify!($new), "`](crate::", stringify!($new), ").")]
        #[deprecated = concat!("it is now called `", stringify!($new), "`")]
        pub type $old = crate::$new;
    )*};
}

renamed! {
    Memory => StagingBuffer,
    Opened => OpenedSource,
    Part => WriteResult,
    PartWriter => RankWriter,
    Share => WritePlan,
    Standing => RetentionStatus,
}

#[doc(hidden)]
impl Attempt {
    #[deprecated = "it is now called `has_result`"]
    pub fn has_news(&self) -> bool {
        self.has_result()
    }

    #[deprecated = "`start_with` takes a group of ranks"]
    pub fn follow(store: &Store, run: &str, options: Options, rank: usize, leader: Option<Id>) -> Result<Self> {
        Self::open_follower(store, run, options, rank, leader)
    }

    #[deprecated = "with a group of ranks, `resume` and `restore` do this"]
    pub fn follow_reader(&self, source: impl Into<SourceName>) -> Result<Reader> {
        self.open_as_follower(&source.into())
    }

    #[deprecated = "with a group of ranks, `resume` and `restore` do this"]
    pub fn follow_restore(&self, position: Option<u64>) -> Result<()> {
        self.follow_leader_to(position)
    }

    #[deprecated = "with a group of ranks, `tick` does this"]
    pub fn joint_tick(&self, step: u64, metrics: Metrics) -> Result<Due> {
        self.due_at(step, metrics)
    }

    #[deprecated = "with a group of ranks, `save_from` does this"]
    pub fn begin_joint_save(&self, plan: WritePlan, details: Details) -> Result<JointSave> {
        Ok(JointSave(self.begin_save(details)?, Contents::Share(plan)))
    }

    #[deprecated = "with a group of ranks, `save_on_all_ranks` does this"]
    pub fn decline(peers: &dyn Peers, cause: &str) {
        decline_save(peers, cause);
    }
}

#[doc(hidden)]
#[deprecated = "with a group of ranks, `Attempt::save_from` does this"]
pub struct JointSave(ActiveSave, Contents);

impl JointSave {
    pub fn pending(&self) -> &Pending {
        &self.0.pending
    }

    pub fn run(self, peers: &dyn Peers, source: &mut dyn Source) {
        self.0.run(|save| save.write(self.1, peers, source));
    }

    pub fn run_from(mut self, peers: &dyn Peers, snapshot: Snapshot) {
        self.0.move_to_background();
        self.0.run(|save| match snapshot.into_source() {
            Ok((_, mut source)) => save.write(self.1, peers, &mut source),
            Err(error) => {
                decline_save(peers, &error.to_string());
                Err(error)
            }
        });
    }
}

#[doc(hidden)]
impl Files {
    #[deprecated = "it is now called `location`"]
    pub fn place(&self) -> &str {
        self.location()
    }
}
