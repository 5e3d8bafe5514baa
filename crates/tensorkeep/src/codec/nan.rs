//! Looks for NaN in a chunk, while encoding has it in the processor's cache.

use crate::tree::{Dtype, Element, Nan};

pub(crate) fn has_nan(dtype: Dtype, raw: &[u8]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn tuned(dtype: Dtype, raw: &[u8]) -> bool {
            search(dtype, raw)
        }
        // SAFETY: the processor has AVX2, which is all that this function requires.
        return unsafe { tuned(dtype, raw) };
    }
    search(dtype, raw)
}

#[inline(always)]
fn search(dtype: Dtype, raw: &[u8]) -> bool {
    // Adding the gap between the limit and the largest magnitude carries into the sign bit exactly for NaN.
    // With no branch and no comparison, this vectorises on every processor.
    macro_rules! any_above {
        ($int:ty, $limit:expr) => {{
            const MAGNITUDE: $int = <$int>::MAX >> 1;
            let gap = MAGNITUDE - $limit as $int;
            let carry = |seen, element: &_| seen | ((<$int>::from_le_bytes(*element) & MAGNITUDE) + gap);
            raw.as_chunks().0.iter().fold(0, carry) > MAGNITUDE
        }};
    }
    match dtype.element {
        Element::Float { width: 1, nan: Nan::Above(limit) } => any_above!(u8, limit),
        Element::Float { width: 2, nan: Nan::Above(limit) } => any_above!(u16, limit),
        Element::Float { width: 4, nan: Nan::Above(limit) } => any_above!(u32, limit),
        Element::Float { nan: Nan::Above(limit), .. } => any_above!(u64, limit),
        Element::Float { nan: Nan::Exactly(pattern), .. } => raw.contains(&pattern),
        Element::Float { nan: Nan::Never, .. } | Element::Integer { .. } => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nan_is_found_and_infinity_is_not() {
        for value in [0.0, -1.5, f64::MAX, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -f64::NAN] {
            let single = (value as f32).to_le_bytes();
            assert_eq!(has_nan(Dtype::FLOAT64, &[[0; 8], value.to_le_bytes()].concat()), value.is_nan());
            assert_eq!(has_nan(Dtype::FLOAT32, &[single, [0; 4]].concat()), value.is_nan());
            assert_eq!(has_nan(Dtype::BFLOAT16, &single[2..]), value.is_nan());
            assert!(!has_nan(Dtype::INT64, &value.to_le_bytes()));
        }
    }
}
