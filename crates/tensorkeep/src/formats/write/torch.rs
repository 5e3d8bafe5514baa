//! Writes the zip archive that `torch.load` reads.

use super::stream::TensorStream;
use super::torch_values::Encoder;
use super::zip::Archive;
use super::{Input, Output, Warnings};
use crate::tree::Value;
use crate::util::error::Result;

pub(super) fn write(input: Input, tree: &Value, out: &mut Output, warnings: &mut Warnings) -> Result<()> {
    let (pickle, storages) = Encoder::encode(input, tree, warnings)?;
    let mut archive = Archive::new(out);
    for (record, bytes) in [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("version", b"3\n")] {
        archive.add(&format!("archive/{record}"), bytes.len() as u64, |sink| sink(bytes))?;
    }
    let mut stream = TensorStream::new(input, storages.clone())?;
    for (key, tensor) in storages.into_iter().enumerate() {
        archive
            .add(&format!("archive/data/{key}"), input.state.tensors[tensor].size(), |sink| stream.next_tensor(sink))?;
    }
    archive.finish()
}
