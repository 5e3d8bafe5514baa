"""Notes the signals with which a scheduler asks a job to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from .errors import Invalid


class Signals:
    """Once installed, it reports each of the wanted signals."""

    def __init__(self, wanted: bool | int | Iterable[int] | None) -> None:
        self.wanted = _signals_of(wanted)
        self.is_wanted = bool(self.wanted)
        self._earlier: dict[int, Any] = {}
        self._pid = os.getpid()
        self._report: Callable[[int], None] | None = None
        if self.wanted and threading.current_thread() is not threading.main_thread():
            raise Invalid(
                "on_signal works only on the main thread\n"
                "hint: make the Checkpointer there; under Ray Train, which has its own thread, save with every= instead"
            )

    def install(self, report: Callable[[int], None]) -> None:
        self._report = report
        for number in self.wanted:
            self._earlier[number] = signal.signal(number, self._handle) or signal.SIG_DFL

    def uninstall(self) -> None:
        """A handler that was set after ours stays, and may go on calling ours, which then only passes signals on."""
        self._report = None
        if threading.current_thread() is threading.main_thread():
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier.get(number)
        # A forked child never ticks, and must stay as easy to stop as it would be without us.
        if self._report and os.getpid() == self._pid:
            self._report(number)
            if callable(earlier) and earlier is not signal.default_int_handler:
                earlier(number, frame)
        elif callable(earlier):
            earlier(number, frame)
        elif earlier == signal.SIG_DFL and signal.getsignal(number) == self._handle:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _named(*names: str) -> set[int]:
    """Windows has few of them."""
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


USUAL = _named("SIGTERM", "SIGUSR1")


def _signals_of(wanted: bool | int | Iterable[int] | None) -> list[int]:
    if wanted is None or isinstance(wanted, bool):
        return list(USUAL) if wanted else []
    numbers = list(wanted) if isinstance(wanted, Iterable) else [wanted]
    catchable = signal.valid_signals() - _named("SIGKILL", "SIGSTOP")
    if not all(isinstance(number, int) and number in catchable for number in numbers):
        raise Invalid(
            f"on_signal is {wanted!r}\nhint: give True, or signals that can be caught, as in [signal.SIGTERM]"
        )
    return list(dict.fromkeys(numbers))
