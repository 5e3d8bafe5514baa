//! The Rice code's steps with AVX2 and BMI2.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::{BLOCK, Code, ESCAPE, Kernel, Ranks, Sink};
use crate::codec::avx2::{Merger, load, store};

/// The kernel must exist only where the processor has the `features`, among them AVX2.
macro_rules! entry_points {
    ($features:literal) => {
        pub fn encode(self, encoder: &mut super::Encoder, code: &Code, plane: &[u8], out: &mut Vec<u8>) {
            #[target_feature(enable = $features)]
            fn tuned(kernel: impl Kernel, encoder: &mut super::Encoder, code: &Code, plane: &[u8], out: &mut Vec<u8>) {
                encoder.encode_with(kernel, code, plane, out);
            }
            // SAFETY: `self` exists only where `detect` found these features.
            unsafe { tuned(self, encoder, code, plane, out) }
        }

        pub fn decode(self, stored: &[u8], plane: &mut [u8]) -> Option<()> {
            #[target_feature(enable = $features)]
            fn tuned(kernel: impl Kernel, stored: &[u8], plane: &mut [u8]) -> Option<()> {
                super::decode_with(kernel, stored, plane)
            }
            // SAFETY: as above.
            unsafe { tuned(self, stored, plane) }
        }

        pub fn decode_and_merge(
            self,
            stored: &[u8],
            layout: super::Layout,
            lower: &[&[u8]],
            raw: &mut [u8],
            when: super::Use,
        ) -> Option<()> {
            use $crate::codec::avx2::Merger;

            #[target_feature(enable = $features)]
            fn tuned(kernel: impl Kernel, stored: &[u8], blocks: usize, sink: impl super::Sink) -> Option<()> {
                super::decode_blocks(kernel, stored, blocks, sink)?.is_empty().then_some(())
            }
            let (blocks, proof) = (raw.len() / usize::from(layout.width) / BLOCK, Avx2::detect()?);
            // SAFETY: as above.
            unsafe {
                match layout.width {
                    2 => tuned(self, stored, blocks, (proof, Merger::<2>::new(layout.rotate, lower, raw, when))),
                    4 => tuned(self, stored, blocks, (proof, Merger::<4>::new(layout.rotate, lower, raw, when))),
                    _ => None,
                }
            }
        }
    };
}
pub(super) use entry_points;

/// Proof that the processor has these instructions.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        static USABLE: LazyLock<bool> = LazyLock::new(|| {
            let has_all = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2");
            has_all && is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("popcnt") && !has_slow_bmi2()
        });
        USABLE.then_some(Self(()))
    }

    entry_points!("avx2,bmi1,bmi2,popcnt");
}

impl<const WIDTH: usize> Sink for (Avx2, Merger<'_, WIDTH>) {
    #[inline(always)]
    fn put(&mut self, number: usize, block: &[u8; BLOCK]) {
        // SAFETY: an `Avx2` exists only where the processor has AVX2.
        unsafe { self.1.put(number, block) }
    }
}

/// AMD's processors before Zen 3, which are families 0x15 to 0x18, take hundreds of cycles to extract or deposit bits.
fn has_slow_bmi2() -> bool {
    #[allow(unused_unsafe, reason = "older compilers call this unsafe")]
    // SAFETY: every x86-64 processor has the instruction and this leaf.
    let signature = unsafe { __cpuid(1) }.eax;
    signature >> 8 & 0xf == 0xf && (0x15..=0x18).contains(&(0xf + (signature >> 20 & 0xff)))
}

impl Kernel for Avx2 {
    #[inline(always)]
    fn rank(self, code: &Code, block: &[u8; BLOCK]) -> Ranks {
        // SAFETY: `self` exists only where the processor has AVX2.
        unsafe { rank(code, block) }
    }

    #[inline(always)]
    fn unrank(self, bytes_by_rank: &[u8; 16], ranks: Ranks, block: &mut [u8; BLOCK]) {
        // SAFETY: as above.
        unsafe { unrank(bytes_by_rank, ranks, block) }
    }

    #[inline(always)]
    fn extract(self, bits: u64, mask: u64) -> u64 {
        // SAFETY: `self` exists only where the processor has BMI2.
        unsafe { _pext_u64(bits, mask) }
    }

    #[inline(always)]
    fn deposit(self, bits: u64, mask: u64) -> u64 {
        // SAFETY: as above.
        unsafe { _pdep_u64(bits, mask) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn table(entries: &[u8; 16]) -> __m256i {
    // SAFETY: the array holds 16 bytes, and this load needs no alignment.
    _mm256_broadcastsi128_si256(unsafe { _mm_loadu_si128(entries.as_ptr().cast()) })
}

#[inline]
#[target_feature(enable = "avx2")]
fn rank(code: &Code, block: &[u8; BLOCK]) -> Ranks {
    let half = |half| {
        let above_base = _mm256_sub_epi8(load(block, half), _mm256_set1_epi8(code.base as i8));
        _mm256_shuffle_epi8(table(&code.ranks), _mm256_min_epu8(above_base, _mm256_set1_epi8(ESCAPE as i8)))
    };
    let (low, high) = (half(0), half(1));
    let bit = |j: i32| {
        let signs = |ranks| u64::from(_mm256_movemask_epi8(_mm256_sll_epi16(ranks, _mm_cvtsi32_si128(7 - j))) as u32);
        signs(low) | signs(high) << 32
    };
    [bit(0), bit(1), bit(2), bit(3)]
}

#[inline]
#[target_feature(enable = "avx2")]
fn unrank(bytes_by_rank: &[u8; 16], ranks: Ranks, block: &mut [u8; BLOCK]) {
    const EACH: i64 = 0x0101_0101_0101_0101;
    let own_bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
    for half in 0..2 {
        // Byte i gets the byte of the mask that holds bit i, and then looks for that bit in it.
        let first = 4 * half as i64 * EACH;
        let own_byte = _mm256_setr_epi64x(first, first + EACH, first + 2 * EACH, first + 3 * EACH);
        let mut rank = _mm256_setzero_si256();
        for bits in ranks.into_iter().rev() {
            let spread = _mm256_and_si256(_mm256_shuffle_epi8(_mm256_set1_epi64x(bits as i64), own_byte), own_bit);
            rank = _mm256_sub_epi8(_mm256_add_epi8(rank, rank), _mm256_cmpeq_epi8(spread, own_bit));
        }
        store(block, half, _mm256_shuffle_epi8(table(bytes_by_rank), rank));
    }
}
