//! The objects in a store, with their names and their bytes: packs, manifests, log entries, summaries and history.
//!
//! Each module reads and writes one kind of object, as `docs/internals/format.md` describes it. None knows what the log adds up to.

pub(crate) mod envelope;
pub(crate) mod heartbeat;
pub(crate) mod history;
pub(crate) mod keep;
pub(crate) mod layout;
pub(crate) mod log;
pub(crate) mod manifest;
pub(crate) mod pack;
pub(crate) mod purge;
pub(crate) mod record;
pub(crate) mod summary;
