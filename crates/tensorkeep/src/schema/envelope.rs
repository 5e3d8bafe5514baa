//! The frame around every stored record: magic, versions, a MessagePack body, checksum.
//!
//! The frame is the same in every version, so that a flipped bit is never mistaken for a newer format.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::compress_whole;
use crate::tree::MAX_DEPTH;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::headroom;
use crate::util::id::checksum;

/// The version of the stored form that this code reads and writes.
pub const FORMAT_VERSION: u16 = 1;

/// The most that a body may hold once decompressed.
const MAX_BODY: usize = 1 << 30;

const HEADER: usize = 13;
const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

pub(crate) type Magic = [u8; 8];

/// An opened envelope.
pub(crate) struct Unsealed<T> {
    pub body: T,
    /// The oldest version that may write to a store that holds this.
    pub writer: u16,
}

/// A body being written. It stops as soon as it is too large.
#[derive(Default)]
struct Body {
    bytes: Vec<u8>,
    failure: Option<Error>,
}

impl Body {
    fn make_room(&mut self, more: usize) -> Result<()> {
        if self.bytes.len() + more > MAX_BODY {
            return Err(Error::new(ErrorKind::Unsupported, "the values outside tensors take more than 1 GiB")
                .hint("put bulk data in arrays"));
        }
        headroom::reserve(&mut self.bytes, more)
    }
}

impl Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.bytes.len() + bytes.len() > self.bytes.capacity().min(MAX_BODY)
            && let Err(error) = self.make_room(bytes.len())
        {
            self.failure = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn seal(magic: &Magic, body: &impl Serialize) -> Result<Vec<u8>> {
    let mut written = Body::default();
    if let Err(cause) = rmp_serde::encode::write_named(&mut written, body) {
        return Err(written.failure.unwrap_or_else(|| Error::internal(cause)));
    }
    let plain = written.bytes;
    let compressed = (plain.len() > 512).then(|| compress_whole(&plain)).transpose()?;
    let (compression, body) = match &compressed {
        Some(compressed) if compressed.len() < plain.len() => (ZSTD, compressed),
        _ => (PLAIN, &plain),
    };
    let version = FORMAT_VERSION.to_le_bytes();
    let mut bytes = [&magic[..], &version, &version, &[compression]].concat();
    headroom::reserve(&mut bytes, body.len() + size_of::<u64>())?;
    bytes.extend_from_slice(body);
    bytes.extend(checksum(&bytes).to_le_bytes());
    Ok(bytes)
}

/// `key` names the object in errors. A record that passes its checksum but cannot be parsed is too new, not damaged.
pub(crate) fn open<T: DeserializeOwned>(magic: &Magic, bytes: &[u8], key: &str) -> Result<Unsealed<T>> {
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
    let unreadable = |cause: &dyn std::fmt::Display| match cause.to_string() {
        // Only the text of an error gets through serde.
        cause if cause.starts_with(headroom::NO_MEMORY) => {
            headroom::refusal().context(format!("cannot understand {key}"))
        }
        cause => Error::too_new(format!("cannot understand {key}: {cause}")),
    };
    let mut decompressed = Vec::new();
    let plain = match compression {
        PLAIN => body,
        ZSTD => {
            let decoder = zstd::Decoder::with_buffer(body).map_err(Error::internal)?;
            let (mut rest, mut step) = (decoder.take(MAX_BODY as u64), 4096);
            loop {
                headroom::reserve(&mut decompressed, step).map_err(|error| unreadable(&error))?;
                let read = rest.by_ref().take(step as u64).read_to_end(&mut decompressed);
                if read.map_err(|cause| unreadable(&cause))? < step || rest.limit() == 0 {
                    break;
                }
                step = decompressed.len();
            }
            &decompressed
        }
        other => return Err(unreadable(&format!("unknown compression {other}"))),
    };
    // Tree values can take far more than this. They are counted as they are read.
    headroom::count(2 * plain.len())?;
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(plain);
    deserializer.set_max_depth(3 * MAX_DEPTH + 16);
    let body = T::deserialize(&mut deserializer).map_err(|cause| unreadable(&cause))?;
    Ok(Unsealed { body, writer: u16::from_le_bytes([writer_low, writer_high]) })
}
