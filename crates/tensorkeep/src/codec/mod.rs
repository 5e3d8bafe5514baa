//! Turns the bytes of a chunk into its stored form and back.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod nan;
mod planes;

pub(crate) use nan::has_nan;
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, ParamSwitch};

use crate::error::{Error, Result};
use crate::tree::{Dtype, Element};
use planes::Layout;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;

/// Below this, headers would eat what compression saves.
const MIN_ENCODED_SIZE: usize = 256;

pub(crate) fn is_known(codec: u8) -> bool {
    codec <= PLANES
}

/// Encodes chunks one after another, reusing its memory.
pub(crate) struct Encoder {
    compressor: Compressor,
    planes: Vec<u8>,
    stored: Vec<u8>,
}

impl Encoder {
    pub fn new() -> Result<Self> {
        Ok(Self { compressor: Compressor::new()?, planes: Vec::new(), stored: Vec::new() })
    }

    /// Returns the codec's tag and the stored bytes, which are never longer than `raw`.
    pub fn encode<'a>(&'a mut self, dtype: Dtype, raw: &'a [u8]) -> Result<(u8, &'a [u8])> {
        if raw.len() < MIN_ENCODED_SIZE {
            return Ok((RAW, raw));
        }
        grow(&mut self.stored, zstd_safe::compress_bound(raw.len()) + 1024);
        let (codec, length) = match dtype.element {
            Element::Integer { width: 1 } => (ZSTD, self.compressor.compress(Method::Repeats, raw, &mut self.stored)?),
            Element::Integer { width } => (PLANES, self.encode_planes(Layout { width, rotate: false }, raw)?),
            Element::Float { width, .. } => (PLANES, self.encode_planes(Layout { width, rotate: width > 1 }, raw)?),
        };
        Ok(if length < raw.len() { (codec, &self.stored[..length]) } else { (RAW, raw) })
    }

    fn encode_planes(&mut self, layout: Layout, raw: &[u8]) -> Result<usize> {
        let width = usize::from(layout.width);
        let planes = grow(&mut self.planes, raw.len());
        planes::split(layout, raw, planes);
        let (header, body) = self.stored.split_at_mut(2 + 4 * width);
        header[..2].copy_from_slice(&[layout.width, layout.rotate.into()]);
        let mut used = 0;
        for (plane, length_field) in planes.chunks_exact(raw.len() / width).zip(header[2..].chunks_exact_mut(4)) {
            let out = &mut body[used..];
            let mut length = match Method::for_plane(plane) {
                Some(method) => self.compressor.compress(method, plane, out)?,
                None => plane.len(),
            };
            if length >= plane.len() {
                length = plane.len();
                out[..length].copy_from_slice(plane);
            }
            length_field.copy_from_slice(&(length as u32).to_le_bytes());
            used += length;
        }
        Ok(header.len() + used)
    }
}

#[derive(Clone, Copy)]
enum Method {
    /// Huffman coding alone: searching noisy exponents for repeats costs time and finds only false ones.
    Frequencies,
    Repeats,
}

impl Method {
    /// Judges from a sample how the plane would shrink, if at all.
    fn for_plane(plane: &[u8]) -> Option<Self> {
        const RUN: usize = 32;
        let mut counts = [0u32; 256];
        let (mut sampled, mut repeated) = (0u64, 0);
        for run in plane.chunks(RUN).step_by((plane.len() / (64 * RUN)) | 1) {
            run.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
            sampled += run.len() as u64;
            repeated += run.windows(2).filter(|pair| pair[0] == pair[1]).count() as u64;
        }
        let equal_pairs: u64 = counts.iter().map(|&count| u64::from(count) * u64::from(count.saturating_sub(1))).sum();
        if 2 * repeated > sampled {
            Some(Self::Repeats)
        } else {
            // Two random bytes are equal once in 256 times. Under once in 180, coding would save about 3% at most.
            (180 * equal_pairs > sampled * (sampled - 1)).then_some(Self::Frequencies)
        }
    }
}

struct Compressor {
    frequencies: CCtx<'static>,
    repeats: CCtx<'static>,
}

impl Compressor {
    fn new() -> Result<Self> {
        let context = |level| {
            let mut context = CCtx::create();
            context.set_parameter(CParameter::CompressionLevel(level)).map_err(zstd_failed)?;
            context.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable)).map_err(zstd_failed)?;
            Ok::<_, Error>(context)
        };
        Ok(Self { frequencies: context(zstd_safe::min_c_level())?, repeats: context(1)? })
    }

    fn compress(&mut self, method: Method, bytes: &[u8], out: &mut [u8]) -> Result<usize> {
        let context = match method {
            Method::Frequencies => &mut self.frequencies,
            Method::Repeats => &mut self.repeats,
        };
        context.compress2(out, bytes).map_err(zstd_failed)
    }
}

fn zstd_failed(code: usize) -> Error {
    Error::internal(format!("zstd failed: {}", zstd_safe::get_error_name(code)))
}

/// Decodes chunks one after another, reusing its memory.
#[derive(Default)]
pub(crate) struct Decoder {
    context: DCtx<'static>,
    planes: Vec<u8>,
}

impl Decoder {
    /// Fills `raw`, which must be as long as the chunk was.
    pub fn decode(&mut self, codec: u8, stored: &[u8], raw: &mut [u8]) -> Result<()> {
        let decoded = match codec {
            RAW => (stored.len() == raw.len()).then(|| raw.copy_from_slice(stored)),
            ZSTD => decompress(&mut self.context, stored, raw),
            PLANES => self.decode_planes(stored, raw),
            _ => return Err(Error::too_new(format!("a chunk uses the unknown codec {codec}"))),
        };
        decoded.ok_or_else(|| Error::damaged("a chunk does not decode"))
    }

    fn decode_planes(&mut self, stored: &[u8], raw: &mut [u8]) -> Option<()> {
        let (&[width @ (1 | 2 | 4 | 8), rotate @ (0 | 1)], rest) = stored.split_first_chunk()? else { return None };
        let layout = Layout { width, rotate: rotate == 1 };
        let width = usize::from(width);
        if raw.is_empty() || !raw.len().is_multiple_of(width) {
            return None;
        }
        let (lengths, mut rest) = rest.split_at_checked(4 * width)?;
        let mut planes: [&[u8]; 8] = [&[]; 8];
        let spaces = grow(&mut self.planes, raw.len()).chunks_exact_mut(raw.len() / width);
        for ((plane, space), length) in planes.iter_mut().zip(spaces).zip(lengths.as_chunks().0) {
            (*plane, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            if plane.len() != space.len() {
                decompress(&mut self.context, plane, space)?;
                *plane = space;
            }
        }
        rest.is_empty().then(|| planes::merge(layout, &planes[..width], raw))
    }
}

fn decompress(context: &mut DCtx, frame: &[u8], out: &mut [u8]) -> Option<()> {
    (context.decompress(out, frame) == Ok(out.len())).then_some(())
}

/// The first `length` bytes of a scratch buffer, which never shrinks and so is zeroed only once.
pub(crate) fn grow(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn round_trip(dtype: Dtype, raw: &[u8]) -> usize {
        let mut encoder = Encoder::new().unwrap();
        let (codec, stored) = encoder.encode(dtype, raw).unwrap();
        let mut back = vec![0xaa; raw.len()];
        Decoder::default().decode(codec, stored, &mut back).unwrap();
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
            prop_assert!(Decoder::default().decode(PLANES, &stored, &mut [0; 512]).unwrap_err().is_damage());
        }
    }
}
