//! Runs the real program on stores that the engine made.

// These lints spare tests, but not their helpers.
#![allow(clippy::unwrap_used)]

mod changing;
mod copying;
mod failures;
mod files;
mod fixture;
mod lineage;
mod looking;
mod models;
mod output;
mod upkeep;
