"""When a `Trainer` saves: by its own settings, for a signal, and in a launched script also by time and at its end."""

from typing import Any

from .._requests import Requests


class Schedule:
    """It is asked before and after each of the trainer's own chances to save: at the end of a step or an epoch."""

    def __init__(self, requests: Requests, saves_at_end: bool) -> None:
        self.requests, self._saves_at_end = requests, saves_at_end
        self.is_after_step = False
        self.saved_step: int | None = None
        self._is_owed = self._waits_for_evaluation = False
        self._was_stopping = self._is_interrupted = False

    def note_save(self, step: int) -> None:
        self.saved_step = step
        self.requests.saved()

    def before(self, trainer: Any) -> None:
        """A resume never makes up for an epoch's evaluation, so a save at the epoch's last step waits for that."""
        control = trainer.control
        if control.should_training_stop and not self._was_stopping:
            self._is_interrupted = trainer.state.global_step < trainer.state.max_steps
        if self.is_after_step:
            self.requests.poll()
        ends_epoch = control.should_training_stop or control.should_epoch_stop or trainer.state.epoch % 1 == 0
        self._waits_for_evaluation = self.is_after_step and ends_epoch and trainer.args.eval_strategy == "epoch"
        if self._waits_for_evaluation:
            self._is_owed, control.should_save = control.should_save, False
        elif self._is_owed:
            self._is_owed, control.should_save = False, True

    def after(self, trainer: Any) -> None:
        self._was_stopping = trainer.control.should_training_stop

    def is_finished(self, trainer: Any) -> bool:
        """A stop for a metric ends training for good. Any other early one, as for a time limit, only interrupts it."""
        return bool(trainer.control.should_training_stop) and not self._is_interrupted

    def needs_save(self, trainer: Any) -> bool:
        if self._waits_for_evaluation or self.saved_step == trainer.state.global_step:
            return False
        is_last = self._saves_at_end and trainer.control.should_training_stop
        return bool(is_last or self.requests.signal or self.requests.is_overdue)

    def must_stop(self, trainer: Any) -> bool:
        """After the last step, training ends as it would without a signal, and the stop comes then."""
        return bool(self.requests.signal) and not (self._waits_for_evaluation or trainer.control.should_training_stop)
