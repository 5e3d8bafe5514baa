//! A legacy torch file, with tensors of every kind. Seed it with real ones.

#![no_main]

use tensorkeep_fuzz::exercise;

libfuzzer_sys::fuzz_target!(|file: &[u8]| exercise(&[file]));
