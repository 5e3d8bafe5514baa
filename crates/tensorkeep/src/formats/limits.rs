//! How much a file may ask for. `docs/file-formats.md` lists the same figures.

use crate::error::{Error, ErrorKind, Result};

pub(super) struct Limit {
    pub most: u64,
    what: &'static str,
}

/// The same as the safetensors library's.
pub(super) const SAFETENSORS_HEADER: Limit = Limit { most: 100_000_000, what: "bytes of header" };
pub(super) const DIMENSIONS: Limit = Limit { most: 64, what: "dimensions in a tensor" };
pub(super) const TENSORS: Limit = Limit { most: 2_000_000, what: "tensors" };

/// Views may overlap or repeat elements, so a file's tensors can be larger than its data.
pub(super) fn expansion(file_size: u64, data_size: u64) -> Limit {
    let most = file_size.saturating_mul(64).max(data_size).saturating_add(4 << 30);
    Limit { most, what: "bytes of expanded or overlapping tensors" }
}

impl Limit {
    pub fn check(&self, amount: u64) -> Result<()> {
        if amount <= self.most {
            return Ok(());
        }
        let Self { most, what } = self;
        Err(Error::new(ErrorKind::Unsupported, format!("it asks for {amount} {what}, and the limit is {most}"))
            .hint("if the file is sound, load it with the library that wrote it, and save it in smaller parts"))
    }
}
