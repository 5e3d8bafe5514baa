//! AVX2 versions of the plane loops, for 16- and 32-bit elements.
//!
//! Each works in blocks of 32 elements, and returns how many elements it processed. Without AVX2 that is 0.

use std::arch::x86_64::*;

use super::Use;
use super::planes::Layout;

const BLOCK: usize = 32;

pub(super) fn split(layout: Layout, raw: &[u8], planes: &mut [u8]) -> usize {
    if !is_x86_feature_detected!("avx2") {
        return 0;
    }
    match layout.width {
        // SAFETY: the processor has AVX2, which is all that these functions require.
        2 => unsafe { split_16(layout.rotate.into(), raw, planes) },
        // SAFETY: as above.
        4 => unsafe { split_32(layout.rotate.into(), raw, planes) },
        _ => 0,
    }
}

pub(super) fn merge(layout: Layout, planes: &[&[u8]], raw: &mut [u8], when: Use) -> usize {
    // SAFETY: the processor has AVX2, which is all that this function requires.
    if is_x86_feature_detected!("avx2") { unsafe { merge_elements(layout.rotate, planes, raw, when) } } else { 0 }
}

/// Merges the planes of zigzagged differences, and adds them to `base`.
pub(super) fn merge_onto(planes: &[&[u8]], base: &[u8], raw: &mut [u8], when: Use) -> usize {
    // SAFETY: the processor has AVX2, which is all that this function requires.
    if is_x86_feature_detected!("avx2") { unsafe { merge_differences(planes, base, raw, when) } } else { 0 }
}

#[target_feature(enable = "avx2")]
fn merge_elements(rotate: bool, planes: &[&[u8]], raw: &mut [u8], when: Use) -> usize {
    let bits = i32::from(rotate);
    merge_with(planes, raw, when, |_, v| rotate_16(v, 16 - bits), |_, v| rotate_32(v, 32 - bits))
}

/// Merges elements of `WIDTH` bytes while their last plane is being decoded, so that decoding hides the wait for memory.
pub(super) struct Merger<'a, const WIDTH: usize> {
    lower: &'a [&'a [u8]],
    bits: i32,
    output: Output<'a>,
}

impl<'a, const WIDTH: usize> Merger<'a, WIDTH> {
    pub fn new(rotate: bool, lower: &'a [&'a [u8]], raw: &'a mut [u8], when: Use) -> Self {
        Self { lower, bits: 8 * WIDTH as i32 - i32::from(rotate), output: Output::new(raw, when) }
    }

    /// Takes the last plane's bytes of two blocks.
    ///
    /// # Safety
    /// The processor must have AVX2.
    #[inline(always)]
    pub unsafe fn put(&mut self, pair: usize, last: &[u8; 2 * BLOCK]) {
        for half in 0..2 {
            let block = 2 * pair + half;
            // SAFETY: the caller vouches for AVX2.
            unsafe {
                let (first, last) = (load(self.lower[0], block), load(last, half));
                if WIDTH == 2 {
                    for (part, vector) in interleave_16([first, last]).into_iter().enumerate() {
                        self.output.put(2 * block + part, rotate_16(vector, self.bits));
                    }
                } else {
                    let planes = [first, load(self.lower[1], block), load(self.lower[2], block), last];
                    for (part, vector) in interleave_32(planes).into_iter().enumerate() {
                        self.output.put(4 * block + part, rotate_32(vector, self.bits));
                    }
                }
            }
        }
    }
}

/// Memory that is written one block at a time, past the processor's cache if that is wanted and possible.
struct Output<'a> {
    bytes: &'a mut [u8],
    streams: bool,
}

