//! A crash-safe, deduplicating store for machine-learning checkpoints.
//!
//! A [`Store`] holds *runs*, and a run holds *checkpoints*. A checkpoint is a [`State`]: a tree of values whose leaves
//! may be tensors. Tensors are cut into chunks, which are compressed without loss, stored once, and checked when read.
//! A save that returns has reached the disk, and no kill or power cut tears one.
//!
//! ```
//! use tensorkeep::{Details, Dtype, State, Store, Value};
//!
//! # let directory = tempfile::tempdir().unwrap();
//! let store = Store::open(directory.path())?;
//! let weights: Vec<u8> = [0.5f32, -1.25].iter().flat_map(|weight| weight.to_le_bytes()).collect();
//!
//! let mut state = State::default();
//! state.tree = Value::dict([("weights", state.add_tensor(Dtype::FLOAT32, &[2])?)]);
//! let details = Details { step: Some(100), ..Details::default() };
//! store.save("demo", &state, &mut [&weights], details)?;
//!
//! assert_eq!(store.reader("demo@100")?.tensor(0)?, weights);
//! # Ok::<(), tensorkeep::Error>(())
//! ```
//!
//! A training loop uses an [`Attempt`], which adds background saves, resuming and retention.
//! The engine never prints: it reports to a [`Watcher`]. `docs/internals/format.md` describes the stored form.

mod catalog;
mod checkpoint;
mod chunks;
mod codec;
mod curves;
mod deprecated;
pub mod formats;
mod interop;
mod maintenance;
mod replication;
mod schema;
pub mod storage;
mod store;
mod training;
mod tree;
mod util;

pub use catalog::retention::Reason;
pub use catalog::{AttemptRecord, Checkpoint, Filter, ModelVersion, RetentionStatus, Run, VersionStatus};
pub use checkpoint::ranks::{Communicator, PER_RANK, RankWriter, Sharding, WritePlan, WriteResult, from_leader};
pub use checkpoint::save::{Piece, TensorSource};
pub use checkpoint::upload::Decoded;
pub use curves::Recorder;
pub use curves::query::{Bucket, Difference, MetricHistory, MetricSummary, Plot, PlotOptions, PlottedCheckpoint};
pub use deprecated::*;
pub use interop::diff::{Diff, Distance, TensorDiff, ValueDiff, Verdict};
pub use interop::export::{ExportOptions, Exported, Folder};
pub use interop::files::{FileEntry, Files};
pub use interop::import::{Imported, Skipped};
pub use interop::reader::Reader;
pub use interop::source::{OpenedSource, SourceName};
pub use maintenance::compact::Compacted;
pub use maintenance::gc::Collected;
pub use maintenance::repair::Repaired;
pub use maintenance::verify::Report;
pub use replication::{Mirror, Transferred};
pub use schema::envelope::FORMAT_VERSION;
pub use schema::keep::{Best, Keep, Mode, Retention};
pub use schema::manifest::CHUNK_SIZE;
pub use schema::record::{Annotation, Config, Details, Environment, Kind, Labels, Metrics, Status};
pub use store::Store;
pub use store::display;
pub use store::lineage::Lineage;
pub use store::overview::RunOverview;
pub use store::run_filter::{Cell, RunCondition, RunFilter, RunRow};
pub use store::savings::Savings;
pub use store::usage::{RunUsage, Usage};
pub use store::version_filter::{Condition, VersionFilter};
pub use store::watch::{Watch, Watched};
pub use training::attempt::{
    Attempt, Contents, Due, Every, Options, Pending, Resumed, Snapshot, StagingBuffer, StartOptions, Transfer,
};
pub use training::ranks::{Job, ProcessGroup};
pub use training::track::{Globs, PathKeep, TrackOptions, TrackStartOptions, Tracker, Used, run_name_for};
pub use tree::{Dtype, Extent, MAX_DEPTH, Portion, Region, State, Tagged, Target, Tensor, Value};
pub use util::error::{Error, ErrorKind, Result, catch_panic};
#[doc(hidden)]
pub use util::headroom;
pub use util::id::{Digest, Id};
pub use util::period::Period;
pub use util::watch::Watcher;
