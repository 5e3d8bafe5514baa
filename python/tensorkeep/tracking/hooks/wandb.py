"""The numbers that are given to `wandb.log`, which is a method of the present run."""

import contextlib
import weakref
from typing import Any

from ..hook import Call, Hook, Logged

_next_steps: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def _logged(call: Call) -> Logged:
    """Counts steps as wandb does. Asking its run each time would wait for another process."""
    run, given = call["self"], call["step"]
    if run not in _next_steps:
        _next_steps[run] = 0
        # A run that several processes share has no step.
        with contextlib.suppress(Exception):
            _next_steps[run] = int(run.step)
    step = _next_steps[run] if given is None else int(given)
    commits = given is None if call["commit"] is None else call["commit"]
    _next_steps[run] = max(_next_steps[run], step + bool(commits))
    return call["data"], step


HOOKS = [Hook("wandb.sdk.wandb_run:Run.log", "log", logged=_logged)]
