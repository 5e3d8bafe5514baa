//! An .npy file.

#![no_main]

use tensorkeep_fuzz::exercise;

libfuzzer_sys::fuzz_target!(|file: &[u8]| exercise(&[b"\x93NUMPY", file.get(6..).unwrap_or_default()]));
