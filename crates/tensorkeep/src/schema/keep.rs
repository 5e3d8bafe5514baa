//! The rules that say which checkpoints of a run stay.

use std::cmp::Ordering;
use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::record::{Metrics, check_text};
use crate::util::error::{Error, Result};
use crate::util::period::Period;

/// A checkpoint stays if any rule keeps it.
///
/// Whatever the rules, these stay: the newest, the newest without NaN, the newest of each name, and pinned or
/// registered ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Keep {
    /// How many of the newest to keep.
    pub last: Option<u64>,
    /// The last one of each period, by recorded time.
    pub every: Option<Period>,
    /// The highest step in each interval of this many steps. That is the multiple itself, if it was saved.
    pub every_steps: Option<u64>,
    /// The best few by a metric.
    pub best: Option<Best>,
}

/// All rules of a run: a [`Keep`], and those that were added after its fields were fixed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Retention {
    /// The rules of the `Keep`.
    #[serde(flatten)]
    pub keep: Keep,
    /// How many of the newest to keep among those that have no value of the `best` rule's metric yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unscored: Option<u64>,
}

impl Retention {
    /// The rules of `keep`, and `unscored`.
    pub fn new(keep: Keep, unscored: Option<u64>) -> Self {
        Self { keep, unscored }
    }

    /// Fails as [`Keep::check`] does, or if `unscored` is 0 or has no metric.
    pub fn check(&self) -> Result<()> {
        match (self.unscored, &self.best) {
            (Some(_), None) => Err(Error::invalid("unscored needs the metric that checkpoints are scored by")
                .hint(r#"give best, by and mode too, as in Keep(best=1, by="val_loss", mode="min", unscored=5)"#)),
            (Some(0), _) => {
                Err(Error::invalid("unscored=0 would keep nothing").hint("give 1 or more, or leave it out"))
            }
            _ => self.keep.check(),
        }
    }

    /// These rules, with the `best` and `unscored` of `earlier` if it has any.
    pub(crate) fn inheriting(&self, earlier: Option<&Self>) -> Self {
        let ranked = earlier.filter(|earlier| earlier.best.is_some()).unwrap_or(self);
        Self::new(Keep { best: ranked.best.clone(), ..self.keep.clone() }, ranked.unscored)
    }
}

impl From<Keep> for Retention {
    fn from(keep: Keep) -> Self {
        Self::new(keep, None)
    }
}

impl Deref for Retention {
    type Target = Keep;

    fn deref(&self) -> &Keep {
        &self.keep
    }
}

/// Keeps the best few checkpoints by a metric.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Best {
    /// How many.
    pub count: u64,
    /// The metric's name.
    pub by: String,
    /// Which way is better.
    pub mode: Mode,
}

/// Which way a metric is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Lower, as for a loss.
    Min,
    /// Higher, as for an accuracy.
    Max,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "min" => Ok(Self::Min),
            "max" => Ok(Self::Max),
            _ => {
                Err(Error::invalid(format!("{text:?} is not a mode"))
                    .hint(r#"use "min" for a loss, "max" for a score"#))
            }
        }
    }
}

impl Keep {
    /// Keeps the newest `count`.
    pub fn last(count: u64) -> Self {
        Self { last: Some(count), ..Self::default() }
    }

    /// Fails if there is no rule, a count is 0, or the metric's name is invalid.
    pub fn check(&self) -> Result<()> {
        if *self == Self::default() {
            return Err(Error::invalid("Keep has no rule").hint(r#"give one, such as last=2, or use keep="all""#));
        }
        let counts = [
            ("last", self.last),
            ("every_steps", self.every_steps),
            ("best", self.best.as_ref().map(|best| best.count)),
        ];
        if let Some((rule, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::invalid(format!("{rule}=0 would keep nothing")).hint("give 1 or more, or leave it out"));
        }
        self.best.as_ref().map_or(Ok(()), |best| check_text("metric name", &best.by))
    }
}

impl Best {
    /// The rule made of three optional arguments, which must be given together or not at all.
    pub fn from_parts(count: Option<u64>, by: Option<String>, mode: Option<&str>) -> Result<Option<Self>> {
        let lacking = [("best", count.is_none()), ("by", by.is_none()), ("mode", mode.is_none())];
        match (count, by, mode) {
            (None, None, None) => Ok(None),
            (Some(count), Some(by), Some(mode)) => Ok(Some(Self { count, by, mode: mode.parse()? })),
            _ => {
                let names: Vec<_> = lacking.iter().filter(|(_, lacks)| *lacks).map(|(name, _)| *name).collect();
                Err(Error::invalid(format!("keeping the best needs {} too", names.join(" and ")))
                    .hint(r#"give all three, as in Keep(best=1, by="val_loss", mode="min")"#))
            }
        }
    }

    /// The metric, unless it is missing or NaN: those are never best.
    pub(crate) fn score(&self, metrics: &Metrics) -> Option<f64> {
        metrics.get(&self.by).copied().filter(|score| !score.is_nan())
    }

    /// Puts the better score first.
    pub(crate) fn order(&self, a: f64, b: f64) -> Ordering {
        let ascending = a.partial_cmp(&b).unwrap_or(Ordering::Equal);
        if self.mode == Mode::Min { ascending } else { ascending.reverse() }
    }

    /// The best `count` of `items`, best first. The items must come oldest first, and the older one wins a tie.
    pub(crate) fn rank<'a, T>(&self, items: impl Iterator<Item = (T, &'a Metrics)>) -> Vec<(T, f64)> {
        let mut scored: Vec<_> = items.filter_map(|(item, metrics)| Some((item, self.score(metrics)?))).collect();
        scored.sort_by(|a, b| self.order(a.1, b.1));
        scored.truncate(self.count as usize);
        scored
    }
}
