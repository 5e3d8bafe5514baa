//! Stores a chunk as its difference from a base: zigzag-encoded element differences, in byte planes with zeros removed.

use super::compress::{FOR_SIZE, Method};
use super::planes::{self, Layout};
use super::sparse::{self, SLACK};
use super::{Decoder, Encoder, Use, decompress, grow, rice};
use crate::tree::{Dtype, Element};
use crate::util::error::{Error, Result};

/// Scratch space for differences.
#[derive(Default)]
pub(crate) struct Differ {
    planes: Vec<u8>,
    mask: Vec<u8>,
    kept: Vec<u8>,
}

fn width_of(dtype: Dtype) -> u8 {
    let (Element::Integer { width } | Element::Float { width, .. }) = dtype.element;
    width
}

/// The float and the integer dtype with this difference's element width. Either may encode its chunk best.
pub(crate) fn dtypes_of(stored: &[u8]) -> impl Iterator<Item = Dtype> {
    let width = stored.first().copied();
    [true, false].into_iter().filter_map(move |is_float| {
        let fits = |dtype: &Dtype| matches!(dtype.element, Element::Float { .. }) == is_float;
        Dtype::all().iter().copied().filter(fits).find(|&dtype| Some(width_of(dtype)) == width)
    })
}

impl Differ {
    /// Encodes into `out`. This overwrites `raw`, which must be as long as `base` and hold whole elements.
    pub fn encode(
        &mut self,
        encoder: &mut Encoder,
        dtype: Dtype,
        raw: &mut [u8],
        base: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let width = width_of(dtype);
        let count = raw.len() / usize::from(width);
        if count == 0 || count * usize::from(width) != raw.len() || base.len() != raw.len() {
            return Err(Error::internal("a chunk does not fit its base"));
        }
        [subtract_8, subtract_16, subtract_32, subtract_64][width.ilog2() as usize](raw, base);
        let split = grow(&mut self.planes, raw.len())?;
        planes::split(Layout { width, rotate: false }, raw, split);
        let (mask, kept) = (grow(&mut self.mask, count.div_ceil(8))?, grow(&mut self.kept, count + SLACK)?);
        out.clear();
        out.push(width);
        for plane in split.chunks(count) {
            let ones = sparse::gather(plane, mask, kept);
            // With few zeros a mask saves nothing, and takes time to apply.
            let parts: [&[u8]; 2] = if ones > count - count / 4 { [&[], plane] } else { [mask, &kept[..ones]] };
            for part in parts {
                let method = if part.len() > 1 { Method::for_plane(part, FOR_SIZE) } else { None };
                let packed = method.map(|method| encoder.compressor.compress(method, part)).transpose()?;
                let stored = packed.filter(|packed| packed.len() < part.len()).unwrap_or(part);
                out.extend((stored.len() as u32).to_le_bytes());
                out.extend_from_slice(stored);
            }
        }
        Ok(())
    }

    /// Fills `raw`, which must be as long as the chunk was.
    pub fn decode(
        &mut self,
        decoder: &mut Decoder,
        stored: &[u8],
        base: &[u8],
        raw: &mut [u8],
        when: Use,
    ) -> Result<()> {
        // Everything is allocated first, so that a lack of memory is not reported as damage.
        grow(&mut self.planes, raw.len())?;
        let mask_size = grow(&mut self.mask, raw.len().div_ceil(8))?.len();
        grow(&mut self.kept, 8 * mask_size + SLACK)?;
        self.try_decode(decoder, stored, base, raw, when).ok_or_else(|| Error::damaged("a difference does not decode"))
    }

    fn try_decode(
        &mut self,
        decoder: &mut Decoder,
        stored: &[u8],
        base: &[u8],
        raw: &mut [u8],
        when: Use,
    ) -> Option<()> {
        let (&width @ (1 | 2 | 4 | 8), mut rest) = stored.split_first()? else { return None };
        let count = raw.len() / usize::from(width);
        if count == 0 || count * usize::from(width) != raw.len() || base.len() != raw.len() {
            return None;
        }
        let mut next_part = || {
            let (length, after) = rest.split_first_chunk()?;
            let part;
            (part, rest) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Some(part)
        };
        let mut unpack = |part: &[u8], out: &mut [u8]| {
            if part.len() == out.len() {
                out.copy_from_slice(part);
                return Some(());
            }
            if rice::is_rice(part) { rice::decode(part, out) } else { decompress(&mut decoder.context, part, out) }
        };
        let mut planes: [&[u8]; 8] = [&[]; 8];
        for (plane, space) in planes.iter_mut().zip(self.planes[..raw.len()].chunks_exact_mut(count)) {
            *plane = match (next_part()?, next_part()?) {
                ([], whole) if whole.len() == count => whole,
                ([], whole) => unpack(whole, space).map(|()| &*space)?,
                (stored_mask, stored_kept) => {
                    let mask = &mut self.mask[..count.div_ceil(8)];
                    unpack(stored_mask, mask)?;
                    let ones = sparse::ones(mask);
                    let kept = &mut self.kept[..ones + SLACK];
                    unpack(stored_kept, &mut kept[..ones])?;
                    sparse::scatter(mask, kept, space);
                    space
                }
            };
        }
        rest.is_empty().then(|| merge_onto(&planes[..width.into()], base, raw, when))
    }
}

