//! What readers ask of curves: their points, their last and extreme values, and plots.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::Serialize;

use super::branches::{Runs, listings};
use super::curve::{Curve, CurveReader};
use super::despite_merges;
use super::line::{Abandoned, Line};
use crate::catalog::did_you_mean;
use crate::chunks::Context;
use crate::schema::history::{self, Listing, Row};
use crate::schema::record::serialize_number;
use crate::util::error::Result;
use crate::util::id::Id;

/// About so many replayed points are compared after each resume. An inexact resume shows in the first few.
const COMPARED: u64 = 4096;

/// The points of one metric of one run, by step, in columns of equal length.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MetricHistory {
    /// The run's name.
    pub run: String,
    /// The metric's name.
    pub name: String,
    /// The step of each point.
    pub steps: Vec<u64>,
    /// The values, exactly as they were logged.
    pub values: Vec<f64>,
    /// When each was logged, in seconds since 1970, to the millisecond.
    pub times: Vec<f64>,
}

/// One metric of a run, in brief.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MetricSummary {
    /// How many points it has.
    pub count: u64,
    /// The greatest step that has one.
    pub last_step: u64,
    /// The value there.
    #[serde(serialize_with = "serialize_number")]
    pub last: f64,
    /// The least finite value, or NaN.
    #[serde(serialize_with = "serialize_number")]
    pub min: f64,
    /// The greatest finite value, or NaN.
    #[serde(serialize_with = "serialize_number")]
    pub max: f64,
}

/// What to plot.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PlotOptions {
    /// `None` is all steps.
    pub steps: Option<RangeInclusive<u64>>,
    /// At most this many buckets make a line. If there are no more points than this, each gets its own.
    pub buckets: usize,
    /// Whether to add the abandoned parts.
    pub abandoned: bool,
}

impl Default for PlotOptions {
    fn default() -> Self {
        Self { steps: None, buckets: 500, abandoned: false }
    }
}

/// One metric of one run, reduced for drawing.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Plot {
    /// The true line, by step.
    pub line: Vec<Bucket>,
    /// Each abandoned part, if they were asked for.
    pub abandoned: Vec<Vec<Bucket>>,
    /// All steps at which the line was resumed or forked.
    pub resumes: Vec<u64>,
    /// The resumes after which replayed steps gave other values than the first time.
    pub differences: Vec<Difference>,
    /// When the line's first point was logged.
    pub started: Option<Timestamp>,
    /// The held checkpoints on the line, by step. A fork has its parent's too.
    pub checkpoints: Vec<PlottedCheckpoint>,
}

/// What a plot marks of a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct PlottedCheckpoint {
    /// Its step.
    pub step: u64,
    /// Its id.
    pub id: Id,
    /// Whether it is the plotted run's best.
    pub best: bool,
    /// Whether the last restore or check that read it found damage.
    pub damaged: bool,
}

/// Points that follow each other.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Bucket {
    /// The step of the first.
    pub first_step: u64,
    /// The step of the last.
    pub last_step: u64,
    /// How many there are.
    pub count: u64,
    /// How many of them are NaN or infinite.
    pub not_finite: u64,
    /// The least finite value, or NaN.
    pub min: f64,
    /// The greatest finite value, or NaN.
    pub max: f64,
    /// The mean of the finite values, or NaN. For a single point it is the value, whatever that is.
    pub mean: f64,
    /// When the last was logged.
    pub time: Timestamp,
}

/// Replayed steps that gave other values than the first time. Only the first few thousand are compared.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Difference {
    /// The step that training went on from.
    pub resumed_at: u64,
    /// The first step that differs.
    pub first_step: u64,
    /// The last one.
    pub last_step: u64,
    /// How many differ.
    pub count: u64,
    /// The abandoned value at `first_step`.
    pub before: f64,
    /// The value that the line has there.
    pub after: f64,
}

