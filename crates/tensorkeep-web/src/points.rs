//! The points of one metric of some runs, as JSON, reduced to what a plot can show. `points.js` reads them.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use serde_json::json;
use tensorkeep::{Bucket, Error, ErrorKind, Filter, Id, LineCheckpoint, Plot, PlotOptions, Result, Store, display};

use crate::frame;
use crate::pages::marks::{Mark, Point};
use crate::query::Query;
use crate::routes::App;

const MOST_BUCKETS: usize = 4000;

/// How often a stretch of time is narrowed down to steps. Each round gains a factor of the number of buckets.
const ROUNDS: usize = 4;

#[derive(Serialize)]
struct Answer {
    runs: Vec<Points>,
}

#[derive(Serialize)]
struct Points {
    /// What the steps count: `step`, or `save` in a run that has no steps.
    unit: &'static str,
    started: Option<i64>,
    line: Vec<Row>,
    abandoned: Vec<Vec<Row>>,
    resumes: Vec<u64>,
    /// The first and last step, how many differ, and the two values at the first.
    differences: Vec<(u64, u64, u64, Number, Number)>,
    /// Step, mark and id.
    checkpoints: Vec<(u64, &'static str, Id)>,
}

/// First step, last step, milliseconds, mean, minimum, maximum, count, and how many of those are not finite.
#[derive(Serialize)]
struct Row(u64, u64, i64, Number, Number, Number, u64, u64);

impl Row {
    fn of(bucket: &Bucket) -> Self {
        // Half the digits are enough for a bucket that is far higher than their rounding.
        let is_short = bucket.max - bucket.min > 1e-3 * bucket.mean.abs();
        let [mean, min, max] = [bucket.mean, bucket.min, bucket.max].map(|value| Number { value, is_short });
        Self(bucket.first_step, bucket.last_step, bucket.time.as_millisecond(), mean, min, max, bucket.count, bucket.not_finite)
    }
}

struct Number {
    value: f64,
    is_short: bool,
}

impl Number {
    fn exact(value: f64) -> Self {
        Self { value, is_short: false }
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.value {
            f64::INFINITY => serializer.serialize_str("Infinity"),
            f64::NEG_INFINITY => serializer.serialize_str("-Infinity"),
            value if value.is_nan() => serializer.serialize_str("NaN"),
            value if self.is_short && (value as f32).is_normal() => serializer.serialize_f32(value as f32),
            value => serializer.serialize_f64(value),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Step,
    /// In seconds since the line's first point.
    Elapsed,
    /// In seconds since 1970.
    Time,
}

struct Request<'a> {
    metric: &'a str,
    axis: Axis,
    zoom: Option<RangeInclusive<f64>>,
    options: PlotOptions,
}

pub fn serve(app: &App, query: &Query) -> Result<Response> {
    let (status, body) = match answer(&app.store, query) {
        Ok(answer) => (StatusCode::OK, serde_json::to_string(&answer).map_err(Error::internal)?),
        Err(error) => (frame::status_of(&error).0, json!({"error": display::escape(error.message())}).to_string()),
    };
    Ok((status, [(header::CONTENT_TYPE, "application/json")], body).into_response())
}

fn answer(store: &Store, query: &Query) -> Result<Answer> {
    let (request, runs) = (Request::of(query)?, Vec::from_iter(query.all("run")));
    let plots = store.plots(&runs, request.metric, &request.options)?;
    let runs = runs.iter().zip(plots).map(|(run, whole)| request.points(store, run, whole));
    Ok(Answer { runs: runs.collect::<Result<_>>()? })
}

impl<'a> Request<'a> {
    fn of(query: &'a Query) -> Result<Self> {
        let number = |name: &'static str| {
            let parse = |text: &str| {
                let refusal = || Error::new(ErrorKind::Invalid, format!("{name} must be a number, and is {text:?}"));
                text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(refusal)
            };
            query.get(name).map(parse).transpose()
        };
        let axis = match query.get("x") {
            Some("elapsed") => Axis::Elapsed,
            Some("time") => Axis::Time,
            _ => Axis::Step,
        };
        let (from, to, mut options) = (number("from")?, number("to")?, PlotOptions::default());
        options.buckets = number("buckets")?.map_or(options.buckets, |buckets| (buckets as usize).clamp(8, MOST_BUCKETS));
        options.abandoned = query.get("abandoned").is_some();
        let zoom = from.or(to).map(|_| from.unwrap_or(f64::MIN)..=to.unwrap_or(f64::MAX));
        Ok(Self { metric: query.need("metric")?, axis, zoom, options })
    }

