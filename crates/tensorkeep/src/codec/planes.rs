//! Splits elements into byte planes and merges them again. Plane `p` holds byte `p` of every element.

use super::Use;

/// How elements map to planes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    /// Bytes per element: 1, 2, 4 or 8.
    pub width: u8,
    /// Whether elements are first rotated left by one bit, which moves a float's exponent into the top byte.
    pub rotate: bool,
}

/// Writes the planes one after another into `planes`, which must be as long as `raw`.
pub(super) fn split(layout: Layout, raw: &[u8], planes: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    let done = super::avx2::split(layout, raw, planes);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    split_portable(layout, raw, planes, done);
}

pub(super) fn merge(layout: Layout, planes: &[&[u8]], raw: &mut [u8], when: Use) {
    #[cfg(target_arch = "x86_64")]
    let done = super::avx2::merge(layout, planes, raw, when);
    #[cfg(not(target_arch = "x86_64"))]
    let (done, _) = (0, when);
    merge_portable(layout, planes, raw, done);
}

/// One pair of loops for each integer type, so that the compiler can vectorise them for any processor.
macro_rules! portable {
    ($split:ident, $merge:ident, $int:ty) => {
        fn $split(bits: u32, raw: &[u8], planes: &mut [u8], from: usize) {
            let elements = raw.as_chunks().0;
            for (p, plane) in planes.chunks_exact_mut(elements.len().max(1)).enumerate() {
                for (byte, element) in plane[from..].iter_mut().zip(&elements[from..]) {
                    *byte = (<$int>::from_le_bytes(*element).rotate_left(bits) >> (8 * p)) as u8;
                }
            }
        }

        fn $merge(bits: u32, planes: &[&[u8]], raw: &mut [u8], from: usize) {
            let elements = &mut raw.as_chunks_mut().0[from..];
            let planes: [_; size_of::<$int>()] = std::array::from_fn(|p| &planes[p][from..][..elements.len()]);
            for (i, element) in elements.iter_mut().enumerate() {
                *element = <$int>::from_le_bytes(planes.map(|plane| plane[i])).rotate_right(bits).to_le_bytes();
            }
        }
    };
}

portable!(split_8, merge_8, u8);
portable!(split_16, merge_16, u16);
portable!(split_32, merge_32, u32);
portable!(split_64, merge_64, u64);

/// Splits the elements from index `from` on.
fn split_portable(layout: Layout, raw: &[u8], planes: &mut [u8], from: usize) {
    [split_8, split_16, split_32, split_64][layout.width.ilog2() as usize](layout.rotate.into(), raw, planes, from);
}

pub(super) fn merge_portable(layout: Layout, planes: &[&[u8]], raw: &mut [u8], from: usize) {
    [merge_8, merge_16, merge_32, merge_64][layout.width.ilog2() as usize](layout.rotate.into(), planes, raw, from);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_exponent_fills_the_last_plane() {
        let mut planes = [0; 4];
        split(Layout { width: 4, rotate: true }, &(-1.0f32).to_le_bytes(), &mut planes);
        assert_eq!(planes, [1, 0, 0, 127]);
    }

    proptest! {
        #[test]
        fn the_fast_path_agrees_with_the_portable_one(
            power in 0u8..4,
            rotate: bool,
            bytes in prop::collection::vec(any::<u8>(), 40..2000),
            skew in prop_oneof![Just(0), Just(16), 0usize..32],
            when in prop::sample::select(&[Use::AtOnce, Use::Later][..]),
        ) {
            let layout = Layout { width: 1 << power, rotate };
            let count = (bytes.len() - skew) >> power;
            let raw = &bytes[skew..][..count << power];
            let (mut fast, mut portable) = (vec![0; raw.len()], vec![0; raw.len()]);
            split(layout, raw, &mut fast);
            split_portable(layout, raw, &mut portable, 0);
            prop_assert_eq!(&fast, &portable);

            let planes: Vec<&[u8]> = fast.chunks(count).collect();
            let mut merged = vec![0; raw.len() + skew];
            merge(layout, &planes, &mut merged[skew..], when);
            merge_portable(layout, &planes, &mut portable, 0);
            prop_assert_eq!(&merged[skew..], raw);
            prop_assert_eq!(&portable, raw);
        }
    }
}
