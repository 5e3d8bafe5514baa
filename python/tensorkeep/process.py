"""What an attempt records of this process, and how it ends when nobody closes it."""

import contextlib
import gc
import logging
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from . import _engine, arguments
from .errors import TensorkeepError
from .points import Points
from .signals import Signals

_LIBRARIES = (
    *("torch", "numpy", "jax", "lightning", "pytorch_lightning", "transformers", "sklearn", "xgboost", "lightgbm"),
    *("accelerate", "peft", "trl", "sentence_transformers", "diffusers", "keras", "tensorflow", "catboost", "fastai"),
)


def versions() -> dict[str, str]:
    """Of Python, and of the libraries that have been imported."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"python": sys.version.split()[0]} | {name: str(version) for name, version in found.items() if version}


def describe() -> dict[str, Any]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return {
        "command": [arguments.printable(word) for word in sys.orig_argv],
        "directory": (script and os.path.dirname(script)) or ".",
        "versions": versions(),
    }


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A save's many short-lived objects would set off full collections, which pause longer than the save does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


Errors = tuple[BaseException | None, BaseException | None]


def errors() -> Errors:
    """The exception that is being raised or handled, and the last one that nobody caught."""
    return sys.exception(), vars(sys).get("last_value")


def error_since(before: Errors) -> BaseException | None:
    """An exception that may have broken off a step. Those of `before` have not: a whole loop may run in an `except`."""
    handled, uncaught = errors()
    # The end of the data comes between two steps.
    if handled is not None and handled is not before[0] and not isinstance(handled, StopIteration):
        return handled
    # In a notebook or at a prompt, most errors are slips in some other line.
    if uncaught is not before[1] and (isinstance(uncaught, KeyboardInterrupt) or not hasattr(sys, "ps1")):
        return uncaught
    return None


def close_when_forgotten(owner: object, attempt: _engine.Attempt, points: Points, signals: Signals) -> None:
    """Waits for the save in flight when `owner` is collected or the process exits, and logs a failure."""
    finalizer = weakref.finalize(owner, _close, attempt, points, signals, getattr(sys, "last_value", None))
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        # Its forked children leave without running the usual exit handlers.
        sys.modules["multiprocessing.util"].Finalize(None, finalizer, exitpriority=0)


def _close(attempt: _engine.Attempt, points: Points, signals: Signals, error_before: object) -> None:
    signals.uninstall()
    crashed = getattr(sys, "last_value", None) is not error_before
    try:
        points.catch_up(wait=True)
        attempt.close("preempted" if attempt.was_asked_to_stop() else "failed" if crashed else "finished")
    except (TensorkeepError, MemoryError) as error:
        logging.getLogger("tensorkeep").error("a background save failed: %s", error)