impl From<Row> for Bucket {
    fn from(Row { first_step, last_step, count, not_finite, time, min, max, mean }: Row) -> Self {
        let time = Timestamp::from_millisecond(time).unwrap_or_default();
        Self { first_step, last_step, count, not_finite, min, max, mean, time }
    }
}

fn for_each_line<T>(
    context: &Context,
    runs: &[&str],
    mut read: impl FnMut(&str, &Line, &mut CurveReader) -> Result<T>,
) -> Result<Vec<T>> {
    despite_merges(|| {
        let (loaded, mut reader) = (Runs::load(context, runs)?, CurveReader::new(context));
        let read = |&run| context.check_interrupt().and_then(|()| read(run, &Line::of(&loaded, run), &mut reader));
        runs.iter().map(read).collect()
    })
}

/// A name that none of the runs has gets a warning. It may be yet to come.
pub(crate) fn history(
    context: &Context,
    runs: &[&str],
    names: Option<&[String]>,
    with_abandoned: bool,
) -> Result<Vec<MetricHistory>> {
    let mut known = BTreeSet::new();
    let found = for_each_line(context, runs, |run, line, reader| {
        let mut found = Vec::new();
        known.extend(line.names(true).into_iter().map(String::from));
        for name in line.names(with_abandoned) {
            if names.is_some_and(|names| names.iter().all(|wanted| wanted != name)) {
                continue;
            }
            context.check_interrupt()?;
            let ((curve, abandoned), mut rows) = (line.curve(name), Vec::new());
            for curve in abandoned.iter().map(|one| &one.curve).filter(|_| with_abandoned).chain([&curve]) {
                rows.append(&mut curve.rows(reader, 0)?);
            }
            rows.sort_by_key(|row| row.first_step);
            found.extend((!rows.is_empty()).then(|| MetricHistory {
                run: run.into(),
                name: name.into(),
                steps: rows.iter().map(|row| row.first_step).collect(),
                values: rows.iter().map(|row| row.mean).collect(),
                times: rows.iter().map(|row| row.time as f64 / 1000.0).collect(),
            }));
        }
        Ok(found)
    })?;
    for name in names.into_iter().flatten().filter(|name| !known.contains(*name)) {
        let guess = did_you_mean(name, known.iter().map(String::as_str), str::to_owned);
        let hint = guess.unwrap_or("leave out the names to get all metrics".into());
        context.watcher.warning(&format!("there are no points of {name:?}\nhint: {hint}"));
    }
    Ok(found.into_iter().flatten().collect())
}

pub(crate) fn summaries(context: &Context, runs: &[&str]) -> Result<Vec<BTreeMap<String, MetricSummary>>> {
    for_each_line(context, runs, |_, line, reader| {
        let mut summaries = BTreeMap::new();
        for name in line.names(false) {
            if let Some((Row { count, last_step, min, max, .. }, last)) = line.curve(name).0.sum(reader)? {
                summaries.insert(name.into(), MetricSummary { count, last_step, last, min, max });
            }
        }
        Ok(summaries)
    })
}

pub(crate) fn revision(context: &Context, runs: &[&str]) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    // One run whose points cannot be listed must not hide the changes of the others.
    let list = |run: &&str| Ok(Listing::take(&*context.storage, &history::directory_of(run)).unwrap_or_default());
    let listed = listings(context, runs).or_else(|_| context.each(runs, list))?;
    listed.iter().for_each(|listing| listing.current.hash(&mut hasher));
    Ok(hasher.finish())
}

pub(crate) fn plots(context: &Context, runs: &[&str], name: &str, options: &PlotOptions) -> Result<Vec<Plot>> {
    for_each_line(context, runs, |run, line, reader| {
        let Some(name) = line.names(true).get(name).copied() else {
            return Ok(Plot { resumes: line.resumes(), ..Plot::default() });
        };
        let (curve, abandoned) = line.curve(name);
        let mut plot = Plot { line: buckets(&curve, reader, options)?, resumes: line.resumes(), ..Plot::default() };
        if let Some((first, _)) = curve.steps() {
            plot.started = curve.within(first, first).rows(reader, 0)?.pop().map(|row| Bucket::from(row).time);
        }
        for part in &abandoned {
            if options.abandoned {
                plot.abandoned.extend(Some(buckets(&part.curve, reader, options)?).filter(|line| !line.is_empty()));
            }
            if plot.differences.iter().all(|known| Some(known.resumed_at) != part.resumed_at) {
                plot.differences.extend(difference(&curve, part, reader)?);
            }
        }
        plot.differences.sort_by_key(|difference| difference.resumed_at);
        Ok(Plot { checkpoints: held_on(context, run, line), ..plot })
    })
}

