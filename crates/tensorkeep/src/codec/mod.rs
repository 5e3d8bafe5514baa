//! Turns the bytes of a chunk into its stored form and back.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod compress;
mod difference;
mod nan;
mod planes;
mod rice;
mod sparse;

pub(crate) use compress::compress_whole;
pub(crate) use difference::{Differ, dtypes_of};
pub(crate) use nan::has_nan;
use zstd::zstd_safe::DCtx;

use crate::tree::{Dtype, Element};
use crate::util::error::{Error, Result};
use crate::util::headroom;
use compress::{Compressor, Method};
use planes::Layout;

pub(crate) const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;
pub(crate) const DIFFERENCE: u8 = 3;

/// Below this, headers would eat what compression saves.
const MIN_ENCODED_SIZE: usize = 256;

const MIN_STREAMED_SIZE: usize = 64 << 10;

const CACHE_LINE: usize = 64;

pub(crate) fn is_known(codec: u8) -> bool {
    codec <= DIFFERENCE
}

/// Encodes chunks one after another, reusing its memory.
pub(crate) struct Encoder {
    compressor: Compressor,
    stored: Vec<u8>,
}

impl Encoder {
    pub fn new() -> Result<Self> {
        Ok(Self { compressor: Compressor::new()?, stored: Vec::new() })
    }

    /// Returns the codec's tag and the stored bytes, which are never longer than `raw`.
    pub fn encode<'a>(&'a mut self, dtype: Dtype, raw: &'a [u8]) -> Result<(u8, &'a [u8])> {
        if raw.len() < MIN_ENCODED_SIZE {
            return Ok((RAW, raw));
        }
        let (codec, stored) = match dtype.element {
            Element::Integer { width: 1 } => (ZSTD, self.compressor.compress(Method::Repeats, raw)?),
            Element::Integer { width } => (PLANES, self.encode_planes(Layout { width, rotate: false }, raw)?),
            Element::Float { width, .. } => {
                // A sign that never changes costs nothing beside the exponent, and would have to be squeezed out elsewhere.
                let rotate = width > 1 && !has_one_sign(width.into(), raw);
                (PLANES, self.encode_planes(Layout { width, rotate }, raw)?)
            }
        };
        Ok(if stored.len() < raw.len() { (codec, stored) } else { (RAW, raw) })
    }

    /// Splits the planes straight into the output. The incompressible ones come first, so they need not be moved.
    fn encode_planes(&mut self, layout: Layout, raw: &[u8]) -> Result<&[u8]> {
        let width = usize::from(layout.width);
        let (header_size, plane_size) = (2 + 4 * width, raw.len() / width);
        grow(&mut self.stored, header_size + raw.len() + CACHE_LINE)?;
        let start = self.stored[header_size..].as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let (header, body) = self.stored[start..][..header_size + raw.len()].split_at_mut(header_size);
        header[..2].copy_from_slice(&[layout.width, layout.rotate.into()]);
        planes::split(layout, raw, body);
        let mut used = 0;
        for (from, length_field) in (0..).step_by(plane_size).zip(header[2..].chunks_exact_mut(4)) {
            let plane = &body[from..][..plane_size];
            let packed = Method::for_plane(plane, compress::FOR_SPEED)
                .map(|method| self.compressor.compress(method, plane))
                .transpose()?;
            let packed = packed.filter(|packed| packed.len() < plane_size);
            match packed {
                Some(packed) => body[used..][..packed.len()].copy_from_slice(packed),
                None if used < from => body.copy_within(from..from + plane_size, used),
                None => {}
            }
            let length = packed.map_or(plane_size, <[u8]>::len);
            length_field.copy_from_slice(&(length as u32).to_le_bytes());
            used += length;
        }
        Ok(&self.stored[start..][..header_size + used])
    }
}

/// Judges by a sample. Adam's second moment is such a tensor.
fn has_one_sign(width: usize, raw: &[u8]) -> bool {
    let step = (raw.len() / width / 128) | 1;
    raw.chunks_exact(width).step_by(step).all(|element| (element[width - 1] ^ raw[width - 1]) < 0x80)
}

/// Copies bytes that will not be read soon. Writing past the processor's cache spares it reading `to` first.
pub(crate) fn copy_for_later(from: &[u8], to: &mut [u8]) {
    let start =
        if from.len() < MIN_STREAMED_SIZE { from.len() } else { to.as_ptr().addr().wrapping_neg() % CACHE_LINE };
    to[..start].copy_from_slice(&from[..start]);
    #[cfg(target_arch = "x86_64")]
    let start = start + avx2::copy(&from[start..], &mut to[start..]);
    to[start..].copy_from_slice(&from[start..]);
}

/// When decoded bytes will be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    AtOnce,
    /// The bytes may be written with non-temporal stores, which bypass the processor's cache.
    Later,
}

/// Decodes chunks one after another, reusing its memory.
#[derive(Default)]
pub(crate) struct Decoder {
    context: DCtx<'static>,
    planes: Vec<u8>,
}

impl Decoder {
    /// Fills `raw`, which must be as long as the chunk was.
    pub fn decode(&mut self, codec: u8, stored: &[u8], raw: &mut [u8], when: Use) -> Result<()> {
        let decoded = match codec {
            RAW => (stored.len() == raw.len()).then(|| raw.copy_from_slice(stored)),
            ZSTD => decompress(&mut self.context, stored, raw),
            PLANES => {
                grow(&mut self.planes, raw.len())?;
                self.decode_planes(stored, raw, when)
            }
            DIFFERENCE => None,
            _ => return Err(Error::too_new(format!("a chunk uses the unknown codec {codec}"))),
        };
        decoded.ok_or_else(|| Error::damaged("a chunk does not decode"))
    }

