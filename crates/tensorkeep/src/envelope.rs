//! The frame around every stored record: magic, versions, a MessagePack body, checksum.
//!
//! The frame is the same in every version, so that a flipped bit is never mistaken for a newer format.

use std::io::Read;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};
use crate::id::checksum;
use crate::tree::MAX_DEPTH;

/// The version of the stored form that this code reads and writes.
pub const FORMAT_VERSION: u16 = 1;

/// The most that a body may hold once decompressed.
const MAX_BODY: usize = 1 << 30;

const HEADER: usize = 13;
const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

pub(crate) type Magic = [u8; 8];

/// An opened envelope.
pub(crate) struct Opened<T> {
    pub body: T,
    /// The oldest version that may write to a store that holds this.
    pub writer: u16,
}

pub(crate) fn seal(magic: &Magic, body: &impl Serialize) -> Result<Vec<u8>> {
    let plain = rmp_serde::to_vec_named(body).map_err(Error::internal)?;
    if plain.len() > MAX_BODY {
        return Err(Error::new(ErrorKind::Unsupported, "the values outside tensors take more than 1 GiB")
            .hint("put bulk data in arrays"));
    }
    let compressed =
        (plain.len() > 512).then(|| zstd::bulk::compress(&plain, 1)).transpose().map_err(Error::internal)?;
    let (compression, body) = match &compressed {
        Some(compressed) if compressed.len() < plain.len() => (ZSTD, compressed),
        _ => (PLAIN, &plain),
    };
    let version = FORMAT_VERSION.to_le_bytes();
    let mut bytes = [&magic[..], &version, &version, &[compression], body].concat();
    bytes.extend(checksum(&bytes).to_le_bytes());
    Ok(bytes)
}

/// `key` names the object in errors. What passes its checksum but cannot be understood is never called damaged.
pub(crate) fn open<T: DeserializeOwned>(magic: &Magic, bytes: &[u8], key: &str) -> Result<Opened<T>> {
    let (header, body) = bytes
        .split_last_chunk()
        .filter(|(rest, sum)| rest.starts_with(magic) && checksum(rest) == u64::from_le_bytes(**sum))
        .and_then(|(rest, _)| rest.split_first_chunk::<HEADER>())
        .ok_or_else(|| Error::damaged(format!("{key} fails its checksum")))?;
    let [.., reader_low, reader_high, writer_low, writer_high, compression] = *header;
    let reader = u16::from_le_bytes([reader_low, reader_high]);
    if reader > FORMAT_VERSION {
        return Err(Error::too_new(format!(
            "{key} needs format {reader}, and this version reads up to {FORMAT_VERSION}"
        )));
    }
    let unreadable = |cause: &dyn std::fmt::Display| Error::too_new(format!("cannot understand {key}: {cause}"));
    let mut decompressed = Vec::new();
    let plain = match compression {
        PLAIN => body,
        ZSTD => {
            let decoder = zstd::Decoder::with_buffer(body).map_err(Error::internal)?;
            decoder.take(MAX_BODY as u64).read_to_end(&mut decompressed).map_err(|cause| unreadable(&cause))?;
            &decompressed
        }
        other => return Err(unreadable(&format!("unknown compression {other}"))),
    };
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(plain);
    deserializer.set_max_depth(3 * MAX_DEPTH + 16);
    let body = T::deserialize(&mut deserializer).map_err(|cause| unreadable(&cause))?;
    Ok(Opened { body, writer: u16::from_le_bytes([writer_low, writer_high]) })
}
