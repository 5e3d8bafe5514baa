//! Reads the scalars of a TensorBoard event file: checked records, each with an `Event` in Protocol Buffers.

use std::collections::HashSet;
use std::io::{self, Read};

use half::{bf16, f16};

/// A longer record holds an image, a graph or the like, and is passed over unread.
const MAX_RECORD: u64 = 16 << 20;

pub(crate) struct Scalar<'a> {
    pub tag: &'a str,
    pub step: i64,
    /// In seconds since 1970.
    pub time: f64,
    pub value: f64,
}

/// Calls `take` with each scalar. Returns whether the file is sound. It may end within a record, as a kill leaves it.
pub(crate) fn read_scalars(mut file: impl Read, mut take: impl FnMut(Scalar)) -> io::Result<bool> {
    let (mut record, mut others, mut is_sound, mut is_first) = (Vec::new(), HashSet::new(), true, true);
    loop {
        let mut header = Vec::new();
        file.by_ref().take(12).read_to_end(&mut header)?;
        let Some((length, sum)) = header.split_first_chunk::<8>().filter(|(_, sum)| sum.len() == 4) else {
            return Ok(is_sound && (!is_first || header.is_empty()));
        };
        if masked_crc(length) != sum {
            return Ok(false);
        }
        is_first = false;
        let length = u64::from_le_bytes(*length);
        let mut body = file.by_ref().take(length.saturating_add(4));
        if length > MAX_RECORD {
            io::copy(&mut body, &mut io::sink())?;
            continue;
        }
        record.clear();
        body.read_to_end(&mut record)?;
        match record.split_at_checked(length as usize).filter(|(_, sum)| sum.len() == 4) {
            Some((event, sum)) if masked_crc(event) == sum => read_event(event, &mut others, &mut take),
            Some(_) => is_sound = false,
            None => return Ok(is_sound),
        }
    }
}

/// `others` has the tags of other plugins, which only a tag's first value need name.
fn read_event(event: &[u8], others: &mut HashSet<String>, take: &mut impl FnMut(Scalar)) {
    let time = f64::from_bits(number(event, 1).unwrap_or(0));
    let step = number(event, 2).unwrap_or(0) as i64;
    for (_, entry) in fields(bytes(event, 5).unwrap_or_default()).filter(|(field, _)| *field == 1) {
        let Field::Bytes(entry) = entry else { continue };
        let Some(tag) = bytes(entry, 1).and_then(|tag| str::from_utf8(tag).ok()) else { continue };
        let plugin = bytes(entry, 9).and_then(|metadata| bytes(bytes(metadata, 1)?, 1));
        if plugin.is_some_and(|plugin| plugin != b"scalars") {
            others.insert(tag.into());
        }
        let simple = number(entry, 2).map(|bits| f32::from_bits(bits as u32).into());
        if let Some(value) = simple.or_else(|| only_element(bytes(entry, 8).filter(|_| !others.contains(tag))?)) {
            take(Scalar { tag, step, time, value });
        }
    }
}

/// The value of a `TensorProto` that has just one.
fn only_element(tensor: &[u8]) -> Option<f64> {
    let is_one = |(_, dimension): (u64, Field)| matches!(dimension, Field::Bytes(it) if number(it, 1) == Some(1));
    if !fields(bytes(tensor, 2).unwrap_or_default()).filter(|(field, _)| *field == 2).all(is_one) {
        return None;
    }
    // The field that lists the dtype's values, whether they have a fixed width there, and what their bits mean.
    let (listed_in, is_fixed, value): (u64, bool, fn(u64) -> f64) = match number(tensor, 1)? {
        1 => (5, true, |bits| f32::from_bits(bits as u32).into()),
        2 => (6, true, f64::from_bits),
        3 => (7, false, |bits| (bits as i32).into()),
        9 => (10, false, |bits| bits as i64 as f64),
        14 => (13, false, |bits| bf16::from_bits(bits as u16).into()),
        19 => (13, false, |bits| f16::from_bits(bits as u16).into()),
        _ => return None,
    };
    let bits = match (bytes(tensor, 4).filter(|content| !content.is_empty()), bytes(tensor, listed_in)) {
        (Some(content), _) => little_endian(content),
        (None, Some(packed)) if is_fixed => little_endian(packed),
        (None, Some(mut packed)) => varint(&mut packed),
        (None, None) => number(tensor, listed_in),
    };
    bits.map(value)
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The fields of a message, up to the first that is malformed.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u64, Field<'_>)> {
    std::iter::from_fn(move || {
        let key = varint(&mut rest)?;
        let field = match key & 7 {
            0 => Field::Number(varint(&mut rest)?),
            1 => Field::Number(little_endian(rest.split_off(..8)?)?),
            5 => Field::Number(little_endian(rest.split_off(..4)?)?),
            2 => {
                let length = usize::try_from(varint(&mut rest)?).ok()?;
                Field::Bytes(rest.split_off(..length)?)
            }
            _ => return None,
        };
        Some((key >> 3, field))
    })
}

fn number(message: &[u8], wanted: u64) -> Option<u64> {
    fields(message).find_map(|(field, value)| match value {
        Field::Number(number) if field == wanted => Some(number),
        _ => None,
    })
}

fn bytes(message: &[u8], wanted: u64) -> Option<&[u8]> {
    fields(message).find_map(|(field, value)| match value {
        Field::Bytes(bytes) if field == wanted => Some(bytes),
        _ => None,
    })
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let length = 1 + rest.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(rest.split_off(..length)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

fn little_endian(bytes: &[u8]) -> Option<u64> {
    (1..=8).contains(&bytes.len()).then(|| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// CRC-32C, as TensorFlow's records mask it.
fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    static TABLE: std::sync::LazyLock<[u32; 256]> = std::sync::LazyLock::new(|| {
        std::array::from_fn(|byte| (0..8).fold(byte as u32, |crc, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1))))
    });
    let table = &*TABLE;
    let crc = !bytes.iter().fold(!0, |crc: u32, &byte| table[usize::from(crc as u8 ^ byte)] ^ (crc >> 8));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_record_is_read_without_a_panic(event in prop::collection::vec(prop_oneof![0u8..80, any::<u8>()], 0..60)) {
            let length = (event.len() as u64).to_le_bytes();
            let file = [&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat();
            only_element(&event);
            prop_assert!(read_scalars(&file[..], |_| ()).unwrap());
        }
    }
}
