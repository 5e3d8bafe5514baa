//! A Rice code for planes of exponents, laid out so that 64 bytes are coded at a time.
//!
//! Each byte is replaced by its rank among the 15 most likely; rank 15 says that the byte itself follows later.
//! The low `k` bits of a rank are stored as they are, and the rest in unary. Each bit position has a stream of its own,
//! so a block's share of a stream is one bit-extract or bit-deposit instruction. That costs about a tenth of a bit per
//! byte against Huffman coding, and is several times faster.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

use super::Use;
use super::planes::Layout;

const BLOCK: usize = 64;
const ESCAPE: usize = 15;
const MAX_STREAMS: usize = 8;
const BATCH: usize = 32;

/// Bit `j` of the rank of each byte in a block, for each `j`.
type Ranks = [u64; 4];

/// The code for one plane.
#[derive(Debug, Clone, Copy)]
pub(super) struct Code {
    /// How many low bits of a rank are stored as they are: 1 or 2.
    k: u8,
    /// The ranked bytes are the 15 from this one on.
    base: u8,
    /// Entry `i` is the rank of the byte `base + i`. The last entry is `ESCAPE`.
    ranks: [u8; 16],
}

const fn streams(k: usize) -> usize {
    k + (ESCAPE >> k)
}

impl Code {
    /// The best code for bytes with these counts, and the bits that it takes for all of them.
    pub fn fit(counts: &[u32; 256]) -> (Self, u64) {
        let base = (0..=256 - ESCAPE).max_by_key(|&base| counts[base..][..ESCAPE].iter().sum::<u32>()).unwrap_or(0);
        let mut by_count: [usize; ESCAPE] = std::array::from_fn(|i| i);
        by_count.sort_by_key(|&i| std::cmp::Reverse(counts[base + i]));
        let mut ranks = [ESCAPE as u8; 16];
        by_count.iter().enumerate().for_each(|(rank, &i)| ranks[i] = rank as u8);
        let bits = |k: usize| {
            let length = |byte: usize| match usize::from(ranks[byte.wrapping_sub(base).min(ESCAPE)]) {
                ESCAPE => streams(k) + 8,
                rank => streams(k).min(k + 1 + (rank >> k)),
            };
            (0..256).map(|byte| u64::from(counts[byte]) * length(byte) as u64).sum::<u64>()
        };
        let (bits, k) = (bits(1), 1).min((bits(2), 2));
        (Self { k, base: base as u8, ranks }, bits)
    }
}

/// Whether the Rice code is faster than zstd on this processor.
pub(super) fn is_fast() -> bool {
    #[cfg(target_arch = "x86_64")]
    return avx2::Avx2::detect().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a compressed plane is Rice-coded, rather than a zstd frame.
pub(super) fn is_rice(stored: &[u8]) -> bool {
    matches!(stored.first(), Some(1 | 2))
}

/// The steps that a processor may have instructions for.
trait Kernel: Copy {
    fn rank(self, code: &Code, block: &[u8; BLOCK]) -> Ranks;
    fn unrank(self, bytes_by_rank: &[u8; 16], ranks: Ranks, block: &mut [u8; BLOCK]);
    /// Packs the bits that `mask` picks into the low end.
    fn extract(self, bits: u64, mask: u64) -> u64;
    /// Spreads low bits over the places that `mask` picks.
    fn deposit(self, bits: u64, mask: u64) -> u64;

    /// Packs the bytes that `mask` picks into the start of `out`, and may change the rest of it.
    #[inline(always)]
    fn extract_bytes(self, block: &[u8; BLOCK], mask: u64, out: &mut [u8; BLOCK]) {
        set_bits(mask).zip(out).for_each(|(position, byte)| *byte = block[position]);
    }

    /// Spreads `bytes` over the places that `mask` picks, which are as many.
    #[inline(always)]
    fn deposit_bytes(self, bytes: &[u8], mask: u64, block: &mut [u8; BLOCK]) {
        set_bits(mask).zip(bytes).for_each(|(position, byte)| block[position] = *byte);
    }
}

#[derive(Clone, Copy)]
struct Portable;

fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}

