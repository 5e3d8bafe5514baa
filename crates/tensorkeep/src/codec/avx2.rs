//! AVX2 versions of the plane loops, for 16- and 32-bit floats.
//!
//! Each works in blocks of 32 elements, and returns how many elements it processed. Without AVX2 that is 0.

use std::arch::x86_64::*;

use super::Use;
use super::planes::Layout;

const BLOCK: usize = 32;

pub(super) fn split(layout: Layout, raw: &[u8], planes: &mut [u8]) -> usize {
    if !(layout.rotate && is_x86_feature_detected!("avx2")) {
        return 0;
    }
    match layout.width {
        // SAFETY: the processor has AVX2, which is all that these functions require.
        2 => unsafe { split_16(raw, planes) },
        // SAFETY: as above.
        4 => unsafe { split_32(raw, planes) },
        _ => 0,
    }
}

pub(super) fn merge(layout: Layout, planes: &[&[u8]], raw: &mut [u8], when: Use) -> usize {
    if !(layout.rotate && is_x86_feature_detected!("avx2")) {
        return 0;
    }
    // SAFETY: the processor has AVX2, which is all that this function requires.
    unsafe { merge_floats(planes, raw, when) }
}

/// Merges the planes of zigzagged differences, and adds them to `base`.
pub(super) fn merge_onto(planes: &[&[u8]], base: &[u8], raw: &mut [u8], when: Use) -> usize {
    // SAFETY: the processor has AVX2, which is all that this function requires.
    if is_x86_feature_detected!("avx2") { unsafe { merge_differences(planes, base, raw, when) } } else { 0 }
}

#[target_feature(enable = "avx2")]
fn merge_floats(planes: &[&[u8]], raw: &mut [u8], when: Use) -> usize {
    let narrow = |_, v| _mm256_or_si256(_mm256_srli_epi16::<1>(v), _mm256_slli_epi16::<15>(v));
    let wide = |_, v| _mm256_or_si256(_mm256_srli_epi32::<1>(v), _mm256_slli_epi32::<31>(v));
    merge_with(planes, raw, when, narrow, wide)
}

#[target_feature(enable = "avx2")]
fn merge_differences(planes: &[&[u8]], base: &[u8], raw: &mut [u8], when: Use) -> usize {
    let narrow = |block, v| {
        let sign = _mm256_srai_epi16::<15>(_mm256_slli_epi16::<15>(v));
        _mm256_add_epi16(load(base, block), _mm256_xor_si256(_mm256_srli_epi16::<1>(v), sign))
    };
    let wide = |block, v| {
        let sign = _mm256_srai_epi32::<31>(_mm256_slli_epi32::<31>(v));
        _mm256_add_epi32(load(base, block), _mm256_xor_si256(_mm256_srli_epi32::<1>(v), sign))
    };
    merge_with(planes, raw, when, narrow, wide)
}

/// Each block of merged elements goes through `narrow` if they have 16 bits, and `wide` if 32.
#[inline]
#[target_feature(enable = "avx2")]
fn merge_with(
    planes: &[&[u8]],
    raw: &mut [u8],
    when: Use,
    narrow: impl Fn(usize, __m256i) -> __m256i,
    wide: impl Fn(usize, __m256i) -> __m256i,
) -> usize {
    let blocks = raw.len() / planes.len() / BLOCK;
    let streams = when == Use::Later && raw.as_ptr().addr().is_multiple_of(BLOCK);
    let mut put = |block: usize, vector| {
        let bytes = &mut raw[block * BLOCK..][..BLOCK];
        if streams {
            // SAFETY: the slice holds 32 bytes and is aligned to them. Nothing touches it again before the fence below.
            unsafe { _mm256_stream_si256(bytes.as_mut_ptr().cast(), vector) }
        } else {
            store(bytes, 0, vector)
        }
    };
    let done = match *planes {
        [low, high] => merge_16([low, high], blocks, |block, v| put(block, narrow(block, v))),
        [a, b, c, d] => merge_32([a, b, c, d], blocks, |block, v| put(block, wide(block, v))),
        _ => 0,
    };
    _mm_sfence();
    done
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn load(bytes: &[u8], block: usize) -> __m256i {
    let bytes = &bytes[block * BLOCK..][..BLOCK];
    // SAFETY: the slice holds 32 bytes, and this load needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn store(bytes: &mut [u8], block: usize, vector: __m256i) {
    let bytes = &mut bytes[block * BLOCK..][..BLOCK];
    // SAFETY: the slice holds 32 bytes, and this store needs no alignment.
    unsafe { _mm256_storeu_si256(bytes.as_mut_ptr().cast(), vector) }
}

#[target_feature(enable = "avx2")]
fn split_16(raw: &[u8], planes: &mut [u8]) -> usize {
    let count = raw.len() / 2;
    let by_plane = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    for block in 0..count / BLOCK {
        // Each vector becomes 16 low bytes, then 16 high bytes.
        let sort = |i| {
            let v = load(raw, 2 * block + i);
            let rotated = _mm256_or_si256(_mm256_slli_epi16::<1>(v), _mm256_srli_epi16::<15>(v));
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(rotated, by_plane))
        };
        let (a, b) = (sort(0), sort(1));
        store(planes, block, _mm256_permute2x128_si256::<0x20>(a, b));
        store(&mut planes[count..], block, _mm256_permute2x128_si256::<0x31>(a, b));
    }
    count / BLOCK * BLOCK
}