    fn points(&self, store: &Store, run: &str, mut plot: Plot) -> Result<Points> {
        if plot.line.is_empty() && let Some(points) = self.by_save(store, run)? {
            return Ok(points);
        }
        if let Some(zoom) = &self.zoom {
            for _ in 0..if self.axis == Axis::Step { 1 } else { ROUNDS } {
                let Some(steps) = self.steps_within(zoom, &plot) else { break };
                plot = self.detail(store, run, plot, steps)?;
            }
        }
        let rows = |buckets: &[Bucket]| Vec::from_iter(buckets.iter().map(Row::of));
        let differences = plot.differences.iter().map(|one| (one.first_step, one.last_step, one.count, Number::exact(one.before), Number::exact(one.after)));
        let line = rows(&plot.line);
        Ok(Points {
            unit: "step",
            started: plot.started.map(|time| time.as_millisecond()),
            abandoned: plot.abandoned.iter().map(|part| rows(part)).collect(),
            differences: differences.collect(),
            resumes: plot.resumes,
            checkpoints: marks(store.line_checkpoints(run)?, &line),
            line,
        })
    }

    /// The steps to fetch in more detail, if there is more.
    fn steps_within(&self, zoom: &RangeInclusive<f64>, plot: &Plot) -> Option<RangeInclusive<u64>> {
        if self.axis == Axis::Step {
            return Some(zoom.start().floor() as u64..=zoom.end().max(*zoom.start()).ceil() as u64);
        }
        let origin = plot.started.filter(|_| self.axis == Axis::Elapsed).map_or(0, |time| time.as_millisecond());
        let seconds = |bucket: &Bucket| (bucket.time.as_millisecond() - origin) as f64 / 1000.0;
        // A bucket has the time of its last point, so the one after the end may begin before it.
        let first = plot.line.iter().position(|bucket| seconds(bucket) >= *zoom.start())?;
        let last = plot.line.iter().rposition(|bucket| seconds(bucket) <= *zoom.end()).map_or(0, |last| last + 1);
        let within = plot.line.get(first..=last.min(plot.line.len() - 1))?;
        let is_coarse = within.len() < self.options.buckets / 2 && within.iter().any(|bucket| bucket.count > 1);
        is_coarse.then_some(within.first()?.first_step..=within.last()?.last_step)
    }

    /// It keeps a bucket of `coarse` on either side, so that the line runs on to the edges of the plot.
    fn detail(&self, store: &Store, run: &str, coarse: Plot, steps: RangeInclusive<u64>) -> Result<Plot> {
        let before = coarse.line.iter().rfind(|bucket| bucket.last_step < *steps.start()).copied();
        let after = coarse.line.iter().find(|bucket| bucket.first_step > *steps.end()).copied();
        let mut options = self.options.clone();
        options.steps = Some(steps);
        let mut plot = store.plots(&[run], self.metric, &options)?.pop().unwrap_or(coarse);
        plot.line = before.into_iter().chain(plot.line).chain(after).collect();
        Ok(plot)
    }

    /// Checkpoints without a step give no history, so their metrics are plotted by the number of the save.
    fn by_save(&self, store: &Store, run: &str) -> Result<Option<Points>> {
        if store.overview_of(run)?.latest.is_some_and(|latest| latest.step.is_some()) || !store.metrics(run)?.is_empty() {
            return Ok(None);
        }
        let checkpoints = store.checkpoints(&Filter { run: Some(run.into()), dropped: true, ..Filter::default() })?;
        let (unit, saves) = Point::of(&checkpoints, &store.standings(run)?);
        let row = |save: &Point| {
            let value = *save.checkpoint.metrics.get(self.metric)?;
            let [mean, min, max] = [value; 3].map(Number::exact);
            Some(Row(save.x, save.x, save.checkpoint.created.as_millisecond(), mean, min, max, 1, u64::from(!value.is_finite())))
        };
        let line: Vec<_> = saves.iter().filter_map(row).collect();
        let held = saves.iter().filter(|save| save.mark != Mark::Dropped).map(|save| (save.x, save.mark.word(), save.checkpoint.id));
        let (started, checkpoints) = (line.first().map(|row| row.2), held.collect());
        Ok(Some(Points { unit, started, line, abandoned: Vec::new(), resumes: Vec::new(), differences: Vec::new(), checkpoints }))
    }
}

/// The checkpoints along `line`. Of those in one bucket, one of each mark is enough.
fn marks(by_step: Vec<LineCheckpoint>, line: &[Row]) -> Vec<(u64, &'static str, Id)> {
    let (Some(first), Some(last)) = (line.first(), line.last()) else { return Vec::new() };
    let mut seen = HashSet::new();
    let mark = |checkpoint: LineCheckpoint| {
        let mark = Mark::of_held(checkpoint.damaged, checkpoint.best).word();
        let bucket = line.partition_point(|row| row.1 < checkpoint.step);
        seen.insert((bucket, mark)).then_some((checkpoint.step, mark, checkpoint.id))
    };
    // Newest first, so that the latest is always there.
    by_step.into_iter().rev().filter(|checkpoint| (first.0..=last.1).contains(&checkpoint.step)).filter_map(mark).collect()
}