impl Kernel for Portable {
    fn rank(self, code: &Code, block: &[u8; BLOCK]) -> Ranks {
        let ranks = block.map(|byte| code.ranks[usize::from(byte.wrapping_sub(code.base)).min(ESCAPE)]);
        std::array::from_fn(|j| ranks.iter().rfold(0, |bits, rank| bits << 1 | u64::from(rank >> j & 1)))
    }

    fn unrank(self, bytes_by_rank: &[u8; 16], ranks: Ranks, block: &mut [u8; BLOCK]) {
        *block = std::array::from_fn(|i| {
            bytes_by_rank[ranks.iter().rfold(0, |rank, bits| rank << 1 | bits >> i & 1) as usize]
        });
    }

    fn extract(self, bits: u64, mask: u64) -> u64 {
        set_bits(mask).enumerate().fold(0, |packed, (i, position)| packed | (bits >> position & 1) << i)
    }

    fn deposit(self, bits: u64, mask: u64) -> u64 {
        set_bits(mask).enumerate().fold(0, |spread, (i, position)| spread | (bits >> i & 1) << position)
    }
}

/// Scratch space for encoding.
#[derive(Default)]
pub(super) struct Encoder {
    words: Vec<[u8; 8]>,
    escaped: Vec<u8>,
}

impl Encoder {
    /// Replaces the contents of `out`.
    pub fn encode(&mut self, code: &Code, plane: &[u8], out: &mut Vec<u8>) {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = avx512::Avx512::detect() {
            return kernel.encode(self, code, plane, out);
        } else if let Some(kernel) = avx2::Avx2::detect() {
            return kernel.encode(self, code, plane, out);
        }
        self.encode_with(Portable, code, plane, out);
    }

    #[inline(always)]
    fn encode_with(&mut self, kernel: impl Kernel, code: &Code, plane: &[u8], out: &mut Vec<u8>) {
        let (blocks, tail) = plane.as_chunks();
        // The extra words also keep the streams from competing for the same lines of the processor's cache.
        let room = blocks.len() + 24;
        self.words.resize(self.words.len().max(MAX_STREAMS * room), [0; 8]);
        self.escaped.resize(self.escaped.len().max(plane.len() + BLOCK), 0);
        let (lengths, escapes) = match code.k {
            1 => self.fill_streams::<1>(kernel, code, blocks, room),
            _ => self.fill_streams::<2>(kernel, code, blocks, room),
        };
        let lengths = lengths[..streams(code.k.into())].iter().map(|bits| bits.div_ceil(64));

        out.clear();
        out.resize(1 + ESCAPE, code.k);
        (0..ESCAPE).for_each(|i| out[1 + usize::from(code.ranks[i])] = code.base + i as u8);
        out.extend(lengths.clone().flat_map(|words| (words as u32).to_le_bytes()));
        for (stream, words) in self.words.chunks(room).zip(lengths) {
            out.extend_from_slice(stream[..words].as_flattened());
        }
        out.extend_from_slice(&self.escaped[..escapes]);
        out.extend_from_slice(tail);
    }

