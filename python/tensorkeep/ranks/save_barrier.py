"""Lets any rank call for a tick at which all stop to decide together. Other ticks exchange nothing."""

import threading

from ..errors import TensorkeepError
from .link import Link

_GRACE = 2.0
"""Seconds for which messages that are on their way may still arrive, once a rank is gone."""


class SaveBarrier:
    """A thread on each rank asks a few times a second whether any wants to meet.

    If one does, they hold their ticks for a moment, and settle on the first that no rank has passed.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._interval = 0.05 + link.count / 1000
        self._changed = threading.Condition()
        self._passed = 0
        self._settled: set[int] = set()
        self._is_wanted = False
        self._failure: TensorkeepError | None = None
        self._hurry, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._ask, name="tensorkeep-ranks", daemon=True)

    def pass_tick(self, wants: bool, at_once: bool) -> bool:
        """Whether all meet at this tick. With `at_once` they do, unless another rank is past it already."""
        with self._changed:
            if not self._passed:
                self._start()
            if (wants or at_once) and not self._settled:
                self._is_wanted = True
                self._hurry.set()
                self._changed.wait_for(lambda: not at_once or self._settled or self._failure)
                if at_once and self._failure and not self._settled:
                    raise self._failure
            self._passed += 1
            if self._passed not in self._settled:
                return False
            self._settled.remove(self._passed)
            return True

    def stop(self) -> None:
        """The link must be closed first."""
        self._stopped.set()
        self._hurry.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _start(self) -> None:
        try:
            if self._thread.ident is None:
                self._thread.start()
        except BaseException:
            # The others' threads would wait for this one.
            self._link.close()
            raise

    def _ask(self) -> None:
        try:
            while True:
                self._hurry.wait(self._interval)
                self._hurry.clear()
                if self._link.maximum(self._is_wanted):
                    with self._changed:
                        self._settled.add(self._link.maximum(self._passed + 1))
                        self._is_wanted = False
                        self._changed.notify_all()
        except TensorkeepError as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()
        # Only the neighbours of a lost rank notice, and the others wait for them.
        self._stopped.wait(_GRACE)
        self._link.close()
