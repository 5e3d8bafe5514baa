//! The element types of tensors.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::util::error::{Error, ErrorKind, Result};

/// The type of a tensor's elements, known by its name: `float32`, `bfloat16`, `int64` and so on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Dtype {
    name: &'static str,
    size: u8,
    pub(crate) element: Element,
}

/// How the codec should see the bytes. A complex number is two floats.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Element {
    Integer { width: u8 },
    Float { width: u8, nan: Nan },
}

/// Which bit patterns of a float are NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nan {
    /// The patterns above this one, once the sign bit is cleared.
    Above(u64),
    Exactly(u8),
    Never,
}

const fn integer(name: &'static str, size: u8) -> Dtype {
    Dtype { name, size, element: Element::Integer { width: size } }
}

const fn float(name: &'static str, size: u8, nan: Nan) -> Dtype {
    Dtype { name, size, element: Element::Float { width: size, nan } }
}

const fn complex(name: &'static str, part: Dtype) -> Dtype {
    Dtype { name, size: 2 * part.size, element: part.element }
}

const ALL: &[Dtype] = &[
    Dtype::FLOAT32,
    Dtype::BFLOAT16,
    Dtype::FLOAT16,
    Dtype::FLOAT64,
    Dtype::UINT8,
    Dtype::INT64,
    integer("bool", 1),
    integer("int8", 1),
    integer("int16", 2),
    integer("int32", 4),
    integer("uint16", 2),
    integer("uint32", 4),
    integer("uint64", 8),
    complex("complex32", Dtype::FLOAT16),
    complex("bcomplex32", Dtype::BFLOAT16),
    complex("complex64", Dtype::FLOAT32),
    complex("complex128", Dtype::FLOAT64),
    float("float8_e3m4", 1, Nan::Above(0x70)),
    float("float8_e4m3", 1, Nan::Above(0x78)),
    float("float8_e4m3fn", 1, Nan::Above(0x7e)),
    float("float8_e5m2", 1, Nan::Above(0x7c)),
    float("float8_e4m3fnuz", 1, Nan::Exactly(0x80)),
    float("float8_e4m3b11fnuz", 1, Nan::Exactly(0x80)),
    float("float8_e5m2fnuz", 1, Nan::Exactly(0x80)),
    float("float8_e5m3fnu", 1, Nan::Exactly(0xff)),
    float("float8_e8m0fnu", 1, Nan::Exactly(0xff)),
    // Narrower types take a byte for each element, or for each group where the name says so ("x2").
    float("float6_e2m3fn", 1, Nan::Never),
    float("float6_e3m2fn", 1, Nan::Never),
    float("float4_e2m1fn", 1, Nan::Never),
    float("float4_e2m1fn_x2", 1, Nan::Never),
    integer("int1", 1),
    integer("int2", 1),
    integer("int3", 1),
    integer("int4", 1),
    integer("int5", 1),
    integer("int6", 1),
    integer("int7", 1),
    integer("uint1", 1),
    integer("uint2", 1),
    integer("uint3", 1),
    integer("uint4", 1),
    integer("uint5", 1),
    integer("uint6", 1),
    integer("uint7", 1),
    integer("bits1x8", 1),
    integer("bits2x4", 1),
    integer("bits4x2", 1),
    integer("bits8", 1),
    integer("bits16", 2),
];

impl Dtype {
    /// IEEE 754 half precision.
    pub const FLOAT16: Self = float("float16", 2, Nan::Above(0x7c00));
    /// The upper half of a `float32`.
    pub const BFLOAT16: Self = float("bfloat16", 2, Nan::Above(0x7f80));
    /// IEEE 754 single precision.
    pub const FLOAT32: Self = float("float32", 4, Nan::Above(0x7f80_0000));
    /// IEEE 754 double precision.
    pub const FLOAT64: Self = float("float64", 8, Nan::Above(0x7ff0_0000_0000_0000));
    /// Plain bytes.
    pub const UINT8: Self = integer("uint8", 1);
    /// Signed 64-bit integers.
    pub const INT64: Self = integer("int64", 8);

    /// Every dtype that this version knows.
    pub fn all() -> &'static [Self] {
        ALL
    }

    /// The dtype of this name.
    pub fn named(name: &str) -> Result<Self> {
        let found = ALL.iter().find(|dtype| dtype.name == name).copied();
        found.ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("unknown dtype {name:?}")))
    }

    /// The name under which it is stored.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        self.size.into()
    }
}

impl fmt::Debug for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Serialize for Dtype {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Dtype {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::named(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
