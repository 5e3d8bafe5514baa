//! Tracks the metric of a `Keep`, to tell without reading the log whether a new score is among the best.

use crate::schema::keep::Best;
use crate::schema::record::Metrics;

pub(super) struct BestScores {
    rule: Best,
    /// The best scores that are saved or being saved, the very best first. `None` until they are looked up.
    pub scores: Option<Vec<f64>>,
    reported: bool,
    warned: bool,
}

impl BestScores {
    pub fn new(rule: Best) -> Self {
        Self { rule, scores: None, reported: false, warned: false }
    }

    pub fn rule(&self) -> &Best {
        &self.rule
    }

    pub fn is_reported(&self) -> bool {
        self.reported
    }

    /// Returns a warning if one of the names looks like a misspelling of the metric.
    pub fn observe(&mut self, metrics: &Metrics) -> Option<String> {
        self.reported |= metrics.contains_key(&self.rule.by);
        if self.reported || self.warned {
            return None;
        }
        let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let similar = metrics.keys().find(|name| letters(name) == letters(&self.rule.by))?;
        self.warned = true;
        Some(format!(
            "Keep ranks by {:?}, but the metric reported is {similar:?}\nhint: use the same name in both places",
            self.rule.by
        ))
    }

    /// Returns a warning, for the end of the loop, if the metric was never reported.
    pub fn never_reported(&self) -> Option<String> {
        let by = &self.rule.by;
        let is_unknown = !self.reported && !self.warned && self.scores.as_ref().is_none_or(Vec::is_empty);
        is_unknown.then(|| {
            format!("Keep ranks by {by:?}, which was never reported, so no best checkpoint was kept\nhint: pass {{{by:?}: value}} to tick or save")
        })
    }

    /// The rank and score that `metrics` would have, if they are among the best. The earlier checkpoint wins a tie.
    pub fn rank(&self, metrics: &Metrics) -> Option<(usize, f64)> {
        let score = self.rule.score(metrics)?;
        let rank = self.scores.as_deref()?.partition_point(|&other| self.rule.order(other, score).is_le());
        ((rank as u64) < self.rule.count).then_some((rank, score))
    }

    pub fn insert(&mut self, metrics: &Metrics) {
        if let (Some((rank, score)), Some(scores)) = (self.rank(metrics), &mut self.scores) {
            scores.insert(rank, score);
            scores.truncate(self.rule.count as usize);
        }
    }
}
