//! How much a file may ask for. `docs/reference/file-formats.md` lists the same figures.

use crate::tree::MAX_DEPTH;
use crate::util::error::{Error, ErrorKind, Result};

pub(super) struct Limit {
    pub most: u64,
    what: &'static str,
}

/// The same as the safetensors library's.
pub(super) const SAFETENSORS_HEADER: Limit = Limit { most: 100_000_000, what: "bytes of header" };
pub(super) const NPY_HEADER: Limit = Limit { most: 1 << 20, what: "bytes of header" };
pub(super) const NPY_NESTING: Limit = Limit { most: 32, what: "levels of nesting in a dtype" };
pub(super) const ZIP_DIRECTORY: Limit = Limit { most: 256 << 20, what: "bytes of zip directory" };
pub(super) const PICKLE_SIZE: Limit = Limit { most: 4 << 30, what: "bytes of pickle" };
pub(super) const PICKLE_STEPS: Limit = Limit { most: 32_000_000, what: "pickle instructions" };
pub(super) const NESTING: Limit = Limit { most: MAX_DEPTH as u64, what: "levels of nesting" };
pub(super) const NAME: Limit = Limit { most: 4300, what: "characters in a class's name or a decimal number" };
pub(super) const DIMENSIONS: Limit = Limit { most: 64, what: "dimensions in a tensor" };
pub(super) const TENSORS: Limit = Limit { most: 2_000_000, what: "tensors" };

/// Views may overlap or repeat elements, so a file's tensors can be larger than its data.
pub(super) fn expansion(file_size: u64, data_size: u64) -> Limit {
    let most = file_size.saturating_mul(64).max(data_size).saturating_add(4 << 30);
    Limit { most, what: "bytes of expanded or overlapping tensors" }
}

/// For what must be held whole. Tensors are inflated piece by piece, and need no such limit.
pub(super) fn inflation(compressed_size: u64) -> Limit {
    let most = compressed_size.saturating_mul(100).saturating_add(16 << 20);
    Limit { most, what: "bytes of memory at a suspect decompression ratio" }
}

/// A pickle can name a value again in two bytes, and a tree holds it in each place.
pub(super) fn tree(pickle_size: u64) -> Limit {
    let most = pickle_size.saturating_mul(64).min(pickle_size.saturating_add(2 << 30)).saturating_add(64 << 20);
    Limit { most, what: "bytes of memory for values that repeat" }
}

impl Limit {
    pub fn check(&self, amount: u64) -> Result<()> {
        if amount <= self.most {
            return Ok(());
        }
        let Self { most, what } = self;
        Err(Error::new(ErrorKind::Unsupported, format!("it asks for {amount} {what}, and the limit is {most}"))
            .hint("if you trust the file, load it with the library that wrote it, and save it in smaller parts"))
    }
}
