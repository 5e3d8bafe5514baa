//! The points that have been logged and not yet written, and the step that the next one gets by default.

use std::collections::{BTreeMap, HashMap};

use crate::schema::history::{Branch, Contents, Point, SaveMark};
use crate::schema::record;
use crate::util::error::Result;

/// While the storage fails, at most this many points wait in memory. They take 24 bytes each.
const MAX_WAITING: usize = 8 << 20;

#[derive(Default)]
struct Metric {
    points: Vec<Point>,
    /// The steps of its first and its latest point in this branch.
    steps: Option<(u64, u64)>,
    /// The step at which it was last named. Its value may come later.
    named_at: Option<u64>,
    /// Whether it counts more slowly than the ticks, such as in epochs.
    is_slow: bool,
    /// How many saves training had gone past at its latest point.
    saves_passed: usize,
}

pub(super) struct Buffer {
    pub branch: Branch,
    metrics: HashMap<String, Metric>,
    saves: Vec<SaveMark>,
    /// Whether the branch is to be written even without points.
    pub must_be_written: bool,
    pub waiting: usize,
    tick: Option<u64>,
    /// The step of the last save, until training has gone past it.
    saved: Option<u64>,
    /// The steps of all saves.
    saved_steps: Vec<u64>,
    /// Whether it is yet to be looked up how the origin chose its default step.
    needs_origin: bool,
    /// Whether a point waits that a resume from that save would not log again.
    pub is_urgent: bool,
    /// The default step until the first tick. It is `None` while it is yet to be looked up.
    pub count: Option<u64>,
    has_counted: bool,
    pub warnings: Vec<String>,
    has_gone_back: bool,
}

impl Buffer {
    pub fn new(branch: Branch, count: Option<u64>) -> Self {
        let (metrics, saves, must_be_written, waiting, tick, has_counted, warnings, has_gone_back) = Default::default();
        Self {
            needs_origin: branch.origin.is_some(),
            saved_steps: Vec::new(),
            branch,
            metrics,
            saves,
            must_be_written,
            waiting,
            tick,
            saved: None,
            is_urgent: false,
            count,
            has_counted,
            warnings,
            has_gone_back,
        }
    }

