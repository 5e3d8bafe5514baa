//! One pickle, as the contents of a legacy torch file without storages.

#![no_main]

use tensorkeep_fuzz::{LEGACY_START, exercise};

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| exercise(&[LEGACY_START, pickle, b"]."]));
