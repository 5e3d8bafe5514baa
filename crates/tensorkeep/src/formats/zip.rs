//! Lists the entries of a zip archive.
//!
//! It fetches all local headers in one batch, which zip libraries cannot do and a file inside a store needs.

use std::collections::HashSet;

use super::bytes::{Bytes, check_range, little_endian, read_range};
use super::contents::{Blob, Location};
use super::limits;
use crate::util::error::{Error, ErrorKind, Result};

pub(super) const LOCAL: &[u8] = b"PK\x03\x04";
pub(super) const CENTRAL: &[u8] = b"PK\x01\x02";
pub(super) const END: &[u8] = b"PK\x05\x06";
pub(super) const END64: &[u8] = b"PK\x06\x06";
pub(super) const END64_LOCATOR: &[u8] = b"PK\x06\x07";
pub(super) const LOCAL_SIZE: usize = 30;
pub(super) const ZIP64_FIELD: u64 = 1;

/// In place of a size or offset, says that the zip64 field has it.
pub(super) const IN_ZIP64: u64 = 0xffff_ffff;

const CENTRAL_SIZE: usize = 46;
const END_SIZE: usize = 22;
const LOCATOR_SIZE: usize = 20;
const STORED: u64 = 0;
const DEFLATED: u64 = 8;

/// Deflate spends at least two bits on 258 bytes.
const BEST_RATIO: u64 = 1032;

/// What the central directory says of an entry.
struct Listed<'a> {
    name: &'a [u8],
    is_encrypted: bool,
    method: u64,
    crc: u32,
    size: u64,
    stored_size: u64,
    header: u64,
}

pub(super) fn is_start(start: &[u8]) -> bool {
    start.starts_with(LOCAL) || start.starts_with(END)
}

/// The name of the first entry, which even a truncated archive has.
pub(super) fn first_name(start: &[u8]) -> Option<String> {
    let length = little_endian(start.get(26..28)?) as usize;
    Some(String::from_utf8_lossy(start.get(LOCAL_SIZE..LOCAL_SIZE + length)?).into_owned())
}

/// The files in the archive, in the order in which they lie.
pub(super) fn entries(bytes: &dyn Bytes) -> Result<Vec<Blob>> {
    let (count, size, offset) = find_directory(bytes)?;
    check_range(bytes, offset, size, "the zip directory")?;
    limits::ZIP_DIRECTORY.check(size)?;
    let directory = read_range(bytes, offset, size, "the zip directory")?;
    let (mut rest, mut listed) = (&directory[..], Vec::new());
    while !rest.is_empty() {
        listed.push(next_listed(&mut rest).ok_or_else(|| Error::damaged("its zip directory is malformed"))?);
    }
    // Some writers let the count wrap around.
    if listed.len() as u16 != count as u16 {
        return Err(Error::damaged(format!("its zip directory claims {count} entries and has {}", listed.len())));
    }
    listed.sort_by_key(|entry| entry.header);

    let mut headers: Vec<_> = listed.iter().map(|entry| vec![0; LOCAL_SIZE + entry.name.len()]).collect();
    for (entry, header) in listed.iter().zip(&headers) {
        check_range(bytes, entry.header, header.len() as u64, "a zip entry's header")?;
    }
    bytes.read(listed.iter().zip(&mut headers).map(|(entry, header)| (entry.header, &mut header[..])).collect())?;

    // torch can be told to skip CRCs, and then writes zeros.
    let has_crcs = listed.iter().any(|entry| entry.crc != 0);
    let (mut blobs, mut names) = (Vec::new(), HashSet::new());
    for (index, (entry, header)) in listed.iter().zip(&headers).enumerate() {
        let name = String::from_utf8_lossy(entry.name).into_owned();
        let next = listed.get(index + 1).map_or(offset, |next| next.header);
        let location = locate(entry, header, next).map_err(|error| error.context(format!("{name:?}")))?;
        if !names.insert(name.clone()) {
            return Err(Error::damaged(format!("it has two entries named {name:?}")));
        }
        if !name.ends_with('/') {
            blobs.push(Blob { name, location, size: entry.size, header: 0, crc: has_crcs.then_some(entry.crc) });
        }
    }
    Ok(blobs)
}

