//! NumPy's dtypes, as the `descr` of an `.npy` header gives them.

use super::stored::Record;
use crate::formats::contents::{Contents, Encoding, View, is_row_major, row_major_strides};
use crate::formats::nodes::{tagged, text};
use crate::tree::{Dtype, Value};
use crate::util::error::Result;

/// NumPy's code for each dtype that it shares with the engine.
pub(in crate::formats) const CODES: &[(&str, &str)] = &[
    ("b1", "bool"),
    ("i1", "int8"),
    ("i2", "int16"),
    ("i4", "int32"),
    ("i8", "int64"),
    ("u1", "uint8"),
    ("u2", "uint16"),
    ("u4", "uint32"),
    ("u8", "uint64"),
    ("f2", "float16"),
    ("f4", "float32"),
    ("f8", "float64"),
    ("c8", "complex64"),
    ("c16", "complex128"),
];

pub(in crate::formats) enum Descr {
    Number {
        dtype: Dtype,
        big_endian: bool,
    },
    /// Text, dates, records and long doubles, whose bytes are kept as they are.
    Opaque {
        /// As the tag `numpy` stores it.
        stored: Value,
        size: u64,
    },
    /// It holds Python objects, so its data is a pickle.
    Objects,
}

impl Descr {
    /// `None` if NumPy would not know it either.
    pub fn new(descr: &Value) -> Option<Self> {
        let sized = |stored: Value, size: u64| (size <= i32::MAX as u64).then_some(Self::Opaque { stored, size });
        let opaque = |size| sized(descr.clone(), size);
        match descr {
            Value::Str(whole) => {
                let code = whole.strip_prefix(['<', '>', '|', '=']).unwrap_or(whole);
                if let Some((_, name)) = CODES.iter().find(|(known, _)| *known == code) {
                    let dtype = Dtype::named(name).ok()?;
                    return Some(Self::Number { dtype, big_endian: whole.starts_with('>') && dtype.size() > 1 });
                }
                match code.split_at_checked(1)? {
                    ("O", _) => Some(Self::Objects),
                    ("S" | "V", count) | ("f", count @ ("12" | "16")) | ("c", count @ ("24" | "32")) => {
                        opaque(count.parse().ok()?)
                    }
                    ("U", count) => opaque(count.parse::<u64>().ok()?.checked_mul(4)?),
                    ("M" | "m", rest) if rest == "8" || (rest.starts_with("8[") && rest.ends_with(']')) => opaque(8),
                    _ => None,
                }
            }
            Value::List(fields) => {
                let (mut record, mut size) = (Record::default(), 0u64);
                for field in fields {
                    let Value::Tuple(field) = field else { return None };
                    let ([name, kind], shape @ ([] | [_])) = field.split_first_chunk()? else { return None };
                    let (format, one) = match Self::new(kind)? {
                        Self::Number { dtype, .. } => (kind.clone(), dtype.size() as u64),
                        Self::Opaque { stored, size } => (stored, size),
                        Self::Objects => return Some(Self::Objects),
                    };
                    record.add(name, format, shape.first(), size)?;
                    let lengths = shape.first().map_or(Some(Vec::new()), shape_of)?;
                    size = size.checked_add(lengths.into_iter().try_fold(one, u64::checked_mul)?)?;
                }
                sized(record.stored(size), size)
            }
            _ => None,
        }
    }

    /// Bytes per element.
    pub fn size(&self) -> Option<u64> {
        match self {
            Self::Number { dtype, .. } => Some(dtype.size() as u64),
            Self::Opaque { size, .. } => Some(*size),
            Self::Objects => None,
        }
    }

    /// Adds the array that fills a blob after its header. `strides` count elements.
    pub fn add_array(&self, contents: &mut Contents, blob: usize, shape: &[u64], strides: Vec<u64>) -> Result<Value> {
        let is_fortran = !is_row_major(shape, &strides) && strides == fortran_strides(shape) && !shape.contains(&0);
        let mut attrs = if is_fortran { vec![("order", text("F"))] } else { Vec::new() };
        let mut view = View { offset: contents.blobs[blob].header, ..View::of(blob) };
        let tensor = match self {
            Self::Number { dtype, big_endian } => {
                view.encoding = Encoding { big_endian: *big_endian, ..Encoding::default() };
                contents.add_tensor(*dtype, shape, View { strides: Some(strides), ..view })?
            }
            Self::Opaque { stored, size } => {
                attrs.push(("dtype", stored.clone()));
                view.strides = Some(strides.iter().map(|stride| stride.saturating_mul(*size)).chain([1]).collect());
                contents.add_tensor(Dtype::UINT8, &[shape, &[*size]].concat(), view)?
            }
            Self::Objects => Value::None,
        };
        Ok(tagged("numpy", tensor, attrs))
    }

    /// The bytes of an array of this shape, if they can be counted.
    pub fn array_size(&self, shape: &[u64]) -> Option<u64> {
        if shape.contains(&0) {
            self.size().map(|_| 0)
        } else {
            shape.iter().copied().try_fold(self.size()?, u64::checked_mul)
        }
    }
}

pub(in crate::formats) fn strides_in_order(shape: &[u64], is_fortran: bool) -> Vec<u64> {
    if is_fortran { fortran_strides(shape) } else { row_major_strides(shape) }
}

fn fortran_strides(shape: &[u64]) -> Vec<u64> {
    row_major_strides(&shape.iter().rev().copied().collect::<Vec<_>>()).into_iter().rev().collect()
}

pub(in crate::formats) fn shape_of(value: &Value) -> Option<Vec<u64>> {
    let Value::Tuple(lengths) = value else { return None };
    lengths
        .iter()
        .map(|length| if let Value::Int(length) = length { u64::try_from(*length).ok() } else { None })
        .collect()
}
