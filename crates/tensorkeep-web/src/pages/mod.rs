//! One module with a `page` for each address, and one for each picture.

mod attempts;
pub mod checkpoint;
mod columns;
pub mod compare;
pub mod curves;
mod graph;
mod heatmap;
pub mod lineage;
pub mod marks;
pub mod models;
mod plot;
pub mod run;
pub mod runs;
pub mod storage;
mod tensors;
