//! The engine through its public API, on a real directory, with faults and rivals at chosen points.

#![allow(clippy::expect_used, clippy::panic, clippy::print_stderr, clippy::unwrap_used)]

mod curves;
mod damage;
mod faults;
mod files;
mod layers;
mod lost_entries;
mod mirrors;
mod places;
mod races;
mod ranks;
mod refs;
mod registry;
mod repair;
mod round_trips;
mod snapshots;
mod space;
mod summaries;
mod support;
mod transfers;
mod versions;
