//! Writes a zip archive of uncompressed entries, with zip64 fields wherever a number needs them.

use std::io::Write;

use crc32fast::Hasher;

use super::{Output, put, refusal, write_failure};
use crate::formats::zip::{CENTRAL, END, END64, END64_LOCATOR, IN_ZIP64, LOCAL, LOCAL_SIZE, ZIP64_FIELD};
use crate::util::error::Result;
use crate::util::system::FileExt;

/// torch maps storages from the file, and wants them aligned like this.
const ALIGNMENT: u64 = 64;

/// The id of the extra field that torch pads with.
const PADDING_FIELD: u64 = 0x4246;

const VERSION: u64 = 45;
const UTF8_NAMES: u64 = 1 << 11;

/// 1 January 1980, so that equal states give equal files.
const DATE: u64 = 0x21;
const CRC_OFFSET: u64 = 14;

pub(super) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub(super) struct Archive<'a, 'f> {
    out: &'a mut Output<'f>,
    position: u64,
    directory: Vec<u8>,
    /// Each entry's CRC and the place for it, which had been passed by the time that it was known.
    crcs: Vec<(u64, u32)>,
}

impl<'a, 'f> Archive<'a, 'f> {
    pub fn new(out: &'a mut Output<'f>) -> Self {
        Self { out, position: 0, directory: Vec::new(), crcs: Vec::new() }
    }

    /// `fill` must give its sink exactly `size` bytes.
    pub fn add(&mut self, name: &str, size: u64, fill: impl FnOnce(Sink) -> Result<()>) -> Result<()> {
        if name.len() > u16::MAX.into() || name.contains('\0') {
            return Err(
                refusal(format!("a zip entry cannot be named {:.80}", format!("{name:?}"))).hint("export to .pt")
            );
        }
        let (start, mut extra) = (self.position, zip64_field(&[size, size]));
        let unpadded = start + (LOCAL_SIZE + name.len() + extra.len() + 4) as u64;
        let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
        extra.extend(fields(&[(PADDING_FIELD, 2), (padding, 2)]).into_iter().chain((0..padding).map(|_| 0)));
        put(self.out, &[LOCAL, &shared_fields(name, size, 0, &extra), name.as_bytes(), &extra].concat())?;

        let mut crc = Hasher::new();
        fill(&mut |bytes| {
            crc.update(bytes);
            put(self.out, bytes)
        })?;
        let crc = crc.finalize();
        self.position = unpadded + padding + size;
        self.crcs.push((start + CRC_OFFSET, crc));

        let extra = zip64_field(&[size, size, start]);
        let (made_by, shared) = (fields(&[(VERSION, 2)]), shared_fields(name, size, crc, &extra));
        // No comment, disk number or attributes.
        let rest = fields(&[(0, 2), (0, 2), (0, 2), (0, 4), (start.min(IN_ZIP64), 4)]);
        self.directory.extend([CENTRAL, &made_by, &shared, &rest, name.as_bytes(), &extra].concat());
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let (count, size, offset) = (self.crcs.len() as u64, self.directory.len() as u64, self.position);
        put(self.out, &self.directory)?;
        if count >= 0xffff || offset + size >= IN_ZIP64 {
            let end =
                fields(&[(44, 8), (VERSION, 2), (VERSION, 2), (0, 8), (count, 8), (count, 8), (size, 8), (offset, 8)]);
            put(self.out, &[END64, &end, END64_LOCATOR, &fields(&[(0, 4), (offset + size, 8), (1, 4)])].concat())?;
        }
        let (count, size, offset) = (count.min(0xffff), size.min(IN_ZIP64), offset.min(IN_ZIP64));
        put(self.out, &[END, &fields(&[(0, 4), (count, 2), (count, 2), (size, 4), (offset, 4), (0, 2)])].concat())?;
        self.out.flush().map_err(write_failure)?;
        let file = self.out.get_ref();
        self.crcs
            .iter()
            .try_for_each(|(offset, crc)| file.write_all_at(&crc.to_le_bytes(), *offset).map_err(write_failure))
    }
}

/// What the local header and the directory both say of an entry.
fn shared_fields(name: &str, size: u64, crc: u32, extra: &[u8]) -> Vec<u8> {
    let (size, method, time) = (size.min(IN_ZIP64), 0, 0);
    let kind = fields(&[(VERSION, 2), (UTF8_NAMES, 2), (method, 2), (time, 2), (DATE, 2)]);
    [kind, fields(&[(crc.into(), 4), (size, 4), (size, 4), (name.len() as u64, 2), (extra.len() as u64, 2)])].concat()
}

fn zip64_field(numbers: &[u64]) -> Vec<u8> {
    let wide: Vec<_> =
        numbers.iter().filter(|&&number| number >= IN_ZIP64).flat_map(|number| number.to_le_bytes()).collect();
    if wide.is_empty() { wide } else { [fields(&[(ZIP64_FIELD, 2), (wide.len() as u64, 2)]), wide].concat() }
}

/// Each number in so many bytes.
fn fields(numbers: &[(u64, usize)]) -> Vec<u8> {
    numbers.iter().flat_map(|&(number, width)| number.to_le_bytes().into_iter().take(width)).collect()
}