#[target_feature(enable = "avx2")]
fn split_32(raw: &[u8], planes: &mut [u8]) -> usize {
    let count = raw.len() / 4;
    let by_plane = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    let across_lanes = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for block in 0..count / BLOCK {
        // Each vector becomes 8 bytes of each plane; the four vectors are then transposed.
        let sort = |i| {
            let v = load(raw, 4 * block + i);
            let rotated = _mm256_or_si256(_mm256_slli_epi32::<1>(v), _mm256_srli_epi32::<31>(v));
            _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(rotated, by_plane), across_lanes)
        };
        let (a, b, c, d) = (sort(0), sort(1), sort(2), sort(3));
        let (even_ab, odd_ab) = (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
        let (even_cd, odd_cd) = (_mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d));
        store(planes, block, _mm256_permute2x128_si256::<0x20>(even_ab, even_cd));
        store(&mut planes[count..], block, _mm256_permute2x128_si256::<0x20>(odd_ab, odd_cd));
        store(&mut planes[2 * count..], block, _mm256_permute2x128_si256::<0x31>(even_ab, even_cd));
        store(&mut planes[3 * count..], block, _mm256_permute2x128_si256::<0x31>(odd_ab, odd_cd));
    }
    count / BLOCK * BLOCK
}

#[target_feature(enable = "avx2")]
fn merge_16(planes: [&[u8]; 2], blocks: usize, mut put: impl FnMut(usize, __m256i)) -> usize {
    for block in 0..blocks {
        // Unpacking stays within 128-bit lanes, so the inputs are first put in the order that undoes that.
        let plane = |p: usize| _mm256_permute4x64_epi64::<0b11_01_10_00>(load(planes[p], block));
        let (low, high) = (plane(0), plane(1));
        put(2 * block, _mm256_unpacklo_epi8(low, high));
        put(2 * block + 1, _mm256_unpackhi_epi8(low, high));
    }
    blocks * BLOCK
}

#[target_feature(enable = "avx2")]
fn merge_32(planes: [&[u8]; 4], blocks: usize, mut put: impl FnMut(usize, __m256i)) -> usize {
    let across_lanes = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    for block in 0..blocks {
        let plane = |p: usize| _mm256_permutevar8x32_epi32(load(planes[p], block), across_lanes);
        let (a, b, c, d) = (plane(0), plane(1), plane(2), plane(3));
        let (first_ab, second_ab) = (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b));
        let (first_cd, second_cd) = (_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d));
        put(4 * block, _mm256_unpacklo_epi16(first_ab, first_cd));
        put(4 * block + 1, _mm256_unpackhi_epi16(first_ab, first_cd));
        put(4 * block + 2, _mm256_unpacklo_epi16(second_ab, second_cd));
        put(4 * block + 3, _mm256_unpackhi_epi16(second_ab, second_cd));
    }
    blocks * BLOCK
}
