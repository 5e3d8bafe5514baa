//! One module with a `page` for each address, and one for each picture.

mod attempts;
pub mod checkpoint;
pub mod compare;
mod graph;
mod heatmap;
pub mod lineage;
pub mod models;
mod plot;
pub mod run;
pub mod runs;
pub mod storage;
mod tensors;
