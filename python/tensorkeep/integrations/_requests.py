"""The causes for a save that a trainer does not know of: a signal to any rank, or a long time without one."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from .. import ranks
from ..signals import Signals


class Requests:
    """Every rank makes one as training begins, calls `poll` after each optimizer step, and then `close`."""

    def __init__(self, on_signal: bool | Iterable[int], seconds: float | None = None) -> None:
        self._signals, self._seconds = Signals(on_signal), seconds
        self._heard, self._last_save = 0, time.monotonic()
        self._group: Any = None
        self._asked: tuple[Any, Any] | None = None
        if (self._signals.is_wanted or seconds) and ranks.process_group(None):
            # On the trainer's own group, a message would wait for the device.
            self._group = sys.modules["torch.distributed"].new_group(backend="gloo")
        self.signal = 0
        """The signal that all ranks have agreed to stop for."""
        self.is_overdue = False
        self._signals.install(self._hear)

    def _hear(self, number: int) -> None:
        self._heard = number

    def saved(self) -> None:
        self._last_save, self.is_overdue = time.monotonic(), False
        self._answer()

    def poll(self, is_owed: bool = False) -> None:
        """Several ranks hear the answer one step later, so that none waits for another."""
        is_overdue = is_owed or (self._seconds is not None and time.monotonic() - self._last_save > self._seconds)
        if self._group is None:
            self.signal, self.is_overdue = self._heard, is_overdue
            return
        self.is_overdue |= self._answer()
        dist, own = (
            sys.modules["torch.distributed"],
            sys.modules["torch"].tensor([self._heard, is_overdue], device="cpu"),
        )
        self._asked = own, dist.all_reduce(own, dist.ReduceOp.MAX, self._group, async_op=True)

    def _answer(self) -> bool:
        """Takes the signal from the last message, and returns whether a save was overdue then."""
        asked, self._asked = self._asked, None
        if asked is None:
            return False
        asked[1].wait()
        signal, is_overdue = asked[0].tolist()
        self.signal = self.signal or signal
        return bool(is_overdue)

    def settle(self) -> None:
        """After the last step, when no further one would bring the answer."""
        self.poll()
        self._answer()

    def close(self) -> None:
        self._signals.uninstall()