/// The central directory's number of entries, size and offset.
fn find_directory(bytes: &dyn Bytes) -> Result<(u64, u64, u64)> {
    let length = bytes.size().min((LOCATOR_SIZE + END_SIZE + usize::from(u16::MAX)) as u64);
    let tail = read_range(bytes, bytes.size() - length, length, "its end")?;
    let Some(at) = tail.windows(END_SIZE).rposition(|record| record.starts_with(END)) else {
        return Err(Error::damaged("it is truncated: the zip directory at its end is missing"));
    };
    let end = &tail[at..];
    let locator = at.checked_sub(LOCATOR_SIZE).map(|at| &tail[at..]).filter(|found| found.starts_with(END64_LOCATOR));
    let Some(locator) = locator else {
        return Ok((little_endian(&end[10..12]), little_endian(&end[12..16]), little_endian(&end[16..20])));
    };
    let end = read_range(bytes, little_endian(&locator[8..16]), 56, "the zip64 end record")?;
    if !end.starts_with(END64) {
        return Err(Error::damaged("its zip64 end record is not where it should be"));
    }
    Ok((little_endian(&end[32..40]), little_endian(&end[40..48]), little_endian(&end[48..56])))
}

fn next_listed<'a>(rest: &mut &'a [u8]) -> Option<Listed<'a>> {
    let fixed = rest.split_off(..CENTRAL_SIZE).filter(|fixed| fixed.starts_with(CENTRAL))?;
    let field = |at: usize, width: usize| little_endian(&fixed[at..at + width]);
    let name = rest.split_off(..field(28, 2) as usize)?;
    let mut wide = zip64_field(rest.split_off(..field(30, 2) as usize)?).unwrap_or_default();
    let _comment = rest.split_off(..field(32, 2) as usize)?;
    let mut widened = |narrow| if narrow == IN_ZIP64 { wide.split_off(..8).map(little_endian) } else { Some(narrow) };
    let (size, stored_size, header) = (widened(field(24, 4))?, widened(field(20, 4))?, widened(field(42, 4))?);
    let (is_encrypted, method, crc) = (field(8, 2) & 1 != 0, field(10, 2), field(16, 4) as u32);
    Some(Listed { name, is_encrypted, method, crc, size, stored_size, header })
}

fn zip64_field(mut extra: &[u8]) -> Option<&[u8]> {
    loop {
        let (id, length) = extra.split_off(..4)?.split_at(2);
        let field = extra.split_off(..little_endian(length) as usize)?;
        if little_endian(id) == ZIP64_FIELD {
            return Some(field);
        }
    }
}

/// Where an entry's data lies, which must be before `next`.
fn locate(entry: &Listed, header: &[u8], next: u64) -> Result<Location> {
    let Listed { size, stored_size: length, .. } = *entry;
    let (fixed, name) = header.split_at(LOCAL_SIZE);
    if !fixed.starts_with(LOCAL) || name != entry.name || little_endian(&fixed[26..28]) != name.len() as u64 {
        return Err(Error::damaged("its header does not match the zip directory"));
    }
    let offset = entry.header + header.len() as u64 + little_endian(&fixed[28..30]);
    if offset.saturating_add(length) > next {
        return Err(Error::damaged("its data overlaps what follows it"));
    }
    let unsupported =
        |what: String| Error::new(ErrorKind::Unsupported, what).hint("unzip it, and zip it again plainly");
    match entry.method {
        _ if entry.is_encrypted => Err(unsupported("it is encrypted".into())),
        STORED if size == length => Ok(Location::Stored { offset }),
        STORED => Err(Error::damaged(format!("it claims {size} bytes and stores {length}"))),
        DEFLATED if size / BEST_RATIO <= length => Ok(Location::Deflated { offset, length }),
        DEFLATED => {
            Err(Error::damaged(format!("it claims {size} bytes from {length}, an impossible decompression ratio")))
        }
        method => Err(unsupported(format!("it uses zip compression method {method}"))),
    }
}