    /// Returns the length of each stream in bits, and the number of escaped bytes.
    ///
    /// It packs one stream at a time for a batch of blocks, since all at once would not fit in the registers.
    #[inline(always)]
    fn fill_streams<const K: usize>(
        &mut self,
        kernel: impl Kernel,
        code: &Code,
        blocks: &[[u8; BLOCK]],
        room: usize,
    ) -> ([usize; MAX_STREAMS], usize) {
        let (mut lengths, mut escapes) = ([0; MAX_STREAMS], 0);
        let mut unfinished = [0; MAX_STREAMS];
        let mut bits = [[0; BATCH]; MAX_STREAMS];
        for batch in blocks.chunks(BATCH) {
            let mut ranks = [[0; BATCH]; 4];
            for (number, block) in (0..BATCH).zip(batch) {
                let own = kernel.rank(code, block);
                (0..4).for_each(|j| ranks[j][number] = own[j]);
                let escaped = own[0] & own[1] & own[2] & own[3];
                if let Some(out) = self.escaped[escapes..].first_chunk_mut() {
                    kernel.extract_bytes(block, escaped, out);
                }
                escapes += escaped.count_ones() as usize;
            }
            for number in 0..BATCH {
                let own = [ranks[0][number], ranks[1][number], ranks[2][number], ranks[3][number]];
                for (stream, bits) in bits[..streams(K)].iter_mut().enumerate() {
                    bits[number] = if stream < K { own[stream] } else { at_least(&own[K..], stream + 1 - K) };
                }
            }
            for (stream, words) in self.words.chunks_mut(room).take(streams(K)).enumerate() {
                let (mut length, mut word) = (lengths[stream], unfinished[stream]);
                if stream <= K {
                    let own = &bits[stream][..batch.len()];
                    words[length / 64..].iter_mut().zip(own).for_each(|(word, bits)| *word = bits.to_le_bytes());
                    length += 64 * batch.len();
                } else {
                    for (&own, &active) in bits[stream].iter().zip(&bits[stream - 1]).take(batch.len()) {
                        let (packed, shift, count) = (kernel.extract(own, active), length % 64, active.count_ones());
                        word |= packed << shift;
                        words[length / 64] = word.to_le_bytes();
                        let is_full = shift + count as usize >= 64;
                        word = std::hint::select_unpredictable(is_full, packed >> 1 >> (63 - shift), word);
                        length += count as usize;
                    }
                    words[length / 64] = word.to_le_bytes();
                }
                (lengths[stream], unfinished[stream]) = (length, word);
            }
        }
        (lengths, escapes)
    }
}

/// A mask of those among 64 numbers that are at least `least`. `bits[j]` holds bit `j` of each number.
#[inline(always)]
fn at_least(bits: &[u64], least: usize) -> u64 {
    bits.iter().enumerate().fold(u64::MAX, |mask, (j, bit)| if least >> j & 1 == 1 { bit & mask } else { bit | mask })
}

/// Fills `plane`. Returns `None` unless `stored` is the code of exactly that many bytes.
pub(super) fn decode(stored: &[u8], plane: &mut [u8]) -> Option<()> {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = avx512::Avx512::detect() {
        return kernel.decode(stored, plane);
    } else if let Some(kernel) = avx2::Avx2::detect() {
        return kernel.decode(stored, plane);
    }
    decode_with(Portable, stored, plane)
}

/// Whether [`decode_and_merge`] is possible for planes of `count` bytes.
pub(super) fn can_merge(layout: Layout, count: usize) -> bool {
    is_fast() && matches!(layout.width, 2 | 4) && count.is_multiple_of(BLOCK)
}

/// Decodes the last plane, and merges it with the `lower` ones into `raw` as it goes.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn decode_and_merge(
    stored: &[u8],
    layout: Layout,
    lower: &[&[u8]],
    raw: &mut [u8],
    when: Use,
) -> Option<()> {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = avx512::Avx512::detect() {
        return kernel.decode_and_merge(stored, layout, lower, raw, when);
    } else if let Some(kernel) = avx2::Avx2::detect() {
        return kernel.decode_and_merge(stored, layout, lower, raw, when);
    }
    None
}

/// Takes the blocks of a plane as they are decoded.
trait Sink {
    fn put(&mut self, number: usize, block: &[u8; BLOCK]);
}

impl Sink for &mut [[u8; BLOCK]] {
    #[inline(always)]
    fn put(&mut self, number: usize, block: &[u8; BLOCK]) {
        self[number] = *block;
    }
}

#[inline(always)]
fn decode_with(kernel: impl Kernel, stored: &[u8], plane: &mut [u8]) -> Option<()> {
    let (blocks, tail) = plane.as_chunks_mut();
    let rest = decode_blocks(kernel, stored, blocks.len(), blocks)?;
    (rest.len() == tail.len()).then(|| tail.copy_from_slice(rest))
}

