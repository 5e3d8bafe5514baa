"""Drills a loop that has a `Checkpointer`. Any tick may be the one that saves, so from the base step on each does."""

import operator
import sys
import weakref
from typing import Any

from ..checkpointer import Checkpointer
from .observer import Observer
from .trial import Trial, around


def watch_checkpointers(trial: Trial, observer: Observer) -> None:
    # The last step that each has saved. The first to tick or save is the one whose steps are counted.
    last_steps: weakref.WeakKeyDictionary[Checkpointer, int] = weakref.WeakKeyDictionary()
    restored: weakref.WeakKeyDictionary[Checkpointer, int | None] = weakref.WeakKeyDictionary()
    own: weakref.WeakSet[Checkpointer] = weakref.WeakSet()
    counted_run: list[str] = []
    stock_save = Checkpointer.save

    @around(Checkpointer, "__init__")
    def _(stock: Any, self: Checkpointer, *args: Any, **options: Any) -> None:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        is_of_trainer = caller in (
            "tensorkeep.integrations._saver",
            "tensorkeep.integrations._attempt",
            "tensorkeep.internal",
        )
        stock(self, *args, **options if is_of_trainer else options | {"keep": "all"})
        if not is_of_trainer and options.get("enabled", True):
            own.add(self)
            observer.registries.add(self._registry)

    @around(Checkpointer, "restore")
    def _(stock: Any, self: Checkpointer, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        restored[self] = result and result.step
        observer.expect_step()
        return result

    def wait_for_saves() -> None:
        for ckpt in list(last_steps):
            ckpt.wait()

    def begin_step(ckpt: Checkpointer, step: int) -> bool:
        """Returns whether the step is a new one that the drill wants saved."""
        if not counted_run:
            counted_run.append(ckpt._run)
            trial.begin()
            trial.report("resumed", step=restored.get(ckpt))
            if trial.resumes and restored.get(ckpt) is None:
                trial.finish()
        if step == last_steps.get(ckpt, restored.get(ckpt)):
            return False
        if trial.base is None and step >= trial.at and ckpt._run == counted_run[0]:
            trial.set_base(step)
        if trial.is_compared(step):
            trial.keep_base(wait_for_saves)
        return trial.base is not None

    def end_step(ckpt: Checkpointer, step: int, pending: Any) -> None:
        last_steps[ckpt], checkpoint = step, pending.result()
        is_counted = ckpt._run == counted_run[0]
        if trial.is_compared(step):
            saved = (ckpt.store.location, checkpoint) if ckpt._registry.rank == 0 else None
            observed = observer.end_step() if is_counted else {"before": {}, "after": {}}
            trial.report_step(step, "" if is_counted else f"{ckpt._run}:", saved, observed)
        if is_counted:
            observer.expect_step()

    ticking: set[int] = set()

    @around(Checkpointer, "tick")
    def _(stock: Any, self: Checkpointer, step: Any, metrics: Any = None) -> Any:
        if self not in own or not begin_step(self, step := operator.index(step)):
            return stock(self, step, metrics)
        ticking.add(id(self))
        try:
            pending = stock(self, step, metrics)
        finally:
            ticking.discard(id(self))
        end_step(self, step, pending or stock_save(self))
        return pending

    @around(Checkpointer, "save")
    def _(stock: Any, self: Checkpointer, step: Any = None, **details: Any) -> Any:
        number = self.step if step is None else operator.index(step)
        is_wanted = self in own and id(self) not in ticking and begin_step(self, number)
        pending = stock(self, step, **details)
        if is_wanted:
            end_step(self, number, pending)
        return pending