impl<'a> Output<'a> {
    fn new(bytes: &'a mut [u8], when: Use) -> Self {
        Self { streams: when == Use::Later && bytes.as_ptr().addr().is_multiple_of(BLOCK), bytes }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn put(&mut self, block: usize, vector: __m256i) {
        let bytes = &mut self.bytes[block * BLOCK..][..BLOCK];
        if self.streams {
            // SAFETY: the slice holds 32 bytes and is aligned to them. Nothing reads it before the fence in `drop`.
            unsafe { _mm256_stream_si256(bytes.as_mut_ptr().cast(), vector) }
        } else {
            store(bytes, 0, vector)
        }
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        // SAFETY: every x86-64 processor has this instruction.
        unsafe { _mm_sfence() }
    }
}

/// Copies whole blocks, and returns how many bytes those have.
pub(super) fn copy(from: &[u8], to: &mut [u8]) -> usize {
    #[target_feature(enable = "avx2")]
    fn copy_blocks(from: &[u8], mut to: Output) -> usize {
        (0..from.len() / BLOCK).for_each(|block| to.put(block, load(from, block)));
        from.len() / BLOCK * BLOCK
    }
    // SAFETY: the processor has AVX2, which is all that this function requires.
    if is_x86_feature_detected!("avx2") { unsafe { copy_blocks(from, Output::new(to, Use::Later)) } } else { 0 }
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
    let mut output = Output::new(raw, when);
    match *planes {
        [low, high] => (0..blocks).for_each(|block| {
            for (part, vector) in (2 * block..).zip(interleave_16([load(low, block), load(high, block)])) {
                output.put(part, narrow(part, vector));
            }
        }),
        [a, b, c, d] => (0..blocks).for_each(|block| {
            let planes = [load(a, block), load(b, block), load(c, block), load(d, block)];
            for (part, vector) in (4 * block..).zip(interleave_32(planes)) {
                output.put(part, wide(part, vector));
            }
        }),
        _ => return 0,
    }
    blocks * BLOCK
}

/// Rotates each element to the left.
#[inline]
#[target_feature(enable = "avx2")]
fn rotate_16(v: __m256i, bits: i32) -> __m256i {
    _mm256_or_si256(_mm256_sll_epi16(v, _mm_cvtsi32_si128(bits)), _mm256_srl_epi16(v, _mm_cvtsi32_si128(16 - bits)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn rotate_32(v: __m256i, bits: i32) -> __m256i {
    _mm256_or_si256(_mm256_sllv_epi32(v, _mm256_set1_epi32(bits)), _mm256_srlv_epi32(v, _mm256_set1_epi32(32 - bits)))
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
fn split_16(bits: i32, raw: &[u8], planes: &mut [u8]) -> usize {
    let count = raw.len() / 2;
    let by_plane = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    for block in 0..count / BLOCK {
        // Each vector becomes 16 low bytes, then 16 high bytes.
        let sort = |i| {
            let rotated = rotate_16(load(raw, 2 * block + i), bits);
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(rotated, by_plane))
        };
        let (a, b) = (sort(0), sort(1));
        store(planes, block, _mm256_permute2x128_si256::<0x20>(a, b));
        store(&mut planes[count..], block, _mm256_permute2x128_si256::<0x31>(a, b));
    }
    count / BLOCK * BLOCK
}

#[target_feature(enable = "avx2")]
fn split_32(bits: i32, raw: &[u8], planes: &mut [u8]) -> usize {
    let count = raw.len() / 4;
    let by_plane = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    let across_lanes = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for block in 0..count / BLOCK {
        // Each vector becomes 8 bytes of each plane; the four vectors are then transposed.
        let sort = |i| {
            let rotated = rotate_32(load(raw, 4 * block + i), bits);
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

#[inline]
#[target_feature(enable = "avx2")]
fn interleave_16([low, high]: [__m256i; 2]) -> [__m256i; 2] {
    // Unpacking stays within 128-bit lanes, so the inputs are first put in the order that undoes that.
    let (low, high) = (_mm256_permute4x64_epi64::<0b11_01_10_00>(low), _mm256_permute4x64_epi64::<0b11_01_10_00>(high));
    [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
}

#[inline]
#[target_feature(enable = "avx2")]
fn interleave_32([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let sort = |plane| _mm256_permutevar8x32_epi32(plane, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    let (a, b, c, d) = (sort(a), sort(b), sort(c), sort(d));
    let (first_ab, second_ab) = (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b));
    let (first_cd, second_cd) = (_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d));
    [
        _mm256_unpacklo_epi16(first_ab, first_cd),
        _mm256_unpackhi_epi16(first_ab, first_cd),
        _mm256_unpacklo_epi16(second_ab, second_cd),
        _mm256_unpackhi_epi16(second_ab, second_cd),
    ]
}
