"""Hands logged values to the engine. One that a device is still computing is read later, so logging never waits."""

import collections
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import _engine, arguments
from .arguments import Metrics
from .errors import Invalid

log = logging.getLogger("tensorkeep")

_MAX_NAME = 256
"""So many characters fit in a name whatever their encoding."""

_MAX_UNREAD = 10_000
"""A device that is this many calls behind is waited for."""


@dataclass(slots=True)
class _Unread:
    is_ready: Callable[[], bool]
    read: Callable[[], Any]


@dataclass(slots=True)
class _Call:
    values: dict[str, _Unread]
    step: int
    time: float
    is_tick: bool


class Points:
    def __init__(self, recorder: _engine.Recorder) -> None:
        self.recorder = recorder
        self.unread: collections.deque[_Call] = collections.deque()
        self._of_tick: tuple[int, dict[str, float]] = (-1, {})
        self._lock = threading.RLock()

    def log(self, metrics: Metrics | None, step: int | None) -> None:
        step = arguments.optional_count("step", step)
        numbers, unread = _split(metrics)
        self.catch_up()
        if unread or not (self.recorder.quick_log(numbers, step) if numbers else True):
            step = self.recorder.step_for([*numbers, *unread], step)
            self.recorder.log_at(numbers, step, time.time())
            if unread:
                self.unread.append(_Call(unread, step, time.time(), is_tick=False))

    def split_tick(self, step: int, metrics: Metrics | None, ranked_by: str | None) -> dict[str, float]:
        """Returns the metrics that the tick gets. The others are recorded once they are ready."""
        numbers, unread = _split(metrics, ranked_by)
        if unread:
            self.recorder.step_for(list(unread), step)
            self.unread.append(_Call(unread, step, time.time(), is_tick=True))
        return numbers

    def of_tick(self, step: int) -> dict[str, float]:
        """Reads all values, and returns those that the last tick has left out, if it was at `step`."""
        self.catch_up(wait=True)
        (ticked, numbers), self._of_tick = self._of_tick, (-1, {})
        return numbers if ticked == step else {}

    def catch_up(self, wait: bool = False) -> None:
        """Records the values that are ready, or all."""
        with self._lock:
            while self.unread:
                call, numbers = self.unread[0], {}
                try:
                    must_wait = wait or len(self.unread) > _MAX_UNREAD
                    if not (must_wait or all(value.is_ready() for value in call.values.values())):
                        return
                    numbers = arguments.metrics({name: value.read() for name, value in call.values.items()})
                except (RuntimeError, Invalid) as error:
                    log.warning("the values of step %d cannot be read from the device: %s", call.step, error)
                self.unread.popleft()
                self.recorder.log_at(numbers, call.step, call.time)
                if call.is_tick:
                    ticked, known = self._of_tick
                    self._of_tick = call.step, (known if ticked == call.step else {}) | numbers


def numbers_in(logged: Mapping[Any, Any]) -> dict[str, Any]:
    """What can be a point among the things that another library is given to log. Nested names are joined by dots."""
    return dict(_numbers_in(logged, ""))


def _numbers_in(logged: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in logged.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{name}.")
        elif (
            0 < len(name) <= _MAX_NAME
            and name.isprintable()
            and (isinstance(value, int | float) or _is_one_number(value))
        ):
            yield name, value


def _is_one_number(value: Any) -> bool:
    with contextlib.suppress(AttributeError, TypeError):
        kind = getattr(value.dtype, "kind", "c" if getattr(value.dtype, "is_complex", False) else "f")
        return hasattr(value, "item") and all(size == 1 for size in value.shape) and kind not in "cOSUMm"
    return False


def _split(metrics: Metrics | None, needed_now: str | None = None) -> tuple[dict[str, float], dict[str, _Unread]]:
    unread = {}
    for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
        if type(value) is not float and name != needed_now and (later := _read_later(value)):
            unread[arguments.text("a metric's name", name)] = later
    if metrics and unread:
        metrics = {name: value for name, value in metrics.items() if name not in unread}
    return arguments.metrics(metrics), unread


def _read_later(value: Any) -> _Unread | None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda and _is_one_number(value):
        # The copy is made in stream order, so the script may overwrite the tensor at once.
        copy, copied = value.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record(torch.cuda.current_stream(value.device))
        return _Unread(copied.query, lambda: copied.synchronize() or copy)
    is_jax = jax and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if is_jax and _is_one_number(value) and not value.is_ready():
        # The script may donate its own array to the next step.
        copy = value.copy()
        return _Unread(copy.is_ready, lambda: copy)
    return None
