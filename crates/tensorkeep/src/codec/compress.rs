//! Chooses how to compress a plane, and does it.

use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode;
use zstd::zstd_safe::{self, CCtx, CParameter, ParamSwitch};

use super::rice;
use crate::util::error::{Error, Result};
use crate::util::headroom;

/// The Rice code is fast, so it is used if it takes at most this many bits per byte more than the entropy.
pub(super) const FOR_SPEED: f64 = 1.5;
pub(super) const FOR_SIZE: f64 = 0.45;

/// In a smaller plane, the Rice code's header would cost too much.
const MIN_RICE_SIZE: usize = 2048;

#[derive(Clone, Copy)]
pub(super) enum Method {
    Rice(rice::Code),
    /// zstd with Huffman coding only. Searching noisy exponents for repeats costs time and finds no useful ones.
    Frequencies,
    Repeats,
}

impl Method {
    /// Picks a method from a sample of the plane. Returns `None` if the plane would hardly shrink.
    pub fn for_plane(plane: &[u8], rice_allowance: f64) -> Option<Self> {
        const RUN: usize = 32;
        let mut counts = [0u32; 256];
        let (mut sampled, mut repeated, mut constant) = (0u64, 0, 0);
        for run in plane.chunks(RUN).step_by((plane.len() / (64 * RUN)) | 1) {
            run.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
            sampled += run.len() as u64;
            let equal = run.iter().zip(&run[1..]).map(|(byte, next)| u8::from(byte == next)).sum::<u8>();
            repeated += u64::from(equal);
            constant += if usize::from(equal) + 3 >= run.len() { run.len() as u64 } else { 0 };
        }
        let equal_pairs: u64 = counts.iter().map(|&count| u64::from(count) * u64::from(count.saturating_sub(1))).sum();
        // Where a few values are common, half of the neighbours are equal by chance.
        let may_be_chance = 16 * constant <= sampled && 8 * equal_pairs > sampled * (sampled - 1);
        if 4 * repeated > 3 * sampled || (2 * repeated > sampled && !may_be_chance) {
            return Some(Self::Repeats);
        }
        // Two random bytes are equal once in 256 times. Under once in 180, coding would save about 3% at most.
        if 180 * equal_pairs <= sampled * (sampled - 1) {
            return None;
        }
        let surprise = |&count: &u32| f64::from(count) * (sampled as f64 / f64::from(count)).log2();
        let entropy: f64 = counts.iter().filter(|&&count| count > 0).map(surprise).sum();
        let rice = (plane.len() >= MIN_RICE_SIZE && rice::is_fast()).then(|| rice::Code::fit(&counts));
        let rice = rice.filter(|(_, bits)| *bits as f64 <= entropy + rice_allowance * sampled as f64);
        Some(rice.map_or(Self::Frequencies, |(code, _)| Self::Rice(code)))
    }
}

pub(super) struct Compressor {
    rice: rice::Encoder,
    frequencies: CCtx<'static>,
    repeats: CCtx<'static>,
    out: Vec<u8>,
}

impl Compressor {
    pub fn new() -> Result<Self> {
        let context = |level| {
            let mut context = CCtx::try_create().ok_or_else(headroom::refusal)?;
            context.set_parameter(CParameter::CompressionLevel(level)).map_err(zstd_failed)?;
            context.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable)).map_err(zstd_failed)?;
            Ok::<_, Error>(context)
        };
        let (frequencies, repeats) = (context(zstd_safe::min_c_level())?, context(1)?);
        Ok(Self { rice: rice::Encoder::default(), frequencies, repeats, out: Vec::new() })
    }

    pub fn compress(&mut self, method: Method, bytes: &[u8]) -> Result<&[u8]> {
        self.out.clear();
        headroom::reserve(&mut self.out, zstd_safe::compress_bound(bytes.len()))?;
        match method {
            Method::Rice(code) => self.rice.encode(&code, bytes, &mut self.out),
            Method::Frequencies => _ = self.frequencies.compress2(&mut self.out, bytes).map_err(zstd_failed)?,
            Method::Repeats => _ = self.repeats.compress2(&mut self.out, bytes).map_err(zstd_failed)?,
        }
        Ok(&self.out)
    }
}

/// Compresses `bytes` into one zstd frame.
pub(crate) fn compress_whole(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut frame = Vec::new();
    headroom::reserve(&mut frame, zstd_safe::compress_bound(bytes.len()))?;
    zstd_safe::compress(&mut frame, bytes, 1).map_err(zstd_failed)?;
    frame.shrink_to_fit();
    Ok(frame)
}

fn zstd_failed(code: usize) -> Error {
    if code.wrapping_neg() == ZSTD_ErrorCode::ZSTD_error_memory_allocation as usize {
        return headroom::refusal();
    }
    Error::internal(format!("zstd failed: {}", zstd_safe::get_error_name(code)))
}
