//! Python's integers of any size: as pickles hold them, and as the hexadecimal text that trees do.

use super::Object;

/// From two's complement, lowest byte first.
pub(super) fn from_bytes(mut bytes: Vec<u8>) -> Object {
    let is_negative = bytes.last().is_some_and(|&top| top >= 0x80);
    if is_negative {
        negate(&mut bytes);
    }
    from_magnitude(is_negative, &bytes)
}

pub(super) fn from_decimal(text: &str) -> Option<Object> {
    let (digits, mut magnitude) = (text.strip_prefix('-').unwrap_or(text), Vec::new());
    for digit in digits.chars() {
        let mut carry = digit.to_digit(10)?;
        for byte in &mut magnitude {
            carry += u32::from(*byte) * 10;
            (*byte, carry) = (carry as u8, carry >> 8);
        }
        magnitude.extend((carry > 0).then_some(carry as u8));
    }
    (!digits.is_empty()).then(|| from_magnitude(text.starts_with('-'), &magnitude))
}

/// The two's complement of what Python's `hex` spelled.
pub(in crate::formats) fn to_bytes(spelled: &str) -> Option<Vec<u8>> {
    let digits = spelled.strip_prefix('-').unwrap_or(spelled).strip_prefix("0x")?;
    // The zeros make whole bytes, and room for the sign.
    let mut bytes = hex::decode(["00", "0"][digits.len() % 2].to_owned() + digits).ok()?;
    bytes.reverse();
    if spelled.starts_with('-') {
        negate(&mut bytes);
    }
    Some(bytes)
}

fn from_magnitude(is_negative: bool, magnitude: &[u8]) -> Object {
    let digits = hex::encode(magnitude.iter().rev().copied().collect::<Vec<_>>());
    let (sign, digits) = (if is_negative { "-" } else { "" }, digits.trim_start_matches('0'));
    match i64::from_str_radix(&format!("{sign}0{digits}"), 16) {
        Ok(number) => Object::Int(number),
        Err(_) => Object::BigInt(format!("{sign}0x{digits}")),
    }
}

fn negate(bytes: &mut [u8]) {
    let mut carry = true;
    for byte in bytes {
        (*byte, carry) = (!*byte).overflowing_add(carry.into());
    }
}
