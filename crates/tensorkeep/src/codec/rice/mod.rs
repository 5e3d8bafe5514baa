//! A Rice code for planes of exponents, laid out so that 64 bytes are coded at a time.
//!
//! Each byte is replaced by its rank among the 15 most likely; rank 15 says that the byte itself follows later.
//! The low `k` bits of a rank are stored as they are, and the rest in unary. Each bit position has a stream of its own,
//! so a block's share of a stream is one bit-extract or bit-deposit instruction. That costs about a tenth of a bit per
//! byte against Huffman coding, and is several times faster.

#[cfg(target_arch = "x86_64")]
mod avx2;

const BLOCK: usize = 64;
const ESCAPE: usize = 15;
const MAX_STREAMS: usize = 8;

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
    words: Vec<u64>,
    escaped: Vec<u8>,
}

impl Encoder {
    /// Replaces the contents of `out`.
    pub fn encode(&mut self, code: &Code, plane: &[u8], out: &mut Vec<u8>) {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = avx2::Avx2::detect() {
            return kernel.encode(self, code, plane, out);
        }
        self.encode_with(Portable, code, plane, out);
    }

    #[inline(always)]
    fn encode_with(&mut self, kernel: impl Kernel, code: &Code, plane: &[u8], out: &mut Vec<u8>) {
        let (blocks, tail) = plane.as_chunks();
        let room = blocks.len() + 2;
        self.words.resize(MAX_STREAMS * room, 0);
        self.escaped.clear();
        let lengths = match code.k {
            1 => self.fill_streams::<1>(kernel, code, blocks, room),
            _ => self.fill_streams::<2>(kernel, code, blocks, room),
        };
        let lengths = lengths[..streams(code.k.into())].iter().map(|bits| bits.div_ceil(64));

        out.clear();
        out.resize(1 + ESCAPE, code.k);
        (0..ESCAPE).for_each(|i| out[1 + usize::from(code.ranks[i])] = code.base + i as u8);
        out.extend(lengths.clone().flat_map(|words| (words as u32).to_le_bytes()));
        for (stream, words) in self.words.chunks(room).zip(lengths) {
            out.extend(stream[..words].iter().flat_map(|word| word.to_le_bytes()));
        }
        out.extend_from_slice(&self.escaped);
        out.extend_from_slice(tail);
    }

    /// Returns the length of each stream in bits.
    #[inline(always)]
    fn fill_streams<const K: usize>(
        &mut self,
        kernel: impl Kernel,
        code: &Code,
        blocks: &[[u8; BLOCK]],
        room: usize,
    ) -> [usize; MAX_STREAMS] {
        let mut lengths = [0; MAX_STREAMS];
        let words = &mut self.words[..];
        (0..MAX_STREAMS).for_each(|stream| words[stream * room] = 0);
        for (number, block) in blocks.iter().enumerate() {
            let ranks = kernel.rank(code, block);
            let mut active = u64::MAX;
            for (stream, length) in lengths[..streams(K)].iter_mut().enumerate() {
                let bits = if stream < K { ranks[stream] } else { at_least(&ranks[K..], stream + 1 - K) };
                if stream <= K {
                    words[stream * room + number] = bits;
                } else {
                    let (word, shift, packed) =
                        (stream * room + *length / 64, *length % 64, kernel.extract(bits, active));
                    words[word + 1] = packed >> 1 >> (63 - shift);
                    words[word] |= packed << shift;
                }
                *length += active.count_ones() as usize;
                active = if stream < K { active } else { bits };
            }
            set_bits(ranks[0] & ranks[1] & ranks[2] & ranks[3]).for_each(|position| self.escaped.push(block[position]));
        }
        lengths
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
    if let Some(kernel) = avx2::Avx2::detect() {
        return kernel.decode(stored, plane);
    }
    decode_with(Portable, stored, plane)
}

#[inline(always)]
fn decode_with(kernel: impl Kernel, stored: &[u8], plane: &mut [u8]) -> Option<()> {
    match stored.split_first()? {
        (1, rest) => decode_streams::<1>(kernel, rest, plane),
        (2, rest) => decode_streams::<2>(kernel, rest, plane),
        _ => None,
    }
}

#[inline(always)]
fn decode_streams<const K: usize>(kernel: impl Kernel, stored: &[u8], plane: &mut [u8]) -> Option<()> {
    let (ranked, rest) = stored.split_first_chunk::<ESCAPE>()?;
    let bytes_by_rank = std::array::from_fn(|rank| ranked[rank % ESCAPE]);
    let (lengths, mut rest) = rest.split_at_checked(4 * streams(K))?;
    let mut words: [&[[u8; 8]]; MAX_STREAMS] = [&[]; MAX_STREAMS];
    for (stream, length) in words.iter_mut().zip(lengths.as_chunks().0) {
        let bytes;
        (bytes, rest) = rest.split_at_checked((u32::from_le_bytes(*length) as usize).checked_mul(8)?)?;
        *stream = bytes.as_chunks().0;
    }
    let word = |stream: usize, index: usize| words[stream].get(index).map_or(0, |word| u64::from_le_bytes(*word));

    let (blocks, tail) = plane.as_chunks_mut();
    let (mut positions, mut escaped) = ([0; MAX_STREAMS], rest.iter());
    for (number, block) in blocks.iter_mut().enumerate() {
        let (mut ranks, mut active) = ([0; 4], u64::MAX);
        for (stream, position) in positions[..streams(K)].iter_mut().enumerate() {
            let (index, shift) = (*position / 64, *position % 64);
            *position += active.count_ones() as usize;
            let bits = match stream <= K {
                true => word(stream, number),
                false => {
                    kernel.deposit(word(stream, index) >> shift | word(stream, index + 1) << 1 << (63 - shift), active)
                }
            };
            if stream < K {
                ranks[stream] = bits;
            } else {
                // Counting up to n flips every bit of the count up to the lowest one that is set in n.
                (0..=(stream + 1 - K).trailing_zeros() as usize).for_each(|j| ranks[K + j] ^= bits);
                active = bits;
            }
        }
        kernel.unrank(&bytes_by_rank, ranks, block);
        for position in set_bits(ranks[0] & ranks[1] & ranks[2] & ranks[3]) {
            block[position] = *escaped.next()?;
        }
    }
    let is_whole = positions.iter().zip(words).all(|(bits, words)| bits.div_ceil(64) == words.len());
    (is_whole && escaped.len() == tail.len()).then(|| tail.copy_from_slice(escaped.as_slice()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn planes() -> impl Strategy<Value = Vec<u8>> {
        let around = |(centre, spread): (u8, u8)| {
            let likely = (0..=spread, 0..=spread).prop_map(move |(a, b)| centre.wrapping_add(a).wrapping_sub(b));
            prop::collection::vec(prop_oneof![20 => likely, 1 => any::<u8>()], 0..1500)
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
