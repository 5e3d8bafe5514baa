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
//! The engine never prints: it reports to a [`Watcher`]. `docs/format.md` describes the stored form.

mod annotate;
mod attempt;
mod catalog;
mod chunk_index;
mod codec;
mod compact;
mod context;
mod cuts;
mod diff;
mod download;
mod envelope;
mod environment;
mod error;
mod export;
mod files;
pub mod formats;
mod full_disk;
mod gc;
#[doc(hidden)]
pub mod headroom;
mod id;
mod import;
mod keep;
mod layout;
mod ledger;
mod lineage;
mod load;
mod log;
mod manifest;
mod overview;
mod pack;
mod pack_cache;
mod parallel;
mod period;
mod process;
mod purge;
mod ranks;
mod reader;
mod record;
mod registry;
mod repair;
mod retention;
mod save;
mod savings;
mod source;
pub mod spell;
pub mod storage;
mod store;
mod summary;
mod sync;
mod system;
mod tls;
mod track;
mod tree;
mod unpack;
mod usage;
mod verify;
mod waiting;
mod watch;

pub use attempt::{Attempt, Due, Every, JointSave, Memory, Options, Pending, Resumed, Snapshot};
pub use catalog::{AttemptRecord, Checkpoint, Filter, ModelVersion, Run, Standing, VersionStatus};
pub use compact::Compacted;
pub use diff::{Diff, Distance, TensorDiff, ValueDiff, Verdict};
pub use envelope::FORMAT_VERSION;
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use export::Exported;
pub use files::{FileEntry, Files};
pub use gc::Collected;
pub use id::{Digest, Id};
pub use import::{Imported, Skipped};
pub use keep::{Best, Keep, Mode};
pub use lineage::Lineage;
pub use manifest::CHUNK_SIZE;
pub use overview::RunOverview;
pub use period::Period;
pub use ranks::{Holding, PER_RANK, Part, PartWriter, Peers, Share};
pub use reader::Reader;
pub use record::{Annotation, Config, Details, Environment, Kind, Labels, Metrics, Status};
pub use repair::Repaired;
pub use retention::Reason;
pub use save::{Piece, Source};
pub use savings::Savings;
pub use source::{Opened, SourceName};
pub use store::Store;
pub use sync::{Mirror, Transferred};
pub use track::{PathKeep, TrackOptions, Tracker, Used, run_name_for};
pub use tree::{Dtype, Extent, MAX_DEPTH, Portion, Region, State, Tagged, Target, Tensor, Value};
pub use usage::{RunUsage, Usage};
pub use verify::Report;
pub use watch::Watcher;
