"""Lets the walks over values recurse as deeply as values may nest, however deep their caller's stack is already."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._engine import MAX_DEPTH

P = ParamSpec("P")
T = TypeVar("T")

SHALLOW = 8
"""A walk that goes no deeper than this needs no more room."""

_FRAMES = 10 * MAX_DEPTH


class _Room:
    """The recursion limit is the whole process's, so the first walk raises it and the last puts it back."""

    def __init__(self) -> None:
        self._walks = self._before = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._walks:
                self._before = sys.getrecursionlimit()
                sys.setrecursionlimit(self._raised())
            self._walks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._walks -= 1
            if not self._walks and sys.getrecursionlimit() == self._raised():
                sys.setrecursionlimit(self._before)

    def _raised(self) -> int:
        return min(self._before + _FRAMES, 2**31 - 1)


_room = _Room()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_room.renew_lock)


def with_room(walk: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(walk)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with _room:
            return walk(*args, **kwargs)

    return call