fn held_on(context: &Context, run: &str, line: &Line) -> Vec<PlottedCheckpoint> {
    let mut held = context.peek(|catalog| {
        let best = catalog.best(run).map(|saved| saved.record.id);
        let plotted = |id| {
            let saved = catalog.checkpoints.get(&id).filter(|saved| saved.held)?;
            Some(PlottedCheckpoint {
                step: saved.record.details.step?,
                id,
                best: best == Some(id),
                damaged: saved.damaged,
            })
        };
        Vec::from_iter(line.checkpoints().into_iter().filter_map(plotted))
    });
    held.sort_unstable_by_key(|checkpoint| (checkpoint.step, checkpoint.id));
    held
}

fn buckets(curve: &Curve, reader: &mut CurveReader, options: &PlotOptions) -> Result<Vec<Bucket>> {
    let curve = options.steps.as_ref().map_or(curve.clone(), |steps| curve.within(*steps.start(), *steps.end()));
    let Some((total, _)) = curve.sum(reader)? else { return Ok(Vec::new()) };
    let wanted = options.buckets.max(1) as u64;
    let width = if total.count <= wanted { 0 } else { total.last_step.saturating_sub(total.first_step) / wanted };
    let mut joined: Vec<Row> = Vec::new();
    let mut end = 0;
    for row in curve.rows(reader, width)? {
        match joined.last_mut() {
            Some(bucket) if row.first_step <= end => *bucket = bucket.join(row),
            _ => {
                let offset = row.first_step.saturating_sub(total.first_step) % width.saturating_add(1);
                end = (row.first_step - offset).saturating_add(width);
                joined.push(row);
            }
        }
    }
    Ok(joined.into_iter().map(Bucket::from).collect())
}

fn difference(line: &Curve, part: &Abandoned, reader: &mut CurveReader) -> Result<Option<Difference>> {
    let Some(resumed_at) = part.resumed_at else { return Ok(None) };
    let replayed = part.curve.within(resumed_at.saturating_add(1), u64::MAX);
    let Some((Row { first_step, last_step, count, .. }, _)) = replayed.sum(reader)? else { return Ok(None) };
    let span = last_step.saturating_sub(first_step);
    let last = if count <= COMPARED {
        last_step
    } else {
        first_step + (span / count).saturating_mul(COMPARED).max(COMPARED).min(span)
    };
    let (before, after) =
        (replayed.within(first_step, last).rows(reader, 0)?, line.within(first_step, last).rows(reader, 0)?);
    let differing = before.iter().filter_map(|old| {
        let new = after[after.binary_search_by_key(&old.first_step, |row| row.first_step).ok()?].mean;
        let (step, is_same) = (old.first_step, old.mean == new || (old.mean.is_nan() && new.is_nan()));
        let one = Difference { resumed_at, first_step: step, last_step: step, count: 1, before: old.mean, after: new };
        (!is_same).then_some(one)
    });
    Ok(differing.reduce(|so_far, next| Difference { last_step: next.last_step, count: so_far.count + 1, ..so_far }))
}

/// The step at which a run's points go on, for a script that gives no steps.
pub(super) fn next_step(context: &Context, run: &str) -> Result<u64> {
    let last = summaries(context, &[run])?.iter().flat_map(BTreeMap::values).map(|summary| summary.last_step).max();
    Ok(last.map_or(0, |last| last.saturating_add(1)))
}
