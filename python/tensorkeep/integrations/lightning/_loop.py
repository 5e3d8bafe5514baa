"""Knows where the training loop stands, and enters it again at that very place.

Lightning's own restart guesses the place from its counters, and skips or repeats a part of the loop, differently in
each version. So a checkpoint says what was still to be done, and Lightning is never told that it is restarting.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ...live import gradients, rng
from .._saver import log
from . import _metrics
from ._patches import Patches
from ._position import Position, loaders_of

Phase = Literal["batch_end", "trained", "validation_end", "between", "cut_short", "epoch_end", "ended"]
"""In the order of the loop. Those that end in `_end` are within the hook of that name. An epoch is `cut_short` by
`max_steps` or `should_stop`."""

_AFTER_EPOCH = ("epoch_end", "ended")
_LATER_HOOKS = {"batch_end": "on_train_batch_end", "validation_end": "on_validation_end"}
"""Lightning calls these on the module after it has called all callbacks."""


@dataclass
class Resume:
    checkpoint: dict[str, Any]
    place: dict[str, Any]
    load_weights: Callable[[], None] | None = None
    """For a strategy whose weights and optimizers are not in `checkpoint`."""
    is_finished: bool = False
    should_stop: bool = False
    finish_saves: Callable[[Phase], None] = lambda _: None


class Loop:
    def __init__(self, trainer: Any, root: Any, callback: Any, patches: Patches, with_rng: bool) -> None:
        self._trainer, self._root, self._callback, self._with_rng = trainer, root, callback, with_rng
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._position = Position(self._loop, patches)
        self._watchers: list[gradients.StepWatcher] = []
        self._phase: Phase | None = None
        self.is_running = self._has_validated = self._has_captured = False
        self._warned: set[str] = set()
        self.resume: Resume | None = None
        self.at_rest: Callable[[Phase], None] = lambda _: None
        """It is called on every rank, wherever the loop is between two optimizer steps and in no hook."""
        self.at_end: Callable[[], None] = lambda: None
        patches.around(trainer._checkpoint_connector, "restore_training_state", self._restore_training_state)
        patches.around(self._loop, "run", self._run)
        patches.around(self._loop, "on_advance_end", self._end_epoch)
        patches.around(self._epoch_loop, "on_advance_end", self._end_batch)
        patches.around(self._epoch_loop.val_loop, "_on_evaluation_end", self._end_validation)

    def capture(self, saved_by: int | None) -> dict[str, Any] | None:
        """Every rank must call this, and rank 0 gets the states of all. `None` if the loop has no place to go on.

        `saved_by` is the position of the checkpoint callback that is saving.
        """
        trainer, phase = self._trainer, self._current_phase()
        if not phase:
            if self.is_running:
                self._warn("it was saved in the middle of a step or a validation\nhint: save in on_train_batch_end")
            return None
        is_within_epoch = phase not in _AFTER_EPOCH
        own = {
            "metrics": _metrics.capture(trainer, is_within_epoch),
            "loaders": self._loop._combined_loader._state_dicts() if trainer.global_rank else None,
            "position": self._position.state(is_within_epoch),
            "rng": rng.capture() if self._with_rng else None,
        }
        if not self._has_captured and (cause := self._position.why_inexact()):
            self._warn(cause)
        self._has_captured = True
        return {
            "phase": phase,
            "ranks": _gather(own, trainer),
            "gradients": self._pending_gradients(),
            "validation": [
                getattr(one, "_iterator", None) is not None for one in loaders_of(self._epoch_loop.val_loop)
            ],
            "saved_by": saved_by,
            "saved_at": [getattr(one, "_last_global_step_saved", None) for one in trainer.checkpoint_callbacks],
            "should_stop": bool(trainer.should_stop),
            "missed_hook": self._missed_hook(phase),
        }

    def warn_of_missed_hook(self, place: dict[str, Any]) -> None:
        if hook := place["missed_hook"]:
            self._warn(f"Lightning saves before it calls the module's {hook}\nhint: move that code into a Callback")

    def _warn(self, cause: str) -> None:
        if cause not in self._warned and self._trainer.is_global_zero:
            log.warning("a resume from step %d may not be exact: %s", self._trainer.global_step, cause)
        self._warned.add(cause)

    def _missed_hook(self, phase: Phase) -> str | None:
        hook = _LATER_HOOKS.get(phase)
        module = self._trainer.lightning_module
        is_missed = hook and getattr(type(module), hook) is not getattr(self._root.LightningModule, hook)
        return hook if is_missed else None

    def _pending_gradients(self) -> list[dict[int, Any]]:
        trainer = self._trainer
        is_automatic = trainer.lightning_module.automatic_optimization
        if is_automatic and not self._epoch_loop._should_accumulate():
            return []
        pending = [one.pending() for one in self._watchers]
        if trainer.world_size > 1 or trainer.strategy.handles_gradient_accumulation:
            if is_automatic or any(pending):
                self._warn(
                    "the gradients that the ranks are accumulating are not saved\n"
                    "hint: save and validate at multiples of accumulate_grad_batches"
                )
            return []
        return pending

    def _current_phase(self) -> Phase | None:
        epochs, batches = self._loop.epoch_progress.current, self._epoch_loop.batch_progress.current
        if not (self.is_running and self.is_real()) or epochs.ready > epochs.started:
            return None
        if epochs.processed == epochs.started:
            if epochs.started and self._must_stop() and not self._epoch_loop._num_ready_batches_reached():
                return "cut_short"
            return "epoch_end" if epochs.completed < epochs.processed else "ended"
        is_batch_end = self._trainer.training and batches.ready == batches.processed > batches.completed
        return self._phase or ("batch_end" if is_batch_end else None)

    def is_real(self) -> bool:
        """Lightning's tuners run the loop too, with callbacks of their own."""
        return any(one is self._callback for one in self._trainer.callbacks)

    def _must_stop(self) -> bool:
        trainer = self._trainer
        return bool(0 <= trainer.max_steps <= trainer.global_step or trainer.should_stop)

    def _rest(self, phase: Phase) -> None:
        if self.is_real() and (phase == "ended" or not self._epoch_loop._should_accumulate()):
            with Patches() as patches:
                patches.set(self, "_phase", phase)
                self.at_rest(phase)

    def _end_batch(self, stock: Any, *args: Any) -> None:
        self._rest("trained")
        self._has_validated = False
        stock(*args)
        if self._has_validated:
            self._rest("between")

    def _end_validation(self, stock: Any) -> None:
        self._has_validated = True
        with Patches() as patches:
            patches.set(self, "_phase", "validation_end")
            stock()

    def _end_epoch(self, stock: Any) -> None:
        stock()
        self._rest("ended")

    def _restore_training_state(self, stock: Any) -> None:
        trainer, resume = self._trainer, self.resume
        if not (resume and self.is_real()):
            stock()
            return
        # A tuner may have loaded a file of its own since.
        trainer._checkpoint_connector._loaded_checkpoint = resume.checkpoint
        stock()
        # This spares the sanity check, which an unbroken run would not make again.
        self._epoch_loop.val_loop._restarting = True

    def _run(self, stock: Any) -> None:
        if not self.is_real():
            stock()
            return
        resume, self.resume = self.resume, None
        with Patches() as patches:
            patches.set(self, "is_running", True)
            if not self._trainer.strategy.handles_gradient_accumulation:
                self._watchers = [gradients.StepWatcher(one) for one in self._trainer.optimizers]
            for watcher in self._watchers:
                patches.callback(watcher.close)
            if resume and resume.is_finished:
                self._restore_end(resume.place["ranks"])
                return
            if resume:
                self._run_from(resume, stock, patches)
            else:
                stock()
            self.at_end()

    def _restore_end(self, ranks: list[dict[str, Any]]) -> None:
        """What the script does after a `fit` that had finished must draw the numbers that it drew then."""
        self._forget_restart()
        own = ranks[self._trainer.global_rank % len(ranks)]
        _metrics.restore(self._trainer, {"latest": own["metrics"]["latest"]})
        if len(ranks) == self._trainer.world_size:
            rng.restore(own["rng"])

    def _run_from(self, resume: Resume, run: Any, patches: Patches) -> None:
        trainer, loop, place = self._trainer, self._loop, resume.place
        phase, ranks = place["phase"], place["ranks"]
        own = ranks[trainer.global_rank] if len(ranks) == trainer.world_size else None
        if not own and trainer.is_global_zero:
            log.warning(
                "the number of ranks was %d and is %d now, so the resume is not exact: the random streams start "
                "afresh, and the loaders skip as many batches as the epoch has had",
                *(len(ranks), trainer.world_size),
            )
        own_states = loop._combined_loader_states_to_load
        self._forget_restart()
        trainer.should_stop = resume.should_stop
        for index, (callback, step) in enumerate(zip(trainer.checkpoint_callbacks, place["saved_at"], strict=False)):
            if step is not None:
                callback._last_global_step_saved = trainer.global_step if index == place["saved_by"] else step
        _metrics.restore(trainer, {"latest": (own or ranks[0])["metrics"]["latest"]})
        if phase == "cut_short" and self._must_stop():
            phase = "ended"
        streams = own["rng"] if own and own["rng"] and self._with_rng else rng.capture()
        if own:
            own_states = own["loaders"] or own_states
            self._position.set_up(own["position"])
        else:
            loop.setup_data()
        self._set_up_validation(place["validation"])

        def restore() -> None:
            if own:
                self._position.restore(own["position"], own_states)
                _metrics.restore(trainer, own["metrics"])
            elif phase not in _AFTER_EPOCH:
                self._position.skip_trained()
            for optimizer, pending in zip(trainer.optimizers, place.pop("gradients"), strict=False):
                gradients.restore(optimizer, pending)
            rng.restore(streams)

        def start(stock: Any) -> None:
            stock()
            if phase in _AFTER_EPOCH:
                resume.checkpoint.clear()
                rng.restore(streams)
            else:
                self._finish_epoch(resume, phase, restore)

        if phase in _AFTER_EPOCH:
            if phase == place["phase"]:
                restore()
            if phase == "epoch_end":
                resume.finish_saves(phase)
                if self._epoch_loop._num_ready_batches_reached():
                    self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                loop.epoch_progress.increment_completed()
        else:
            _set_epoch(loop.epoch_progress, loop.epoch_progress.current.started - 1)
        patches.around(loop, "on_run_start", start)
        if phase not in _AFTER_EPOCH and self._must_stop() and loop.skip:
            # The last step is done, but not its validation, nor the end of its epoch.
            loop.reset()
            loop.on_run_start()
            loop.on_run_end()
        else:
            run()

    def _forget_restart(self) -> None:
        epoch_loop = self._epoch_loop
        parts = epoch_loop.val_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization
        for one in self._loop, epoch_loop, *parts:
            one._restarting = one._loaded_from_state_dict = one._resuming_from_checkpoint = False
        self._loop._combined_loader_states_to_load = []

    def _set_up_validation(self, has_workers: list[bool]) -> None:
        """Persistent workers draw their seed as they start, which they had done."""
        if has_workers:
            trainer, validation = self._trainer, self._epoch_loop.val_loop
            trainer.validating = True
            validation.setup_data()
            trainer.training = True
            for loader, has in zip(loaders_of(validation), has_workers, strict=False):
                if has:
                    iter(loader)

    def _finish_epoch(self, resume: Resume, phase: Phase, restore: Callable[[], None]) -> None:
        loop, epoch_loop = self._loop, self._epoch_loop
        loop.on_advance_start()
        if self._hooks_epoch_start():
            self._load_again(resume)
        resume.checkpoint.clear()
        with Patches() as patches:
            patches.set(epoch_loop, "_restarting", True)
            epoch_loop.on_run_start(loop._data_fetcher)
        restore()
        with Patches() as patches:
            patches.set(self, "_phase", phase)
            resume.finish_saves(phase)
        if phase == "batch_end":
            epoch_loop.batch_progress.increment_completed()
        if phase in ("batch_end", "trained"):
            epoch_loop.on_advance_end(loop._data_fetcher)
        elif phase == "validation_end":
            epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=True)
            epoch_loop._batches_that_stepped += not epoch_loop._should_accumulate()
        with Patches() as patches:
            patches.skip(epoch_loop, "reset")
            patches.skip(epoch_loop, "on_run_start")
            loop.advance()
        loop.on_advance_end()

    def _hooks_epoch_start(self) -> bool:
        root, trainer = self._root, self._trainer
        harmless = root.Callback, root.LightningModule, root.callbacks.TQDMProgressBar, root.callbacks.RichProgressBar
        hooks = {type(one).on_train_epoch_start for one in (trainer.lightning_module, *trainer.callbacks)}
        return not hooks <= {kind.on_train_epoch_start for kind in harmless}

    def _load_again(self, resume: Resume) -> None:
        """`on_train_epoch_start` has had to run again for what is not saved, and may have changed what is."""
        trainer, checkpoint = self._trainer, resume.checkpoint
        if resume.load_weights:
            resume.load_weights()
        else:
            trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
            trainer.strategy.load_optimizer_state_dict(checkpoint)
        for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        for callback in trainer.callbacks:
            state = checkpoint.get("callbacks", {}).get(callback.state_key)
            # Lightning's own take a load for the start of a restart.
            if state and not type(callback).__module__.startswith(self._root.__name__):
                callback.load_state_dict(state)


def _set_epoch(progress: Any, epoch: int) -> None:
    """As it was before that epoch began."""
    for name, count in vars(progress.current).items():
        setattr(progress.total, name, getattr(progress.total, name) + epoch - count)
        setattr(progress.current, name, epoch)


def _gather(own: Any, trainer: Any) -> list[Any]:
    if trainer.world_size == 1:
        return [own]
    gathered = [None] * trainer.world_size if trainer.is_global_zero else None
    sys.modules["torch"].distributed.gather_object(own, gathered)
    return gathered or []
