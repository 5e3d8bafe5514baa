//! Finds versions of models by name, tag, metric and status.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::str::FromStr;

use super::Store;
use crate::catalog::{ModelVersion, VersionStatus};
use crate::schema::record::Metrics;
use crate::util::error::{Error, Result};

/// Longer ones come first, so that `<=` is not read as `<`.
pub(super) const OPERATORS: [(&str, &[Ordering]); 9] = [
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("==", &[Equal]),
    ("!=", &[Less, Greater]),
    ("≤", &[Less, Equal]),
    ("≥", &[Greater, Equal]),
    ("<", &[Less]),
    (">", &[Greater]),
    ("=", &[Equal]),
];

pub(super) fn parse_number(text: &str) -> Option<f64> {
    text.trim().replace('\u{2212}', "-").parse().ok().filter(|number: &f64| !number.is_nan())
}

/// A test of one metric, written like `accuracy>=0.9`. A name alone asks only that the metric is there.
#[derive(Debug, Clone, PartialEq)]
pub struct Condition {
    name: String,
    comparison: Option<(&'static [Ordering], f64)>,
}

impl FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = || {
            Error::invalid(format!("{text:?} is not a condition on a metric"))
                .hint("write it like accuracy>=0.9 or loss<1e-3, one condition at a time; in a shell, put it in quotes")
        };
        // A name may hold `=`, and a number cannot.
        let (head, number) = text.split_at(text.trim_end_matches(|c| !"<>=≤≥".contains(c)).len());
        let operator = OPERATORS.iter().find_map(|(sign, allowed)| Some((head.strip_suffix(sign)?, *allowed)));
        let (name, comparison) = match operator {
            Some((name, allowed)) => (name.trim(), Some((allowed, parse_number(number).ok_or_else(refusal)?))),
            None => (text.trim(), None),
        };
        if name.is_empty() || name.ends_with('=') || name.contains(['<', '>']) {
            return Err(refusal());
        }
        Ok(Self { name: name.into(), comparison })
    }
}

impl Condition {
    /// NaN fails every comparison.
    fn holds_for(&self, metrics: &Metrics) -> bool {
        let fits = |value: &f64, (allowed, bound): (&[Ordering], f64)| {
            value.partial_cmp(&bound).is_some_and(|order| allowed.contains(&order))
        };
        metrics.get(&self.name).is_some_and(|value| self.comparison.is_none_or(|comparison| fits(value, comparison)))
    }
}

/// Which versions to list.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct VersionFilter {
    /// Only those of this model.
    pub model: Option<String>,
    /// Also the archived ones.
    pub archived: bool,
    /// Only those whose checkpoint has all of these tags.
    pub tags: Vec<String>,
    /// Only those whose checkpoint meets all of these conditions.
    pub metrics: Vec<Condition>,
    /// If there are any, only those with one of these.
    pub statuses: Vec<VersionStatus>,
}

impl Store {
    /// Like [`versions`](Self::versions), for those that pass `filter`.
    pub fn find_versions(&self, filter: &VersionFilter) -> Result<Vec<ModelVersion>> {
        let VersionFilter { model, archived, tags, metrics, statuses } = filter;
        let mut versions = self.versions(model.as_deref(), *archived || !statuses.is_empty())?;
        versions.retain(|ModelVersion { status, checkpoint, .. }| {
            (statuses.is_empty() || statuses.contains(status))
                && tags.iter().all(|tag| checkpoint.tags.contains(tag))
                && metrics.iter().all(|condition| condition.holds_for(&checkpoint.metrics))
        });
        Ok(versions)
    }
}