fn merge_onto(planes: &[&[u8]], base: &[u8], raw: &mut [u8], when: Use) {
    #[cfg(target_arch = "x86_64")]
    let done = super::avx2::merge_onto(planes, base, raw, when);
    #[cfg(not(target_arch = "x86_64"))]
    let (done, _) = (0, when);
    merge_onto_portable(planes, base, raw, done);
}

/// Merges the elements from index `from` on.
fn merge_onto_portable(planes: &[&[u8]], base: &[u8], raw: &mut [u8], from: usize) {
    let (width, start) = (planes.len() as u8, from * planes.len());
    planes::merge_portable(Layout { width, rotate: false }, planes, raw, from);
    [add_8, add_16, add_32, add_64][width.ilog2() as usize](&mut raw[start..], &base[start..]);
}

/// One pair of loops for each integer type, so that the compiler can vectorise them for any processor.
macro_rules! arithmetic {
    ($subtract:ident, $add:ident, $int:ty) => {
        fn $subtract(raw: &mut [u8], base: &[u8]) {
            for (element, base) in raw.as_chunks_mut().0.iter_mut().zip(base.as_chunks().0) {
                let step = <$int>::from_le_bytes(*element).wrapping_sub(<$int>::from_le_bytes(*base));
                *element = (step << 1 ^ (step >> (<$int>::BITS - 1)).wrapping_neg()).to_le_bytes();
            }
        }

        fn $add(raw: &mut [u8], base: &[u8]) {
            for (element, base) in raw.as_chunks_mut().0.iter_mut().zip(base.as_chunks().0) {
                let zigzag = <$int>::from_le_bytes(*element);
                *element =
                    <$int>::from_le_bytes(*base).wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg()).to_le_bytes();
            }
        }
    };
}

arithmetic!(subtract_8, add_8, u8);
arithmetic!(subtract_16, add_16, u16);
arithmetic!(subtract_32, add_32, u32);
arithmetic!(subtract_64, add_64, u64);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn round_trip(dtype: Dtype, raw: &[u8], base: &[u8]) -> Vec<u8> {
        let (mut differ, mut stored, mut back) = (Differ::default(), Vec::new(), raw.to_vec());
        differ.encode(&mut Encoder::new().unwrap(), dtype, &mut back, base, &mut stored).unwrap();
        differ.decode(&mut Decoder::default(), &stored, base, &mut back, Use::Later).unwrap();
        assert!(back == raw, "{dtype:?} changed");
        stored
    }

    #[test]
    fn a_step_of_one_either_way_takes_a_few_bits() {
        let mut base = vec![0; 1 << 16];
        blake3::Hasher::new().finalize_xof().fill(&mut base);
        let moved = |bytes: &[u8; 2]| u16::from_le_bytes(*bytes).wrapping_add((bytes[1] % 3).into()).wrapping_sub(1);
        let raw: Vec<u8> = base.as_chunks().0.iter().flat_map(|bytes| moved(bytes).to_le_bytes()).collect();
        assert!(round_trip(Dtype::BFLOAT16, &raw, &base).len() < raw.len() / 8);
    }

    proptest! {
        #[test]
        fn every_dtype_round_trips(
            dtype in prop::sample::select(Dtype::all()),
            pairs in prop::collection::vec(any::<(u8, u8)>(), 16..3000),
            mask: [u8; 4],
            rarity: u8,
        ) {
            let pairs = &pairs[..pairs.len() / dtype.size() * dtype.size()];
            let base: Vec<u8> = pairs.iter().map(|pair| pair.0).collect();
            let changed = |(&(byte, change), mask): (&(u8, u8), &u8)| byte ^ if change < rarity { 0 } else { change & mask };
            let raw: Vec<u8> = pairs.iter().zip(mask.iter().cycle()).map(changed).collect();
            let stored = round_trip(dtype, &raw, &base);
            prop_assert!(dtypes_of(&stored).any(|other| other.size() == usize::from(width_of(dtype))));
        }

        #[test]
        fn the_fast_path_agrees_with_the_portable_one(power in 0u8..4, bytes in prop::collection::vec(any::<u8>(), 16..999)) {
            let count = (bytes.len() / 2) >> power;
            let (planes, base) = bytes[..(2 * count) << power].split_at(count << power);
            let (planes, mut fast, mut portable) = (Vec::from_iter(planes.chunks(count)), base.to_vec(), base.to_vec());
            merge_onto(&planes, base, &mut fast, Use::Later);
            merge_onto_portable(&planes, base, &mut portable, 0);
            prop_assert_eq!(fast, portable);
        }

        #[test]
        fn a_changed_byte_never_panics(position: prop::sample::Index, byte: u8, size in 1usize..40) {
            let (base, mut raw) = (vec![0; 2 * size], (0..2 * size).map(|i| u8::from(i % 6 == 0)).collect::<Vec<_>>());
            let mut stored = round_trip(Dtype::BFLOAT16, &raw, &base);
            *position.get_mut(&mut stored) = byte;
            let outcome = Differ::default().decode(&mut Decoder::default(), &stored, &base, &mut raw, Use::AtOnce);
            prop_assert!(outcome.err().is_none_or(|error| error.is_damage()));
        }
    }
}
