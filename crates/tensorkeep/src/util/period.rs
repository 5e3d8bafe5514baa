//! Lengths of time, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// A positive length of time, such as `"90s"`, `"1h30m"`, `"4 hours"` or `"01:30:00"`. A day is 24 hours.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Period {
    microseconds: std::num::NonZeroU64,
}

impl Period {
    /// The same as a [`Duration`].
    pub fn duration(self) -> Duration {
        Duration::from_micros(self.microseconds.get())
    }

    /// The number of whole periods between the Unix epoch and `time`.
    pub(crate) fn number_at(self, time: jiff::Timestamp) -> i128 {
        i128::from(time.as_microsecond()).div_euclid(self.microseconds.get().into())
    }
}

impl FromStr for Period {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |cause: &str| {
            Error::invalid(format!("{text:?} is not a duration: {cause}"))
                .hint(r#"write one like "90s", "1h30m" or "4 hours""#)
        };
        let words = text.to_lowercase().split_whitespace().filter(|&word| word != "and").collect::<Vec<_>>().join(" ");
        let duration = parse(&words).ok_or_else(|| match words.parse::<f64>() {
            Ok(_) => refuse("it has no unit"),
            Err(_) if has_ambiguous_comma(&words) => refuse("its comma could mark thousands or a fraction"),
            Err(_) => refuse("it is not a number of weeks, days, hours, minutes or seconds"),
        })?;
        let microseconds = u64::try_from(duration.as_micros()).ok().and_then(std::num::NonZeroU64::new);
        Ok(Self { microseconds: microseconds.ok_or_else(|| refuse("it must be more than zero"))? })
    }
}

fn has_ambiguous_comma(text: &str) -> bool {
    text.split(',').skip(1).any(|after| after.bytes().take_while(u8::is_ascii_digit).count() == 3)
}

fn parse(text: &str) -> Option<SignedDuration> {
    let exact = |text: &str| text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    if has_ambiguous_comma(text) {
        return None;
    }
    exact(text).or_else(|| {
        // jiff accepts neither a fraction of a day nor a number that starts with a point.
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let unit = unit.trim_start();
        let one = unit.bytes().all(|byte| byte.is_ascii_alphabetic()).then(|| exact(&format!("1{unit}")))??;
        SignedDuration::try_from_secs_f64(one.as_secs_f64() * number.parse::<f64>().ok()?).ok()
    })
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", SignedDuration::try_from(self.duration()).unwrap_or(SignedDuration::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_work() {
        let spellings = [
            (90.0, &["90s", "90 sec", "1m30s", "1.5 minutes", " 90 Seconds\r\n", "00:01:30"][..]),
            (5400.0, &["1h30m", "1h 30min", "1.5h", "1,5h", "1 hour, 30 minutes", "1 hour and 30 mins", "PT1H30M"]),
            (43200.0, &["12H", "12\u{a0}hrs", "0.5d", ".5 days"]),
            (604800.0, &["1w", "7d", "1 week"]),
            (0.25, &["250ms"]),
        ];
        for (seconds, texts) in spellings {
            for text in texts {
                let period: Period = text.parse().unwrap();
                assert_eq!(period.duration().as_secs_f64(), seconds, "{text}");
                assert_eq!(period.to_string().parse::<Period>().unwrap(), period);
            }
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["soon", "", "10", "0s", "-5m", "5m ago", "1 month", "h", "1h30", "1,000s", "10:30", "1e99h", "nan s"]
        {
            assert!(text.parse::<Period>().unwrap_err().message().contains("not a duration"), "{text}");
        }
    }
}