/// Returns the stored bytes that follow the blocks.
#[inline(always)]
fn decode_blocks(kernel: impl Kernel, stored: &[u8], blocks: usize, sink: impl Sink) -> Option<&[u8]> {
    match stored.split_first()? {
        (1, rest) => decode_streams::<1>(kernel, rest, blocks, sink),
        (2, rest) => decode_streams::<2>(kernel, rest, blocks, sink),
        _ => None,
    }
}

#[inline(always)]
fn decode_streams<const K: usize>(
    kernel: impl Kernel,
    stored: &[u8],
    blocks: usize,
    mut sink: impl Sink,
) -> Option<&[u8]> {
    let (ranked, rest) = stored.split_first_chunk::<ESCAPE>()?;
    let bytes_by_rank = std::array::from_fn(|rank| ranked[rank % ESCAPE]);
    let (lengths, body) = rest.split_at_checked(4 * streams(K))?;
    // In words. Each stream ends where the next begins.
    let mut starts = [0usize; MAX_STREAMS + 1];
    for (stream, length) in lengths.as_chunks().0.iter().enumerate() {
        starts[stream + 1] = starts[stream].checked_add(u32::from_le_bytes(*length) as usize)?;
    }
    let (words, mut escaped) = body.split_at_checked(starts[streams(K)].checked_mul(8)?)?;
    if (0..=K).any(|stream| starts[stream + 1] - starts[stream] != blocks) {
        return None;
    }
    let whole = |stream: usize| &words.as_chunks().0[starts[stream]..][..blocks];
    let (first, second, third) = (whole(0), whole(1), whole(K));

    let mut positions: [usize; MAX_STREAMS] = std::array::from_fn(|stream| 64 * starts[stream]);
    for number in 0..blocks {
        let mut active = u64::from_le_bytes(third[number]);
        let mut ranks = [u64::from_le_bytes(first[number]), u64::from_le_bytes(second[number]), 0, 0];
        ranks[K] = active;
        for (stream, position) in (K + 1..).zip(&mut positions[K + 1..streams(K)]) {
            let count = active.count_ones() as usize;
            active = kernel.deposit(bits_at(words, *position, count), active);
            *position += count;
            // Counting up to n flips every bit of the count up to the lowest one that is set in n.
            (0..=(stream + 1 - K).trailing_zeros() as usize).for_each(|j| ranks[K + j] ^= active);
        }
        let (mut block, escapes) = ([0; BLOCK], ranks[0] & ranks[1] & ranks[2] & ranks[3]);
        kernel.unrank(&bytes_by_rank, ranks, &mut block);
        kernel.deposit_bytes(escaped.split_off(..escapes.count_ones() as usize)?, escapes, &mut block);
        sink.put(number, &block);
    }
    (K + 1..streams(K)).all(|stream| positions[stream].div_ceil(64) == starts[stream + 1]).then_some(escaped)
}

