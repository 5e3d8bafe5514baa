//! Forges one object of a store, checksums and all, and then uses the store in every way.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/tensorkeep/tests/simulation/content.rs"]
mod content;
#[path = "../../crates/tensorkeep/tests/simulation/forgery.rs"]
mod forgery;
#[path = "../../crates/tensorkeep/tests/simulation/memory.rs"]
mod memory;
#[path = "../../crates/tensorkeep/tests/simulation/oracle.rs"]
mod oracle;
#[path = "../../crates/tensorkeep/tests/simulation/random.rs"]
mod random;
#[path = "../../crates/tensorkeep/tests/simulation/starts.rs"]
mod starts;

use std::sync::LazyLock;

static STORES: LazyLock<[starts::Start; 2]> = LazyLock::new(|| [starts::aged(false), starts::aged(true)]);

libfuzzer_sys::fuzz_target!(|input: &[u8]| forgery::exercise([&STORES[0].memory, &STORES[1].memory], input));
