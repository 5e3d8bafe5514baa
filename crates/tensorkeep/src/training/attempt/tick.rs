//! A loop's report that a step is finished, and the answer: go on, save, or stop.

use super::{Attempt, BestScores, Every, LoopState, Pending};
use crate::schema::record::{self, Metrics};
use crate::training::mirroring::MirrorWorker;
use crate::training::ranks::Decision;
use crate::util::error::Result;

/// Why one rank would save at a tick.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Due {
    /// The step is due. All ranks know this without a message.
    pub by_step: bool,
    /// The period has passed on this rank's clock, or a torn save is to be made up for.
    pub by_clock: bool,
    /// The metric of `keep` is among the best. Only the leader knows this.
    pub by_metric: bool,
}

impl Attempt {
    /// Notes that `step` is finished, records the `metrics` as its points, and returns whether to save now. All ranks get the same answer.
    ///
    /// If that step has been saved already, its checkpoint gets the `metrics`, even if the loop has gone on since.
    /// Fails if an earlier save did. Before a stop, or a save on several ranks, the next wait or save fails instead.
    pub fn tick(&self, step: u64, metrics: Metrics) -> Result<bool> {
        record::check_metrics(&metrics)?;
        let before = self.step()?;
        if step < before && self.ranks.ask_leader(|| self.annotate_earlier(step, &metrics))? {
            return self.record(step, &metrics).map(|()| false);
        }
        if self.state()?.in_flight.as_ref().is_some_and(|(pending, _)| pending.is_torn()) {
            self.wait_to_go_on()?;
        }
        let metric = self.ranks.metric().filter(|metric| metrics.contains_key(metric));
        let due = self.due_at(step, metrics)?;
        let own = Decision { is_among_best: due.by_metric, timer_has_run_out: due.by_clock };
        let all = self.ranks.decide_at_tick(own, metric.is_some() && !due.by_step, &*self.context.watcher)?;
        let is_due = due.by_step || all.is_among_best || (all.timer_has_run_out && step != before);
        if let Some(metric) = metric.filter(|_| due.by_metric && !is_due) {
            self.context.watcher.warning(&format!(
                "step {step} is among the best, but is not saved: other ranks had gone on\n\
                 hint: pass '{metric}' to tick on every rank; the value of rank 0 counts"
            ));
        }
        // Ranks learn of a failure at different ticks, so it must not keep one of them from a save that all begin.
        let goes_on_to_save = (is_due && !self.ranks.is_alone()) || self.ranks.signal().is_some();
        if !goes_on_to_save && self.state()?.has_result() {
            self.wait_to_go_on()?;
        }
        Ok(is_due)
    }

    /// [`tick`](Self::tick) without metrics, if that can be done without waiting, reading or warning.
    pub fn quick_tick(&self, step: u64) -> Option<bool> {
        self.quick_tick_with(step, &[])
    }

    /// Like [`quick_tick`](Self::quick_tick), with metrics.
    pub fn quick_tick_with(&self, step: u64, metrics: &[(&str, f64)]) -> Option<bool> {
        let mut state = self.state().ok()?;
        let needs_no_ranking =
            |best: &BestScores| best.is_reported() && metrics.iter().all(|(name, _)| *name != best.rule().by);
        let are_only_points = state.step < Some(step) && state.best_scores.as_ref().is_none_or(needs_no_ranking);
        let has_warnings = self.mirror_worker.as_ref().is_some_and(MirrorWorker::has_warnings)
            || state.in_flight.as_ref().map(|(pending, _)| pending).is_some_and(Pending::has_warnings);
        let is_quiet = self.ranks.is_alone() && state.has_worked && !state.closed && !state.has_result();
        let recorder = &self.writer.recorder;
        let is_recorded = || match metrics {
            [] => !recorder.has_warnings(),
            _ => are_only_points && recorder.quick_log(metrics, Some(step)),
        };
        (is_quiet && !has_warnings && is_recorded()).then(|| {
            let metrics = metrics.iter().map(|&(name, value)| (name.into(), value)).collect();
            self.note_tick(&mut state, step, metrics, false) != Due::default()
        })
    }

    /// This rank's part of a tick.
    pub(crate) fn due_at(&self, step: u64, metrics: Metrics) -> Result<Due> {
        record::check_metrics(&metrics)?;
        self.prepare(&metrics)?;
        self.record(step, &metrics)?;
        let is_annotated = self.annotate_saved(step, &metrics)?;
        let mut state = self.state()?;
        let is_best = !is_annotated && state.best_scores.as_ref().is_some_and(|best| best.rank(&metrics).is_some());
        Ok(self.note_tick(&mut state, step, metrics, is_best))
    }

    pub(super) fn note_tick(&self, state: &mut LoopState, step: u64, metrics: Metrics, by_metric: bool) -> Due {
        self.writer.recorder.note_own_tick(step);
        let scheduled = self.every.filter(|every| self.enabled && every.is_due(step, state.step, state.last_save));
        // The live state is known to differ from that of the torn step.
        let by_metric = by_metric && !(state.owes_save && state.step == Some(step));
        let is_scheduled = scheduled.is_some() || (state.owes_save && state.step != Some(step));
        if !state.note_tick(step, metrics, by_metric || is_scheduled) {
            return Due::default();
        }
        let by_step = matches!(scheduled, Some(Every::Steps(_)));
        Due { by_step, by_clock: is_scheduled && !by_step, by_metric }
    }

    /// Asks the loop to stop because of a signal. One rank's call is enough. It is not safe in a C signal handler.
    pub fn request_stop(&self, signal: i32) {
        self.ranks.note_signal(signal);
    }

    /// The signal that all ranks have agreed to stop for.
    pub fn stop_signal(&self) -> Option<i32> {
        self.ranks.signal()
    }

    /// Returns [`stop_signal`](Self::stop_signal) and forgets it, for a loop that has acted on it.
    pub fn take_stop_signal(&self) -> Option<i32> {
        self.ranks.take_signal()
    }

    /// Whether there has ever been a [`stop_signal`](Self::stop_signal).
    pub fn was_asked_to_stop(&self) -> bool {
        self.ranks.any_signal_came()
    }

    /// Whether to stop after the tick that answered `is_due`.
    ///
    /// A tick that repeats an unsaved step is no place to stop: the state may hold part of the next step.
    pub fn must_stop(&self, is_due: bool) -> Result<bool> {
        if self.ranks.signal().is_none() {
            return Ok(false);
        }
        let is_between_steps = self.has_unsaved() && self.state()?.is_repeated;
        Ok(is_due || self.ranks.any_rank([is_between_steps])? == [false])
    }
}
