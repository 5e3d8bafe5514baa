//! A run's metrics over its steps. This picks the points, and `plot.js` draws them.

use std::collections::HashMap;

use maud::{Markup, html};
use serde_json::json;
use tensorkeep::{Checkpoint, Id, RetentionStatus, display};

use crate::parts::{self, count, number};
use crate::query::Query;

/// A long plot is cut into this many stretches, each of which keeps a few points.
const STRETCHES: usize = 200;

/// How many metrics are plotted until all are asked for.
const FIRST_PLOTS: usize = 12;

/// A later one is drawn over an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Dropped,
    Kept,
    Damaged,
    Best,
}

impl Mark {
    pub fn word(self) -> &'static str {
        match self {
            Self::Dropped => "dropped",
            Self::Kept => "kept",
            Self::Damaged => "damaged",
            Self::Best => "best",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Point<'a> {
    pub x: u64,
    pub mark: Mark,
    pub checkpoint: &'a Checkpoint,
}

impl<'a> Point<'a> {
    /// What `x` counts, and the points in its order. A run without steps counts its saves.
    pub fn of(newest_first: &'a [Checkpoint], standings: &HashMap<Id, RetentionStatus>) -> (&'static str, Vec<Self>) {
        let has_steps = newest_first.iter().any(|checkpoint| checkpoint.step.is_some());
        let point = |(checkpoint, save): (&'a Checkpoint, u64)| {
            let mark = match standings.get(&checkpoint.id) {
                None => Mark::Dropped,
                Some(_) if checkpoint.damaged => Mark::Damaged,
                Some(standing) if standing.best => Mark::Best,
                Some(_) => Mark::Kept,
            };
            Some(Self { x: if has_steps { checkpoint.step? } else { save }, mark, checkpoint })
        };
        let saves =
            newest_first.iter().rev().filter(|checkpoint| checkpoint.is_copied() || !checkpoint.metrics.is_empty());
        let mut points: Vec<_> = saves.zip(1..).filter_map(point).collect();
        points.sort_by_key(|point| point.x);
        (if has_steps { "step" } else { "save" }, points)
    }
}

pub fn section(query: &Query, metrics: &[&str], axis: &str, points: &[Point], resumes: &[u64]) -> Markup {
    let shown = if query.get("plots").is_some() { metrics.len() } else { metrics.len().min(FIRST_PLOTS) };
    html! {
        section {
            .toolbar {
                h2 { "Metrics" }
                @if shown < metrics.len() { a href=(query.with("plots", "all")) { "Show all " (metrics.len()) } }
                ul.legend.actions {
                    @for word in ["kept", "dropped", "best", "damaged", "resumed"] { li { i.key.(word) {} (word) } }
                }
            }
            @if metrics.is_empty() {
                (parts::empty("No metrics", "What is given with a save is plotted here.", "ckpt.tick(step, {\"val_loss\": loss})"))
            }
            .plots { @for metric in &metrics[..shown] { (plot(metric, axis, points, resumes)) } }
        }
    }
}

fn plot(metric: &str, axis: &str, points: &[Point], resumes: &[u64]) -> Markup {
    let values: Vec<_> =
        points.iter().filter_map(|point| Some((*point, *point.checkpoint.metrics.get(metric)?))).collect();
    let shown = thin(&values, |(point, value)| (point.mark, *value));
    // A number that is not finite becomes null.
    let rows = shown.iter().map(|(point, value)| {
        json!([point.x, value, point.mark.word(), point.checkpoint.id, display::rounded(*value)])
    });
    let data = json!({"axis": axis, "resumes": resumes, "points": Vec::from_iter(rows)});
    let not_finite = values.iter().filter(|(_, value)| !value.is_finite()).count();
    html! {
        figure.card.plot {
            figcaption {
                strong { (metric) }
                @if not_finite > 0 { span.badge.bad { (number(not_finite as u64)) " not finite" } }
                @if shown.len() < values.len() { span.badge.faint title="Peaks and marks are kept" { "thinned" } }
                output { @if let Some((point, value)) = values.last() {
                    (display::rounded(*value)) " at " (axis) " " (number(point.x))
                } }
            }
            .canvas data-plot=(data) data-name=(metric) tabindex="0" role="group"
                aria-label={ (metric) ", " (count(values.len(), "point")) ". Arrow keys move, and Enter opens." } {}
        }
    }
}

/// Of each stretch: the lowest, the highest, and one of each mark, so that no spike and no damage is lost.
fn thin<T>(points: &[T], look: impl Fn(&T) -> (Mark, f64)) -> Vec<&T> {
    if points.len() <= 3 * STRETCHES {
        return points.iter().collect();
    }
    let length = points.len().div_ceil(STRETCHES);
    let mut chosen = vec![0, points.len() - 1];
    for start in (0..points.len()).step_by(length) {
        let stretch = || (start..points.len().min(start + length)).map(|at| (at, look(&points[at])));
        let finite = || stretch().map(|(at, (_, value))| (at, value)).filter(|(_, value)| value.is_finite());
        let extremes = [finite().min_by(|a, b| a.1.total_cmp(&b.1)), finite().max_by(|a, b| a.1.total_cmp(&b.1))];
        chosen.extend(extremes.into_iter().flatten().map(|(at, _)| at));
        chosen.extend(stretch().find(|(_, (_, value))| !value.is_finite()).map(|(at, _)| at));
        for wanted in [Mark::Kept, Mark::Damaged, Mark::Best] {
            chosen.extend(stretch().find(|(_, (mark, _))| *mark == wanted).map(|(at, _)| at));
        }
    }
    chosen.sort_unstable();
    chosen.dedup();
    chosen.into_iter().map(|at| &points[at]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_ends_spikes_and_marks() {
        let mut points: Vec<_> = (0..100_000).map(|at| (at, Mark::Dropped, f64::from(at % 7))).collect();
        (points[12_345].2, points[12_346].2, points[12_347].2) = (1e9, -1e9, f64::NAN);
        (points[70_001].1, points[70_002].1, points[70_003].1) = (Mark::Kept, Mark::Damaged, Mark::Best);
        let left: Vec<_> = thin(&points, |point| (point.1, point.2)).iter().map(|point| point.0).collect();
        assert!(left.len() < 3 * STRETCHES && left.is_sorted());
        assert!([0, 12_345, 12_346, 12_347, 70_001, 70_002, 70_003, 99_999].iter().all(|at| left.contains(at)));
    }
}
