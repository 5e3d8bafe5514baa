//! A safetensors header, with its true length, and after a zero byte the data.

#![no_main]

use tensorkeep_fuzz::exercise;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (header, data) = input.split_at(input.iter().position(|&byte| byte == 0).unwrap_or(input.len()));
    exercise(&[&(header.len() as u64).to_le_bytes(), header, data.get(1..).unwrap_or_default()]);
});
