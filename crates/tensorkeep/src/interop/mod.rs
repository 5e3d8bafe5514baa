//! Files that other libraries wrote, on disk, at a URL or inside a checkpoint.
//!
//! This layer finds what a user's source names, reads it as state, and imports, exports and compares it.

pub(crate) mod diff;
pub(crate) mod download;
pub(crate) mod export;
pub(crate) mod files;
pub(crate) mod import;
pub(crate) mod reader;
pub(crate) mod source;
