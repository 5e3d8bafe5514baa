//! Tensor files through the public API. `tests/formats` in Python checks them against the real libraries.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod malformed;
mod pickles;
mod properties;
mod reading;
mod support;
