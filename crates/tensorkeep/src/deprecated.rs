//! Names that a release exported, and that have since been given plainer ones. Programs that use them keep working.
//!
//! Rust cannot mark a re-export as deprecated, and an alias would not do for a trait or for the variants of an enum.

use crate::{Attempt, Details, DistributedSave, Due, Files, Metrics, Result, WritePlan};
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
    JointSave => DistributedSave,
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

    #[deprecated = "it is now called `distributed_tick`"]
    pub fn joint_tick(&self, step: u64, metrics: Metrics) -> Result<Due> {
        self.distributed_tick(step, metrics)
    }

    #[deprecated = "it is now called `begin_distributed_save`"]
    pub fn begin_joint_save(&self, plan: WritePlan, details: Details) -> Result<DistributedSave> {
        self.begin_distributed_save(plan, details)
    }
}

#[doc(hidden)]
impl Files {
    #[deprecated = "it is now called `location`"]
    pub fn place(&self) -> &str {
        self.location()
    }
}
