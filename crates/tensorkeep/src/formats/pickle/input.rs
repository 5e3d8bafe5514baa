//! Reads through a file from front to back, for pickles whose length shows only at their end.

use crate::formats::bytes::{Bytes, check_range, little_endian, read_range};
use crate::formats::limits;
use crate::util::error::{Error, Result};

const BUFFER: u64 = 256 << 10;

pub(in crate::formats) struct Input<'a> {
    bytes: &'a dyn Bytes,
    buffer: Vec<u8>,
    /// The offset of the buffer's first byte.
    buffered: u64,
    pub position: u64,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a dyn Bytes) -> Self {
        Self { bytes, buffer: Vec::new(), buffered: 0, position: 0 }
    }

    pub(super) fn take(&mut self, length: u64) -> Result<&[u8]> {
        check_range(self.bytes, self.position, length, "a value in its pickle")?;
        let end = self.position + length;
        if end > self.buffered + self.buffer.len() as u64 {
            limits::PICKLE_SIZE.check(end)?;
            let wanted = length.max(BUFFER).min(self.bytes.size() - self.position);
            (self.buffer, self.buffered) =
                (read_range(self.bytes, self.position, wanted, "its pickle")?, self.position);
        }
        let start = (self.position - self.buffered) as usize;
        self.position = end;
        Ok(&self.buffer[start..][..length as usize])
    }

    /// An unsigned number of `width` bytes.
    pub(super) fn number(&mut self, width: u64) -> Result<u64> {
        self.take(width).map(little_endian)
    }

    /// Bytes that follow their count, which has `width` bytes.
    pub(super) fn counted(&mut self, width: u64) -> Result<Vec<u8>> {
        let length = self.number(width)?;
        self.take(length).map(<[u8]>::to_vec)
    }

    pub(super) fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        loop {
            match self.number(1)? as u8 {
                b'\n' => {
                    return String::from_utf8(line)
                        .map_err(|_| Error::damaged("its pickle has a name that is not UTF-8"));
                }
                byte => line.push(byte),
            }
            limits::NAME.check(line.len() as u64)?;
        }
    }
}
