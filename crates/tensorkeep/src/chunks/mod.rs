//! One process's access to the chunks in a store.
//!
//! A [`Context`] holds the storage, the cached catalog, and the indexes that tell which pack has which chunk. The other
//! modules find, decode and write chunks through it. Every operation above this layer takes a `Context`.

mod context;
pub(crate) mod decode;
pub(crate) mod delivery;
mod index;
pub(crate) mod locate;
pub(crate) mod pack_cache;
mod pack_sink;
pub(crate) mod reuse;
pub(crate) mod slices;
mod uploads;

pub(crate) use context::Context;
pub(crate) use pack_sink::{PackSink, WrittenPack};
pub(crate) use uploads::{Uploads, prepare_store, until_committed};
