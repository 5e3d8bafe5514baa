//! How a pickle refers to torch's storages, dtypes and quantization schemes.

use std::collections::HashMap;

use crate::formats::pickle::{Node, Object};
use crate::tree::Dtype;

/// The class of each typed storage, and torch's name for its dtype. Newer dtypes lie in untyped storages.
pub(in crate::formats) const CLASSES: &[(&str, &str)] = &[
    ("FloatStorage", "float32"),
    ("BFloat16Storage", "bfloat16"),
    ("HalfStorage", "float16"),
    ("DoubleStorage", "float64"),
    ("LongStorage", "int64"),
    ("IntStorage", "int32"),
    ("ShortStorage", "int16"),
    ("CharStorage", "int8"),
    ("ByteStorage", "uint8"),
    ("BoolStorage", "bool"),
    ("ComplexFloatStorage", "complex64"),
    ("ComplexDoubleStorage", "complex128"),
    ("QInt8Storage", "qint8"),
    ("QUInt8Storage", "quint8"),
    ("QInt32Storage", "qint32"),
    ("QUInt4x2Storage", "quint4x2"),
    ("QUInt2x4Storage", "quint2x4"),
];

pub(in crate::formats) const QSCHEMES: [&str; 5] = [
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
];

/// The storages of one file.
pub(super) struct Storages {
    /// The blob of each key.
    pub blobs: HashMap<String, usize>,
    pub big_endian: bool,
}

/// What a pickle says of a storage.
#[derive(Clone, Copy)]
pub(super) struct Reference<'a> {
    pub key: &'a str,
    pub torch_dtype: &'static str,
    pub dtype: Dtype,
    pub device: &'a str,
    pub count: u64,
    /// The first element and the number of them that are meant. Only the earliest files mean less than all.
    pub part: (u64, u64),
}

impl<'a> Reference<'a> {
    pub fn of(node: Node<'a>) -> Option<Self> {
        let Object::Persistent(id) = *node.object() else { return None };
        let [kind, class, key, location, count, ref view @ ..] = node.to(id).fields()?[..] else { return None };
        let class = class.global().filter(|_| kind.name() == Some("storage"))?.rsplit('.').next()?;
        let class = if class.ends_with("UntypedStorage") { "ByteStorage" } else { class };
        let (_, torch_dtype) = CLASSES.iter().find(|(known, _)| *known == class)?;
        let count = count.natural()?;
        let part = match view.first().filter(|view| !view.is_none()) {
            None => (0, count),
            Some(view) => match view.fields()?[..] {
                [_key, first, length] => (first.natural()?, length.natural()?),
                _ => return None,
            },
        };
        let (key, device) = (key.name()?, location.name()?.split(':').next()?);
        Some(Self { key, torch_dtype, dtype: held_as(torch_dtype)?, device, count, part })
    }

    pub fn size(&self) -> u64 {
        self.count.saturating_mul(self.dtype.size() as u64)
    }
}

/// The engine's dtype for one of torch's. A quantized tensor is held as its integers.
pub(in crate::formats) fn held_as(torch_dtype: &str) -> Option<Dtype> {
    match torch_dtype {
        "quint4x2" | "quint2x4" => Some(Dtype::UINT8),
        "qint8" | "quint8" | "qint32" => Dtype::named(&torch_dtype[1..]).ok(),
        _ => Dtype::named(torch_dtype).ok(),
    }
}
