"""What a trainer logs. Its attempt may not have begun by then, or may have ended."""

import logging
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any

from .. import arguments, lineage_link
from ..points import Points, numbers_in

log = logging.getLogger("tensorkeep")


class Logs:
    def __init__(self, run: str) -> None:
        self._run = run
        self._points: Points | None = None
        self._is_open = self._has_failed = self._has_stale_scores = False
        self._trained_to: int | None = None
        """The last step that training has logged, unless a checkpoint has been loaded to train on since."""
        self._waiting: list[tuple[dict[str, float], int, float, bool]] = []
        self._unrecorded: list[int] = []
        """The steps of the evaluations that are lost unless training follows."""
        weakref.finalize(self, _warn_of_evaluations, run, self._unrecorded, os.getpid())

    def __reduce__(self) -> tuple[type["Logs"], tuple[str]]:
        return Logs, (self._run,)

    def add(self, logged: Mapping[str, Any], step: int, is_training: bool) -> None:
        """An evaluation after the end of training joins that training's points."""
        try:
            if self._points and (self._is_open or not is_training):
                if is_training:
                    self._points.recorder.note_tick(step)
                    self._trained_to = step
                self._points.log(numbers_in(logged), step)
                self._points.catch_up(wait=not self._is_open)
            else:
                self._waiting.append((arguments.metrics(numbers_in(logged)), step, time.time(), is_training))
                if not is_training:
                    self._pass_on_evaluation(logged, step)
        except Exception as error:
            if not self._has_failed:
                log.warning("what the trainer logged at step %d is not recorded: %s", step, error)
            self._has_failed = True

    def _pass_on_evaluation(self, logged: Mapping[str, Any], step: int) -> None:
        """No training may follow, and an attempt of its own would take the run over from a job that does train."""
        if lineage_link.tracked:
            lineage_link.note_logged(logged, step)
        else:
            self._unrecorded.append(step)

    def note_stale_scores(self) -> None:
        """The metrics of this trainer's saves may be from earlier steps, so they are no points."""
        self._has_stale_scores = True
        if self._points:
            self._points.recorder.note_stale_scores()

    def forget_training(self) -> None:
        self._trained_to = None

    def open(self, points: Points) -> None:
        """Call once the attempt knows where it goes on from."""
        if self._trained_to is not None:
            # A second training goes on from where the first has stopped, or counts its steps anew.
            first = [max(step - 1, 0) for _, step, _, is_training in self._waiting if is_training]
            points.recorder.go_on_from(min([self._trained_to, *first]))
        self._points, self._is_open = points, True
        if self._has_stale_scores:
            points.recorder.note_stale_scores()
        waiting, self._waiting = self._waiting, []
        self._unrecorded.clear()
        for numbers, step, when, is_training in waiting:
            if is_training:
                points.recorder.note_tick(step)
                self._trained_to = step
            points.recorder.log_at(numbers, step, when)

    def close(self) -> None:
        self._is_open = False

    def end_training(self, is_finished: bool) -> None:
        if any(is_training for *_, is_training in self._waiting):
            self._waiting.clear()
            if is_finished:
                log.warning(
                    "what the trainer logged is not recorded: it saved nothing, and did not resume run %r\n"
                    "hint: resume the run, or give this training a run of its own",
                    self._run,
                )


def _warn_of_evaluations(run: str, steps: list[int], pid: int) -> None:
    if steps and os.getpid() == pid:
        log.warning(
            "an evaluation is not recorded in run %r, because this process did not train it\n"
            "hint: add the scores to a checkpoint with Store.annotate, or evaluate under `tensorkeep run`",
            run,
        )
