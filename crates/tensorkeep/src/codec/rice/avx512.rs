//! The Rice code's steps with AVX-512, in which a block is one vector and a bit of each rank is one mask.

use std::arch::x86_64::*;

use super::avx2::{Avx2, entry_points};
use super::{BLOCK, Code, ESCAPE, Kernel, Ranks};

/// Proof that the processor has these instructions. Those with VBMI2 are also the ones that wide vectors hardly slow down.
#[derive(Clone, Copy)]
pub(super) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        Avx2::detect().filter(|_| has_all && is_x86_feature_detected!("avx512vbmi2")).map(Self)
    }

    entry_points!("avx2,bmi1,bmi2,popcnt,avx512f,avx512bw,avx512vbmi2");

    #[inline(always)]
    fn load(self, block: &[u8; BLOCK]) -> __m512i {
        // SAFETY: `self` exists only where the processor has AVX-512. The array holds 64 bytes, in any alignment.
        unsafe { _mm512_loadu_si512(block.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, block: &mut [u8; BLOCK], vector: __m512i) {
        // SAFETY: as above.
        unsafe { _mm512_storeu_si512(block.as_mut_ptr().cast(), vector) }
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], positions: __m512i) -> __m512i {
        // SAFETY: `self` exists only where the processor has AVX-512. The array holds 16 bytes, in any alignment.
        unsafe { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), positions) }
    }
}

impl Kernel for Avx512 {
    #[inline(always)]
    fn rank(self, code: &Code, block: &[u8; BLOCK]) -> Ranks {
        // SAFETY: `self` exists only where the processor has AVX-512.
        unsafe {
            let above_base = _mm512_sub_epi8(self.load(block), _mm512_set1_epi8(code.base as i8));
            let ranks = self.look_up(&code.ranks, _mm512_min_epu8(above_base, _mm512_set1_epi8(ESCAPE as i8)));
            let mut bits = [0; 4];
            for (j, bits) in bits.iter_mut().enumerate() {
                *bits = _mm512_test_epi8_mask(ranks, _mm512_set1_epi8(1 << j));
            }
            bits
        }
    }

    #[inline(always)]
    fn unrank(self, bytes_by_rank: &[u8; 16], ranks: Ranks, block: &mut [u8; BLOCK]) {
        // SAFETY: as above.
        unsafe {
            let mut rank = _mm512_setzero_si512();
            for (j, bits) in ranks.into_iter().enumerate() {
                rank = _mm512_mask_add_epi8(rank, bits, rank, _mm512_set1_epi8(1 << j));
            }
            self.store(block, self.look_up(bytes_by_rank, rank));
        }
    }

    #[inline(always)]
    fn extract(self, bits: u64, mask: u64) -> u64 {
        self.0.extract(bits, mask)
    }

    #[inline(always)]
    fn deposit(self, bits: u64, mask: u64) -> u64 {
        self.0.deposit(bits, mask)
    }

    #[inline(always)]
    fn extract_bytes(self, block: &[u8; BLOCK], mask: u64, out: &mut [u8; BLOCK]) {
        // SAFETY: `self` exists only where the processor has VBMI2.
        self.store(out, unsafe { _mm512_mask_compress_epi8(self.load(block), mask, self.load(block)) });
    }

    #[inline(always)]
    fn deposit_bytes(self, bytes: &[u8], mask: u64, block: &mut [u8; BLOCK]) {
        // SAFETY: `self` exists only where the processor has VBMI2 and BMI2. The load touches only the bytes that its
        // mask picks, which are at most as many as the slice has.
        let filled = unsafe {
            let first = _bzhi_u64(u64::MAX, bytes.len().min(BLOCK) as u32);
            _mm512_mask_expand_epi8(self.load(block), mask, _mm512_maskz_loadu_epi8(first, bytes.as_ptr().cast()))
        };
        self.store(block, filled);
    }
}
