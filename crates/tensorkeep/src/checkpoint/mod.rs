//! Saving one checkpoint, from one process or from many ranks, and loading it again.

pub(crate) mod load;
pub(crate) mod ranks;
pub(crate) mod save;
pub(crate) mod upload;