/// At least `count` bits from `position` on. Those past the end are 0.
#[inline(always)]
fn bits_at(bytes: &[u8], position: usize, count: usize) -> u64 {
    #[cold]
    fn from_nine_bytes(bytes: &[u8], position: usize) -> u64 {
        let nine = bytes.iter().skip(position / 8).take(9);
        (nine.rfold(0, |bits, &byte| bits << 8 | u128::from(byte)) >> (position % 8)) as u64
    }
    match bytes.get(position / 8..position / 8 + 8).and_then(<[u8]>::first_chunk) {
        Some(word) if count <= 57 => u64::from_le_bytes(*word) >> (position % 8),
        _ => from_nine_bytes(bytes, position),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn planes() -> impl Strategy<Value = Vec<u8>> {
        let around = |(centre, spread): (u8, u8)| {
            let likely = (0..=spread, 0..=spread).prop_map(move |(a, b)| centre.wrapping_add(a).wrapping_sub(b));
            prop::collection::vec(prop_oneof![20 => likely, 1 => any::<u8>()], 0..5000)
        };
        (any::<u8>(), 0u8..12).prop_flat_map(around)
    }

    fn encode_both_ways(plane: &[u8]) -> (Vec<u8>, Vec<u8>, u64) {
        let mut counts = [0; 256];
        plane.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        let (code, bits) = Code::fit(&counts);
        let (mut encoder, mut fast, mut portable) = (Encoder::default(), Vec::new(), Vec::new());
        encoder.encode(&code, &[0xff; 2000], &mut fast);
        encoder.encode(&code, plane, &mut fast);
        encoder.encode_with(Portable, &code, plane, &mut portable);
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = avx2::Avx2::detect() {
            let (mut stored, mut back) = (Vec::new(), vec![1; plane.len()]);
            kernel.encode(&mut encoder, &code, plane, &mut stored);
            assert!(stored == portable && kernel.decode(&stored, &mut back).is_some() && back == plane);
        }
        (fast, portable, bits)
    }

    proptest! {
        #[test]
        fn the_fast_path_agrees_with_the_portable_one(plane in planes()) {
            let (fast, portable, bits) = encode_both_ways(&plane);
            prop_assert_eq!(&fast, &portable);
            prop_assert!(fast.len() as u64 <= bits / 8 + 200);
            let (mut first, mut second) = (vec![7; plane.len()], vec![9; plane.len()]);
            prop_assert!(decode(&fast, &mut first).and(decode_with(Portable, &fast, &mut second)).is_some());
            prop_assert_eq!((&first, &second), (&plane, &plane));
        }

        #[test]
        fn a_code_that_fits_badly_is_still_right(plane in planes(), usual: u8, k in 1u8..3) {
            let mut counts = [0; 256];
            counts[usize::from(usual)] = 1;
            let (code, mut stored, mut back) = (Code { k, ..Code::fit(&counts).0 }, Vec::new(), vec![0; plane.len()]);
            Encoder::default().encode(&code, &plane, &mut stored);
            prop_assert!(decode(&stored, &mut back).is_some() && back == plane);
        }

        #[test]
        fn merging_while_decoding_gives_the_same_elements(
            plane in planes(),
            width in prop::sample::select(&[2u8, 4][..]),
            rotate: bool,
            skew in 0usize..33,
        ) {
            let (layout, plane) = (Layout { width, rotate }, &plane[..plane.len() / BLOCK * BLOCK]);
            let lower: Vec<Vec<u8>> = (1..width).map(|p| (0..plane.len()).map(|i| i as u8 ^ p << 5).collect()).collect();
            let planes: Vec<&[u8]> = lower.iter().map(Vec::as_slice).chain([plane]).collect();
            let mut expected = vec![0; plane.len() * planes.len()];
            super::super::planes::merge_portable(layout, &planes, &mut expected, 0);
            if can_merge(layout, plane.len()) {
                let (mut raw, (stored, ..)) = (vec![0; skew + expected.len()], encode_both_ways(plane));
                let (lower, raw) = (&planes[..lower.len()], &mut raw[skew..]);
                prop_assert!(decode_and_merge(&stored, layout, lower, raw, Use::Later).is_some() && raw == expected);
                prop_assert!(decode_and_merge(&[&stored[..], &[0]].concat(), layout, lower, raw, Use::Later).is_none());
            }
        }

        #[test]
        fn both_paths_take_a_mangled_plane_alike(plane in planes(), position: prop::sample::Index, byte: u8, cut in 0usize..3) {
            let (mut stored, ..) = encode_both_ways(&plane);
            *position.get_mut(&mut stored) = byte;
            stored.truncate(stored.len() - cut);
            let (mut first, mut second) = (vec![0; plane.len()], vec![0; plane.len()]);
            prop_assert_eq!(decode(&stored, &mut first), decode_with(Portable, &stored, &mut second));
            prop_assert_eq!(first, second);
        }
    }
}
