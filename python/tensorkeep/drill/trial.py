"""One start of the script: its scratch directory, the steps that it has reached, and its end."""

import functools
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..records import Checkpoint

_STOPPED = 75
"""The exit status. It is not 0, so that a shell does not go on to what follows a finished training."""

_WAIT_FOR_RANKS = 60.0


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method by the decorated function, which gets the stock method as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: function(stock, *args, **kwargs)))

    return replace


def rank_and_size() -> tuple[int, int]:
    dist: Any = sys.modules.get("torch.distributed")
    return (
        (dist.get_rank(), dist.get_world_size()) if dist and dist.is_available() and dist.is_initialized() else (0, 1)
    )


class Trial:
    def __init__(self, scratch: str, trial: str, at: int, steps: int, base: int | None) -> None:
        self.scratch, self.at, self.steps = Path(scratch), at, steps
        self.directory, self.work = self.scratch / trial, self.scratch / "work"
        self.resumes, self.base = base is not None, base
        """The base is the first step from `at` on at which the script can save."""
        self.has_begun = False
        self._reached: list[int] = []
        self._has_kept_base = self.resumes
        # A launcher may start a worker again once it has been stopped.
        if (self.directory / "over").exists():
            os._exit(_STOPPED)

    def report(self, event: str, **fields: Any) -> None:
        with open(self.directory / "events", "ab", buffering=0) as events:
            events.write(json.dumps({"event": event, **fields}).encode() + b"\n")

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.report("began")

    def set_base(self, step: int) -> None:
        self.base = step
        self.report("base", step=step)

    def is_compared(self, step: int) -> bool:
        """A resumed script may be at any step, and that is for the comparison to find."""
        return self.base is not None and (step > self.base or (self.resumes and step != self.base))

    def keep_base(self, wait_for_saves: Callable[[], None]) -> None:
        """Copies what a crash after the base step would have left. This comes before anything of the next is saved."""
        if self._has_kept_base:
            return
        self._has_kept_base = True
        wait_for_saves()
        if rank_and_size()[0] == 0:
            shutil.copytree(self.work, self.scratch / "base", copy_function=_link_or_copy, ignore=_in_progress)

    def report_step(
        self, step: int, prefix: str, saved: tuple[str, Checkpoint] | None, observed: dict[str, Any]
    ) -> None:
        rank = rank_and_size()[0]
        # The working directory moves into the trial's own once the trial is over.
        checkpoint = (saved[0].removeprefix(f"{self.scratch}{os.sep}"), saved[1].id) if saved else None
        self.report("step", step=step, rank=rank, prefix=prefix, checkpoint=checkpoint, **observed)
        if not prefix:
            self._reached.append(step)
            if len(self._reached) >= self.steps:
                self.finish()

    def finish(self) -> NoReturn:
        """A launcher ends all ranks once one has exited, so each first waits until all have reported."""
        rank, size = rank_and_size()
        (self.directory / f"done-{rank}").touch()
        deadline = time.monotonic() + _WAIT_FOR_RANKS
        while len(list(self.directory.glob("done-*"))) < size and time.monotonic() < deadline:
            time.sleep(0.02)
        self.report("done")
        self._exit()

    def refuse(self, message: str, hint: str) -> NoReturn:
        self.report("refused", message=message, hint=hint)
        self._exit()

    def _exit(self) -> NoReturn:
        """An exception would run the script's `finally` blocks, which may well save or upload a model."""
        (self.directory / "over").touch()
        multiprocessing = sys.modules.get("multiprocessing")
        for worker in multiprocessing.active_children() if multiprocessing else ():
            worker.kill()
        os._exit(_STOPPED)


def _link_or_copy(source: str, target: str) -> None:
    """A store's packs never change."""
    (os.link if Path(source).parent.name == "packs" else shutil.copy)(source, target)


def _in_progress(directory: str, names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".tmp")]
