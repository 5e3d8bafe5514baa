//! How far one tensor's numbers are from another's.

use half::{bf16, f16};
use serde::Serialize;

use crate::tree::Dtype;

/// How far a tensor moved. The parts of a complex number count as two numbers.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Distance {
    /// How many numbers differ.
    pub differing: u64,
    /// How many of those are NaN or infinite on either side. The figures below leave them out.
    pub non_finite: u64,
    /// The greatest absolute difference.
    pub max_abs: f64,
    /// The Euclidean norm of the difference over that of the first tensor, unless that is zero.
    pub relative: Option<f64>,
}

/// Appends the numbers that some bytes spell.
type Decode = fn(&[u8], &mut Vec<f64>);

pub(super) struct Tally {
    dtypes: [Dtype; 2],
    decoders: [Decode; 2],
    distance: Distance,
    squared_norm: f64,
    squared_difference: f64,
}

/// Few enough elements for their numbers to stay in the cache.
const BATCH: usize = 4096;

impl Tally {
    pub fn new(before: Dtype, after: Dtype) -> Option<Self> {
        let is_complex = |dtype: Dtype| dtype.name().contains("complex");
        let decoders = [decoder(before)?, decoder(after).filter(|_| is_complex(before) == is_complex(after))?];
        let distance = Distance::default();
        Some(Self { dtypes: [before, after], decoders, distance, squared_norm: 0.0, squared_difference: 0.0 })
    }

    pub fn add(&mut self, before: &[u8], after: &[u8]) {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for (before, after) in
            before.chunks(BATCH * self.dtypes[0].size()).zip(after.chunks(BATCH * self.dtypes[1].size()))
        {
            self.decoders[0](before, &mut old);
            self.decoders[1](after, &mut new);
            // Large integers that differ may be one float.
            let width = before.len() / old.len();
            let is_wide = self.dtypes[0] == self.dtypes[1] && self.dtypes[0].name().ends_with("int64");
            for (position, (old, new)) in old.drain(..).zip(new.drain(..)).enumerate() {
                let bytes = position * width..(position + 1) * width;
                self.add_pair(old, new, is_wide && before[bytes.clone()] != after[bytes]);
            }
        }
    }

    fn add_pair(&mut self, old: f64, new: f64, is_known_to_differ: bool) {
        let differs = is_known_to_differ || (old != new && !(old.is_nan() && new.is_nan()));
        self.distance.differing += u64::from(differs);
        if old.is_finite() && new.is_finite() {
            self.distance.max_abs = self.distance.max_abs.max((new - old).abs());
            self.squared_norm += old * old;
            self.squared_difference += (new - old) * (new - old);
        } else {
            self.distance.non_finite += u64::from(differs);
        }
    }

    pub fn finish(self) -> Distance {
        let relative = Some((self.squared_difference / self.squared_norm).sqrt()).filter(|ratio| ratio.is_finite());
        Distance { relative, ..self.distance }
    }
}

fn decoder(dtype: Dtype) -> Option<Decode> {
    macro_rules! each {
        ($raw:ty, $number:expr) => {
            |bytes, numbers| numbers.extend(bytes.as_chunks().0.iter().map(|raw| $number(<$raw>::from_le_bytes(*raw))))
        };
    }
    let decode: Decode = match dtype.name() {
        "float64" | "complex128" => each!(f64, f64::from),
        "float32" | "complex64" => each!(f32, f64::from),
        "bfloat16" | "bcomplex32" => each!(bf16, f64::from),
        "float16" | "complex32" => each!(f16, f64::from),
        "float8_e5m2" => each!(u8, |bits| f64::from(f16::from_bits(u16::from(bits) << 8))),
        "float8_e4m3fn" => each!(u8, e4m3fn),
        "bool" | "uint8" => each!(u8, f64::from),
        "int8" => each!(i8, f64::from),
        "int16" => each!(i16, f64::from),
        "uint16" => each!(u16, f64::from),
        "int32" => each!(i32, f64::from),
        "uint32" => each!(u32, f64::from),
        "int64" => each!(i64, |number| number as f64),
        "uint64" => each!(u64, |number| number as f64),
        _ => return None,
    };
    Some(decode)
}

fn e4m3fn(bits: u8) -> f64 {
    let magnitude = match bits & 0x7f {
        0x7f => f64::NAN,
        // Read as a float32 with the same fields, it is too small by the difference of the exponents' biases.
        bits => f64::from(f32::from_bits(u32::from(bits) << 20)) * 2f64.powi(127 - 7),
    };
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}
