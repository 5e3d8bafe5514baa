//! Splits a plane into a bit mask and its non-zero bytes, and puts it together again.

/// The `kept` buffer needs this many extra bytes at its end, so that the fast path can move whole words.
pub(super) const SLACK: usize = 8;

/// Fills `mask`, which has a bit for each byte of `plane`, and the start of `kept`. Returns how many bytes were kept.
pub(super) fn gather(plane: &[u8], mask: &mut [u8], kept: &mut [u8]) -> usize {
    let (done, count) = fast::gather(plane, mask, kept);
    count + gather_portable(&plane[8 * done..], &mut mask[done..], &mut kept[count..])
}

/// Fills `plane`. `kept` must have a byte for each bit that is set in `mask`, and then the slack.
pub(super) fn scatter(mask: &[u8], kept: &[u8], plane: &mut [u8]) {
    let (done, count) = fast::scatter(mask, kept, plane);
    scatter_portable(&mask[done..], &kept[count..], &mut plane[8 * done..]);
}

pub(super) fn ones(mask: &[u8]) -> usize {
    let (words, rest) = mask.as_chunks();
    let words = words.iter().map(|word| u64::from_le_bytes(*word).count_ones());
    words.chain(rest.iter().map(|byte| byte.count_ones())).sum::<u32>() as usize
}

fn gather_portable(plane: &[u8], mask: &mut [u8], kept: &mut [u8]) -> usize {
    let mut count = 0;
    for (group, bits) in plane.chunks(8).zip(mask) {
        *bits = 0;
        for (position, &byte) in group.iter().enumerate() {
            kept[count] = byte;
            count += usize::from(byte != 0);
            *bits |= u8::from(byte != 0) << position;
        }
    }
    count
}

fn scatter_portable(mask: &[u8], kept: &[u8], plane: &mut [u8]) {
    let mut count = 0;
    for (group, bits) in plane.chunks_mut(8).zip(mask) {
        for (position, byte) in group.iter_mut().enumerate() {
            let bit = bits >> position & 1;
            *byte = kept[count] * bit;
            count += usize::from(bit);
        }
    }
}

/// Each function returns how many groups of eight bytes it dealt with, and how many bytes of them are kept.
#[cfg(target_arch = "x86_64")]
mod fast {
    use std::arch::x86_64::{_pdep_u64, _pext_u64};

    const LOWEST: u64 = 0x0101_0101_0101_0101;

    fn is_available() -> bool {
        crate::codec::rice::is_fast() && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("popcnt")
    }

    pub fn gather(plane: &[u8], mask: &mut [u8], kept: &mut [u8]) -> (usize, usize) {
        // SAFETY: the processor has the instructions.
        if is_available() { unsafe { gather_words(plane, mask, kept) } } else { (0, 0) }
    }

    pub fn scatter(mask: &[u8], kept: &[u8], plane: &mut [u8]) -> (usize, usize) {
        // SAFETY: the processor has the instructions.
        if is_available() { unsafe { scatter_words(mask, kept, plane) } } else { (0, 0) }
    }

    #[target_feature(enable = "bmi2,popcnt")]
    fn gather_words(plane: &[u8], mask: &mut [u8], kept: &mut [u8]) -> (usize, usize) {
        let mut count = 0;
        for (group, bits) in plane.as_chunks().0.iter().zip(mask) {
            let word = u64::from_le_bytes(*group);
            // Adding 127 to a byte's low seven bits carries into its top bit unless they are all zero.
            let is_set = (((word & (127 * LOWEST)) + 127 * LOWEST) | word) >> 7 & LOWEST;
            *bits = _pext_u64(is_set, LOWEST) as u8;
            kept[count..count + 8].copy_from_slice(&_pext_u64(word, is_set * 255).to_le_bytes());
            count += is_set.count_ones() as usize;
        }
        (plane.len() / 8, count)
    }

    #[target_feature(enable = "bmi2,popcnt")]
    fn scatter_words(mask: &[u8], kept: &[u8], plane: &mut [u8]) -> (usize, usize) {
        let (mut count, mut word) = (0, [0; 8]);
        for (group, &bits) in plane.as_chunks_mut().0.iter_mut().zip(mask) {
            word.copy_from_slice(&kept[count..count + 8]);
            *group = _pdep_u64(u64::from_le_bytes(word), _pdep_u64(bits.into(), LOWEST) * 255).to_le_bytes();
            count += bits.count_ones() as usize;
        }
        (plane.len() / 8, count)
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod fast {
    pub fn gather(_: &[u8], _: &mut [u8], _: &mut [u8]) -> (usize, usize) {
        (0, 0)
    }

    pub fn scatter(_: &[u8], _: &[u8], _: &mut [u8]) -> (usize, usize) {
        (0, 0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_fast_path_agrees_with_the_portable_one(
            plane in prop::collection::vec(prop_oneof![Just(0), Just(128), any::<u8>()], 0..300),
        ) {
            let buffers = || (vec![0xaa; plane.len().div_ceil(8)], vec![0xaa; plane.len() + SLACK]);
            let ((mut mask, mut kept), (mut portable_mask, mut portable_kept)) = (buffers(), buffers());
            let count = gather(&plane, &mut mask, &mut kept);
            let portable_count = gather_portable(&plane, &mut portable_mask, &mut portable_kept);
            prop_assert_eq!((&mask, &kept[..count]), (&portable_mask, &portable_kept[..portable_count]));
            prop_assert_eq!(ones(&mask), count);

            for scatter in [scatter, scatter_portable] {
                let mut back = vec![0xaa; plane.len()];
                scatter(&mask, &kept[..count + SLACK], &mut back);
                prop_assert_eq!(&back, &plane);
            }
        }
    }
}
