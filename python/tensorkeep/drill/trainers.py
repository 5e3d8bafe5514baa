"""Drills the trainers. Each saves once, at the base step, and is made to resume from there.

Their checkpoints hold times and paths, so what is compared is the model, the optimizers and the schedulers.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..integrations._launch import Launch
from ..store import Store
from .observer import Observer
from .trial import Trial, around, rank_and_size


def _report_step(trial: Trial, observer: Observer, step: int, parts: dict[str, Any]) -> None:
    """Every rank is asked for its state, since that may take all of them."""
    state, saved = {name: one.state_dict() for name, one in parts.items() if one is not None}, None
    if rank_and_size()[0] == 0:
        store = Store(trial.directory / "steps")
        saved = "steps", store.save(state, "steps", step=step, allow_pickle=True)
    trial.report_step(step, "", saved, observer.end_step())
    observer.expect_step()


def launch_for(trial: Trial) -> Launch:
    """A script that attaches nothing is drilled as `tensorkeep run --resume` would start it."""
    return Launch(Store(trial.work / "launched"), "drill", None, trial.directory)


def silence_accelerate() -> None:
    @around(sys.modules["accelerate.accelerator"].Accelerator, "__init__")
    def _(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.log_with = []


def _redirect(arguments: Any, trial: Trial) -> None:
    arguments.output_dir = str(trial.work / "output")
    arguments.report_to, arguments.push_to_hub = [], False


def redirect_training_arguments(trial: Trial) -> None:
    @around(sys.modules["transformers.training_args"].TrainingArguments, "__post_init__")
    def _(stock: Any, self: Any) -> None:
        _redirect(self, trial)
        stock(self)


def watch_transformers(trial: Trial, observer: Observer) -> None:
    library = sys.modules["transformers.trainer"]

    class Drill(library.TrainerCallback):  # type: ignore[misc, name-defined]
        def __init__(self, trainer: Any) -> None:
            self._trainer = trainer

        def _parts(self) -> dict[str, Any]:
            trainer = self._trainer
            optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            return {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            observer.saved_by_trainer = list(self._parts().values())
            observer.callbacks = list(self._trainer.callback_handler.callbacks)
            trial.report("resumed", step=state.global_step or None)
            observer.expect_step()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if trial.base is None and state.global_step >= trial.at:
                trial.set_base(state.global_step)
                control.should_save = True
                observer.expect_step()
            elif trial.is_compared(state.global_step):
                trial.keep_base(lambda: self._trainer._tensorkeep._settle(self._trainer, wait=True))
                _report_step(trial, observer, state.global_step, self._parts())

    @around(library.Trainer, "__init__")
    def _(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        # The script may have changed its arguments since it made them.
        if arguments := inspect.signature(stock).bind_partial(self, *args, **kwargs).arguments.get("args"):
            _redirect(arguments, trial)
        stock(self, *args, **kwargs)
        for callback in list(self.callback_handler.callbacks):
            if type(callback).__module__.startswith("transformers.integrations"):
                self.remove_callback(callback)

    @around(library.Trainer, "train")
    def _(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        is_attached = hasattr(self, "_tensorkeep")
        if is_attached and self.args.save_strategy == "no":
            trial.refuse('the trainer has save_strategy="no", so it has nothing to resume from', "let it save")
        trial.begin()
        self.add_callback(Drill(self))
        if is_attached:
            return stock(self, *args, **kwargs)
        call = inspect.signature(stock).bind(self, *args, **kwargs)

        def train(source: Any) -> Any:
            call.arguments["resume_from_checkpoint"] = source
            return stock(*call.args, **call.kwargs)

        return _launched.train(launch_for(trial), self, train, None)

    from ..integrations.transformers import _launched
    from ..integrations.transformers._session import Session

    @around(Session, "training")
    def _(stock: Any, self: Session, trainer: Any, source: Any) -> Any:
        return stock(self, trainer, trial.resumes or None)


def watch_lightning(package: str, trial: Trial, observer: Observer) -> None:
    root = sys.modules[package]
    base_file = trial.work / "base.ckpt"

    class NoLogger(root.loggers.logger.DummyLogger):  # type: ignore[misc, name-defined]
        @property
        def save_dir(self) -> str:
            return str(trial.directory)

    class Drill(root.callbacks.Checkpoint):  # type: ignore[misc, name-defined]
        """As a `Checkpoint`, it comes after all other callbacks."""

        def __init__(self, saves_within_epochs: bool, is_launched: bool = False) -> None:
            self._saves_within_epochs, self._is_launched, self._last_step = saves_within_epochs, is_launched, 0

        def _parts(self, trainer: Any) -> dict[str, Any]:
            parts = {"model": trainer.lightning_module}
            schedulers = [one.scheduler for one in trainer.lr_scheduler_configs]
            for name, all_ in ("optimizer", trainer.optimizers), ("scheduler", schedulers):
                parts |= {f"{name}_{index}" if index else name: one for index, one in enumerate(all_)}
            return parts

        def on_train_start(self, trainer: Any, module: Any) -> None:
            observer.saved_by_trainer, observer.callbacks = list(self._parts(trainer).values()), trainer.callbacks
            self._last_step = trainer.global_step
            trial.report("resumed", step=trainer.global_step or None)
            observer.expect_step()
            if self._is_launched:
                # It saves where a signal would make it.
                io = trainer.strategy.checkpoint_io
                io._loop.at_rest = lambda _: self._save_base(trainer, lambda: io._save_own(trainer))

        def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
            step, before, self._last_step = trainer.global_step, self._last_step, trainer.global_step
            if step != before and trial.is_compared(step):
                _report_step(trial, observer, step, self._parts(trainer))
            elif step != before and self._saves_within_epochs:
                self._save_base(trainer, lambda: trainer.save_checkpoint(base_file))

        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            if not self._is_launched:
                self._save_base(trainer, lambda: trainer.save_checkpoint(base_file))

        def _save_base(self, trainer: Any, save: Callable[[], None]) -> None:
            if trial.base is None and trainer.global_step >= trial.at:
                trial.set_base(trainer.global_step)
                save()
                trial.keep_base(lambda: trainer.strategy.checkpoint_io._files.settle(wait=True))
                observer.expect_step()

    @around(root.Trainer, "__init__")
    def _(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        logger = kwargs.get("logger") is not False and NoLogger()
        stock(self, *args, **kwargs | {"logger": logger, "default_root_dir": str(trial.work / "output")})
        for callback in self.checkpoint_callbacks:
            callback.dirpath = str(trial.work / "output")

    @around(root.Trainer, "fit")
    def _(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        from ..integrations.lightning import CheckpointIO, _launched

        call = inspect.signature(stock).bind(self, *args, **kwargs)

        def fit(source: object) -> Any:
            call.arguments["ckpt_path"] = source
            return stock(*call.args, **call.kwargs)

        if _launched.is_trial(self):
            return stock(self, *args, **kwargs)
        if not isinstance(self.strategy._checkpoint_io, CheckpointIO):
            if cause := _launched.why_unsupported(self):
                trial.refuse(cause.partition("\n")[0], "see docs/reference/lightning.md for what is supported")
            trial.begin()
            self.callbacks.append(Drill(saves_within_epochs=False, is_launched=True))
            return _launched.fit(launch_for(trial), self, fit, None)
        if not self.checkpoint_callbacks:
            trial.refuse("the trainer has no ModelCheckpoint, so it has nothing to resume from", "give it one")
        trial.begin()
        saves_within_epochs = _saves_within_epochs(self)
        if not saves_within_epochs:
            _end_epochs_early(self, trial)
        self.callbacks.append(Drill(saves_within_epochs))
        return fit(str(base_file) if trial.resumes else None)


def _saves_within_epochs(trainer: Any) -> bool:
    schedules = ("_every_n_train_steps", "_train_time_interval")
    is_scheduled = any(getattr(one, name, None) for one in trainer.checkpoint_callbacks for name in schedules)
    return is_scheduled or repr(trainer.val_check_interval) != "1.0"


def _end_epochs_early(trainer: Any, trial: Trial) -> None:
    """A script that saves only between epochs is drilled there, so an epoch must take just a few steps."""
    limits = {"limit_train_batches": trial.at * trainer.accumulate_grad_batches, "limit_val_batches": 2}
    for name, batches in limits.items():
        own = getattr(trainer, name)
        setattr(trainer, name, min(own, batches) if type(own) is int or not own else batches)
    if trainer.max_epochs not in (None, -1):
        trainer.fit_loop.max_epochs = max(trainer.max_epochs, trial.at + trial.steps)
