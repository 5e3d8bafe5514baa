//! Records as people read them, so that the command line and the web page use the same words. Nothing here prints.

mod escape;
mod marks;
mod outline;

pub use escape::{escape, escape_json};
use jiff::Timestamp;
use jiff::tz::TimeZone;
pub use marks::{Tone, absence, kept, marks};
pub use outline::{Outline, outline};
use unit_prefix::NumberPrefix;

use crate::schema::record::Metrics;

/// How many characters of a value are shown.
pub const BRIEF: usize = 72;

/// In decimal units, such as "1.25 MB".
pub fn size(bytes: u64) -> String {
    match NumberPrefix::decimal(bytes as f64) {
        NumberPrefix::Standalone(_) => format!("{bytes} B"),
        NumberPrefix::Prefixed(prefix, number) => format!("{number:.2} {prefix}B"),
    }
}

/// Local time, to the minute.
pub fn time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M").to_string()
}

/// Local time, to the second and with its offset.
pub fn exact_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %:z").to_string()
}

/// The value, or nothing.
pub fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// "1 checkpoint", "2 checkpoints".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `text`, cut short if it is long.
pub fn brief(text: &str) -> String {
    match text.char_indices().nth(BRIEF) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Orders names as people do, so that `sweep-2` comes before `sweep-10`.
pub fn natural_order(one: &str, other: &str) -> std::cmp::Ordering {
    fn parts(text: &str) -> impl Iterator<Item = (bool, usize, &[u8])> {
        text.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit()).map(|part| {
            let digits = &part[part.iter().take_while(|&&byte| byte == b'0').count()..];
            if part[0].is_ascii_digit() { (false, digits.len(), digits) } else { (true, 0, part) }
        })
    }
    parts(one).cmp(parts(other)).then_with(|| one.cmp(other))
}

/// Such as "loss=0.1235 lr=3e-7".
pub fn metrics(metrics: &Metrics) -> String {
    metrics.iter().map(|(name, &value)| format!("{name}={}", rounded(value))).collect::<Vec<_>>().join(" ")
}

/// Rounds to four significant digits, but keeps every digit before the decimal point up to 1e15.
pub fn rounded(value: f64) -> String {
    if (1e3..1e15).contains(&value.abs()) {
        return format!("{value:.0}");
    }
    format!("{:?}", format!("{value:.3e}").parse().unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_sort_by_their_value() {
        let sorted = ["", "7", "a", "a-02", "a-2", "a-2b", "a-10", "a-99999999999999999999999", "b"];
        let mut names = sorted;
        names.reverse();
        names.sort_by(|one, other| natural_order(one, other));
        assert_eq!(names, sorted);
    }

    #[test]
    fn metrics_are_rounded_without_hiding_their_scale() {
        let values = [0.123456, -2.5, 0.0, 3.00004e-7, 123456.7, 1.23456e20, f64::NAN, f64::NEG_INFINITY];
        assert_eq!(values.map(rounded), ["0.1235", "-2.5", "0.0", "3e-7", "123457", "1.235e20", "NaN", "-inf"]);
    }
}
