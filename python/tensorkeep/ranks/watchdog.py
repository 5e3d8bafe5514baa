"""Ends a wait for other ranks once none of them has been at work for too long."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_KEY = "heartbeats"

_BEATS_PER_TIMEOUT = 10


class Watchdog:
    """A rank that saves, restores or copies counts up a heartbeat in the group's store, for those that wait.

    Gloo's own timeout would not do: it cannot be put off once a wait has begun.
    """

    def __init__(self, store: Any, timeout: float, give_up: Callable[[], None]) -> None:
        self._store, self._timeout, self._give_up = store, timeout, give_up
        self._works: list[None] = []
        self._waits: list[float] = []
        """When each began."""
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="tensorkeep-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The others wait for as long as this takes. Time in which this rank itself is `waiting` does not count."""
        self._works.append(None)
        try:
            yield
        finally:
            self._works.pop()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._waits.append(began := time.monotonic())
        try:
            yield
        finally:
            self._waits.remove(began)

    def _watch(self) -> None:
        beats, last_heard = 0, 0.0
        while not self._stopped.wait(self._timeout / _BEATS_PER_TIMEOUT):
            began = min(self._waits.copy(), default=None)
            if began is None and not self._works:
                continue
            # The store may have gone with the rank that served it.
            with contextlib.suppress(RuntimeError):
                if (now := self._store.add(_KEY, int(began is None))) != beats:
                    beats, last_heard = now, time.monotonic()
            if began is not None and time.monotonic() - max(began, last_heard) > self._timeout:
                self._give_up()
