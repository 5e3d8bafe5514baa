//! The points of one metric of some runs, as JSON, reduced to what a plot can show. `points.js` reads them.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use serde_json::json;
use tensorkeep::{Bucket, Error, ErrorKind, Filter, Id, Plot, PlotOptions, Result, Store, display};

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

#[derive(Default, Serialize)]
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
        Self(
            bucket.first_step,
            bucket.last_step,
            bucket.time.as_millisecond(),
            mean,
            min,
            max,
            bucket.count,
            bucket.not_finite,
        )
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
    let mut plots = store.plots(&runs, request.metric, &request.options)?;
    match (&request.zoom, request.axis) {
        (None, _) => {}
        (Some(zoom), Axis::Step) => {
            let steps = zoom.start().floor() as u64..=zoom.end().max(*zoom.start()).ceil() as u64;
            request.refine(store, &runs, &mut plots, steps)?;
        }
        (Some(zoom), _) => {
            for (run, plot) in runs.iter().zip(&mut plots) {
                for _ in 0..ROUNDS {
                    let Some(steps) = request.steps_within(zoom, plot) else { break };
                    request.refine(store, &[run], std::slice::from_mut(plot), steps)?;
                }
            }
        }
    }
    let points = |(run, plot): (&&str, Plot)| match query.get("by") {
        Some("save") if plot.line.is_empty() => Points::by_save(store, run, request.metric),
        _ => Ok(Points::of(plot)),
    };
    Ok(Answer { runs: runs.iter().zip(plots).map(points).collect::<Result<_>>()? })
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
        options.buckets =
            number("buckets")?.map_or(options.buckets, |buckets| (buckets as usize).clamp(8, MOST_BUCKETS));
        options.abandoned = query.get("abandoned").is_some();
        let zoom = from.or(to).map(|_| from.unwrap_or(f64::MIN)..=to.unwrap_or(f64::MAX));
        Ok(Self { metric: query.need("metric")?, axis, zoom, options })
    }

    /// The steps of a stretch of time, if they have more detail to give.
    fn steps_within(&self, zoom: &RangeInclusive<f64>, plot: &Plot) -> Option<RangeInclusive<u64>> {
        let origin = plot.started.filter(|_| self.axis == Axis::Elapsed).map_or(0, |time| time.as_millisecond());
        let seconds = |bucket: &Bucket| (bucket.time.as_millisecond() - origin) as f64 / 1000.0;
        // A bucket has the time of its last point, so the one after the end may begin before it.
        let first = plot.line.iter().position(|bucket| seconds(bucket) >= *zoom.start())?;
        let last = plot.line.iter().rposition(|bucket| seconds(bucket) <= *zoom.end()).map_or(0, |last| last + 1);
        let within = plot.line.get(first..=last.min(plot.line.len() - 1))?;
        let is_coarse = within.len() < self.options.buckets / 2 && within.iter().any(|bucket| bucket.count > 1);
        is_coarse.then_some(within.first()?.first_step..=within.last()?.last_step)
    }

    /// Each plot keeps one of its coarse buckets on either side, so that its line runs on to the edges.
    fn refine(&self, store: &Store, runs: &[&str], plots: &mut [Plot], steps: RangeInclusive<u64>) -> Result<()> {
        let mut options = self.options.clone();
        options.steps = Some(steps.clone());
        for (plot, fine) in plots.iter_mut().zip(store.plots(runs, self.metric, &options)?) {
            let before = plot.line.iter().rfind(|bucket| bucket.last_step < *steps.start()).copied();
            let after = plot.line.iter().find(|bucket| bucket.first_step > *steps.end()).copied();
            *plot = fine;
            plot.line.splice(..0, before);
            plot.line.extend(after);
        }
        Ok(())
    }
}

impl Points {
    fn of(plot: Plot) -> Self {
        let rows = |buckets: &Vec<Bucket>| Vec::from_iter(buckets.iter().map(Row::of));
        let differences = plot
            .differences
            .iter()
            .map(|one| (one.first_step, one.last_step, one.count, Number::exact(one.before), Number::exact(one.after)));
        let held = plot.checkpoints.iter().map(|one| (one.step, Mark::of_held(one.damaged, one.best), one.id));
        let line = rows(&plot.line);
        Self {
            unit: "step",
            started: plot.started.map(|time| time.as_millisecond()),
            abandoned: plot.abandoned.iter().map(rows).collect(),
            differences: differences.collect(),
            checkpoints: marks(held, &line),
            resumes: plot.resumes,
            line,
        }
    }

    /// Checkpoints without a step give no history, so their metrics are plotted by the number of the save.
    fn by_save(store: &Store, run: &str, metric: &str) -> Result<Self> {
        let checkpoints = store.checkpoints(&Filter { run: Some(run.into()), dropped: true, ..Filter::default() })?;
        let (unit, saves) = Point::of(&checkpoints, &store.standings(run)?);
        let row = |save: &Point| {
            let value = *save.checkpoint.metrics.get(metric)?;
            let [mean, min, max] = [value; 3].map(Number::exact);
            Some(Row(
                save.x,
                save.x,
                save.checkpoint.created.as_millisecond(),
                mean,
                min,
                max,
                1,
                u64::from(!value.is_finite()),
            ))
        };
        let line: Vec<_> = saves.iter().filter_map(row).collect();
        let held =
            saves.iter().filter(|save| save.mark != Mark::Dropped).map(|save| (save.x, save.mark, save.checkpoint.id));
        Ok(Self {
            unit,
            started: line.first().map(|row| row.2),
            checkpoints: marks(held, &line),
            line,
            ..Self::default()
        })
    }
}

/// The checkpoints along `line`, newest first. Of those in one bucket, the newest of each mark is enough.
fn marks(by_step: impl DoubleEndedIterator<Item = (u64, Mark, Id)>, line: &[Row]) -> Vec<(u64, &'static str, Id)> {
    let (Some(first), Some(last)) = (line.first(), line.last()) else { return Vec::new() };
    let mut seen = HashSet::new();
    let along = by_step.rev().filter(|(step, ..)| (first.0..=last.1).contains(step));
    let marked = along.map(|(step, mark, id)| (step, mark.word(), id));
    marked.filter(|&(step, mark, _)| seen.insert((line.partition_point(|row| row.1 < step), mark))).collect()
}
