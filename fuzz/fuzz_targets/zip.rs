//! A torch.save or .npz archive. Seed it with real ones, some without CRCs so that their pickles can change.

#![no_main]

use tensorkeep_fuzz::exercise;

libfuzzer_sys::fuzz_target!(|file: &[u8]| exercise(&[b"PK\x03\x04", file.get(4..).unwrap_or_default()]));