    /// Checks the names, and returns their step: the given one, the last tick's, or else the count.
    ///
    /// The count moves on when a name comes again, so that several calls can describe one step.
    pub fn step_for<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str> + Clone,
        step: Option<u64>,
    ) -> Result<Option<u64>> {
        let mut is_repeated = false;
        for name in names.clone() {
            match self.metrics.get(name) {
                Some(metric) => is_repeated |= metric.named_at == self.count,
                None => {
                    record::check_text("metric name", name)?;
                    self.metrics.insert(name.into(), Metric::default());
                }
            }
        }
        if self.tick.is_some() {
            return Ok(step.or(self.tick));
        }
        if self.needs_origin && step.is_none() {
            return Ok(None);
        }
        let Some(counted) = step.or(self.count.map(|count| count.saturating_add(is_repeated.into()))) else {
            return Ok(None);
        };
        (self.count, self.has_counted) = (Some(counted), self.has_counted || step.is_none());
        for name in names {
            self.metrics.get_mut(name).into_iter().for_each(|metric| metric.named_at = Some(counted));
        }
        Ok(Some(counted))
    }

    /// Takes over the default step from where the run goes on: a count, or else the last tick.
    pub fn go_on_at(&mut self, step: u64, is_tick: bool) {
        self.needs_origin = false;
        if is_tick { &mut self.tick } else { &mut self.count }.get_or_insert(step);
    }

    pub fn add(&mut self, name: &str, point: Point) {
        let metric = match self.metrics.get_mut(name) {
            Some(metric) => metric,
            None => self.metrics.entry(name.into()).or_default(),
        };
        let (first, last) = metric.steps.unwrap_or((point.step, point.step));
        self.is_urgent |= self.saved == Some(point.step) && metric.steps.is_none_or(|(_, last)| last != point.step);
        metric.steps = Some((first, point.step));
        let reached = self.tick.max(self.saved_steps.last().copied()).unwrap_or(0);
        // The late score of a checkpoint is behind the ticks too, but in their units.
        metric.is_slow |= point.step < reached / 2 && self.saved_steps.binary_search(&point.step).is_err();
        while let Some(&saved) = self.saved_steps.get(metric.saves_passed).filter(|saved| **saved < reached) {
            metric.saves_passed += 1;
            if metric.is_slow && point.step <= saved {
                let behind = BTreeMap::from([(name.into(), point.step)]);
                self.saves.push(SaveMark { step: saved, behind, ..SaveMark::default() });
            }
        }
        if point.step == first && first < last && !std::mem::replace(&mut self.has_gone_back, true) {
            self.warnings.push(format!(
                "{name:?} is logged at step {first} again, after step {last}, and a step keeps only its last value\n\
                 hint: count steps over the whole run, or give each pass a name of its own"
            ));
        }
        self.waiting += 1;
        if self.waiting <= MAX_WAITING && metric.points.try_reserve(1).is_ok() {
            metric.points.push(point);
        } else if self.warnings.is_empty() && self.waiting <= MAX_WAITING + 1 {
            self.warnings
                .push("new metrics are discarded until the earlier ones can be written\nhint: check the store".into());
        }
    }

    pub fn note_tick(&mut self, step: u64) {
        // A metric in other units may be logged after the tick that saved it.
        if let Some(saved) = self.saved.take_if(|saved| *saved < step) {
            self.is_urgent |= self.mark_ahead(saved, step);
        }
        (self.tick, self.branch.has_ticked) = (Some(step), true);
        self.note_training(step);
    }

    /// Notes that the metrics that are past `reached` belong to the save of `step`. Returns whether there are any.
    pub fn mark_ahead(&mut self, step: u64, reached: u64) -> bool {
        let ahead = self.last_steps_past(reached);
        let has_any = !ahead.is_empty();
        self.saves.extend(has_any.then(|| SaveMark { step, ahead, ..SaveMark::default() }));
        has_any
    }

    fn note_training(&mut self, step: u64) {
        self.branch.has_trained |= self.branch.origin.as_ref().is_none_or(|origin| step > origin.step);
    }

    fn last_steps_past(&self, step: u64) -> BTreeMap<String, u64> {
        let last_steps = self.metrics.iter().filter_map(|(name, metric)| Some((name, metric.steps?.1)));
        last_steps.filter(|(_, last)| *last > step).map(|(name, last)| (name.clone(), last)).collect()
    }

    pub fn note_save(&mut self, step: u64) {
        self.saved = Some(step);
        self.must_be_written |= self.branch.has_stale_scores && self.saved_steps.is_empty();
        if self.saved_steps.last() < Some(&step) {
            self.saved_steps.push(step);
        }
        // A loop that goes on without ticks must not stay at the tick of its origin.
        if !self.branch.has_ticked && self.tick.take_if(|tick| *tick < step).is_some() {
            self.count = Some(step);
        }
        self.note_training(step);
        if self.has_counted && self.tick.is_none() {
            self.count = self.count.map(|count| count.saturating_add(1).max(step));
        }
        let ahead = self.last_steps_past(step);
        let count = self.count.filter(|count| *count > step && self.has_counted && self.tick.is_none());
        let mark = SaveMark { step, ahead, count, ..SaveMark::default() };
        if !mark.ahead.is_empty() || count.is_some() {
            self.saves.push(mark);
        }
    }

    /// What is to be written, if anything.
    pub fn take(&mut self) -> Option<Contents> {
        let is_due = std::mem::take(&mut self.waiting) > 0 || !self.saves.is_empty();
        (std::mem::take(&mut self.must_be_written) || is_due).then(|| {
            let logged = self.metrics.iter_mut().filter(|(_, metric)| !metric.points.is_empty());
            Contents {
                points: logged.map(|(name, metric)| (name.clone(), std::mem::take(&mut metric.points))).collect(),
                branch: Some(self.branch.clone()),
                saves: std::mem::take(&mut self.saves),
            }
        })
    }
}