    fn decode_planes(&mut self, stored: &[u8], raw: &mut [u8], when: Use) -> Option<()> {
        let (&[width @ (1 | 2 | 4 | 8), rotate @ (0 | 1)], rest) = stored.split_first_chunk()? else { return None };
        let layout = Layout { width, rotate: rotate == 1 };
        let width = usize::from(width);
        if raw.is_empty() || !raw.len().is_multiple_of(width) {
            return None;
        }
        let (lengths, mut rest) = rest.split_at_checked(4 * width)?;
        let mut planes: [&[u8]; 8] = [&[]; 8];
        let spaces = self.planes[..raw.len()].chunks_exact_mut(raw.len() / width);
        for (number, (space, length)) in spaces.zip(lengths.as_chunks().0).enumerate() {
            let plane;
            (plane, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            planes[number] = if plane.len() == space.len() {
                plane
            } else if !rice::is_rice(plane) {
                decompress(&mut self.context, plane, space).map(|()| &*space)?
            } else if number + 1 == width && rest.is_empty() && rice::can_merge(layout, space.len()) {
                return rice::decode_and_merge(plane, layout, &planes[..number], raw, when);
            } else {
                rice::decode(plane, space).map(|()| &*space)?
            };
        }
        rest.is_empty().then(|| planes::merge(layout, &planes[..width], raw, when))
    }
}

fn decompress(context: &mut DCtx, frame: &[u8], out: &mut [u8]) -> Option<()> {
    (context.decompress(out, frame) == Ok(out.len())).then_some(())
}

/// The first `length` bytes of a scratch buffer, which never shrinks and so is zeroed only once.
pub(crate) fn grow(buffer: &mut Vec<u8>, length: usize) -> Result<&mut [u8]> {
    if buffer.len() < length {
        headroom::reserve(buffer, length - buffer.len())?;
        buffer.resize(length, 0);
    }
    Ok(&mut buffer[..length])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn round_trip(dtype: Dtype, raw: &[u8]) -> usize {
        let mut encoder = Encoder::new().unwrap();
        let (codec, stored) = encoder.encode(dtype, raw).unwrap();
        let mut back = vec![0xaa; raw.len()];
        Decoder::default().decode(codec, stored, &mut back, Use::Later).unwrap();
        assert!(back == raw, "{dtype:?} changed");
        stored.len()
    }

    #[test]
    fn weights_shrink_by_their_exponents() {
        let mut noise = blake3::Hasher::new().finalize_xof();
        let mut weight = || {
            let mut bytes = [0; 4];
            noise.fill(&mut bytes);
            i32::from_le_bytes(bytes) as f32 * 1.3e-11
        };
        let raw: Vec<u8> = (0..100_000).flat_map(|_| weight().to_le_bytes()).collect();
        assert!(round_trip(Dtype::FLOAT32, &raw) < raw.len() * 84 / 100);
        let mut positive = raw.clone();
        positive.iter_mut().skip(3).step_by(4).for_each(|byte| *byte &= 0x7f);
        assert!(round_trip(Dtype::FLOAT32, &positive) < raw.len() * 82 / 100);
        // The sample misses this sign.
        positive[7] |= 0x80;
        assert!(has_one_sign(4, &positive) && round_trip(Dtype::FLOAT32, &positive) < raw.len() * 82 / 100);
    }

    #[test]
    fn a_copy_is_whole_at_any_alignment() {
        let from: Vec<u8> = (0..MIN_STREAMED_SIZE + 200).map(|i| (i % 251) as u8).collect();
        for skew in 0..=CACHE_LINE {
            let mut to = vec![0xff; from.len()];
            copy_for_later(&from[skew / 2..][..from.len() - skew], &mut to[skew..]);
            assert!(to[skew..] == from[skew / 2..][..from.len() - skew] && to[..skew].iter().all(|&byte| byte == 0xff));
        }
    }

    #[test]
    fn short_runs_shrink() {
        let raw: Vec<u8> = (0..100_000u64).flat_map(|i| (i / 4).to_le_bytes()).collect();
        assert!(round_trip(Dtype::INT64, &raw) < raw.len() / 100);
    }

    #[test]
    fn zeros_vanish() {
        assert!(Dtype::all().iter().all(|&dtype| round_trip(dtype, &[0; 1 << 16]) < 300));
    }

    proptest! {
        #[test]
        fn every_dtype_round_trips(
            dtype in prop::sample::select(Dtype::all()),
            bytes in prop::collection::vec(any::<u8>(), 0..5000),
            mask: [u8; 4],
        ) {
            let length = bytes.len() / dtype.size() * dtype.size();
            let raw: Vec<u8> = bytes[..length].iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte & mask).collect();
            prop_assert!(round_trip(dtype, &raw) <= raw.len());
        }

        #[test]
        fn nonsense_is_damage(width in 0u8..10, body in prop::collection::vec(0u8..3, 0..60)) {
            let stored = [&[width, 1], &body[..]].concat();
            prop_assert!(Decoder::default().decode(PLANES, &stored, &mut [0; 512], Use::AtOnce).unwrap_err().is_damage());
        }
    }
}
