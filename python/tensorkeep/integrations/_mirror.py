"""Removes from a mirror what a trainer has removed, which no rule of retention would."""

import contextlib
import logging
import threading

from .. import internal
from ..errors import Conflict, NotFound, TensorkeepError
from ..records import Checkpoint
from ..store import Store

log = logging.getLogger("tensorkeep")


class Removals:
    """A checkpoint goes only once the mirror has one that is as new as what replaced it."""

    def __init__(self, mirror: Store, run: str) -> None:
        self._mirror, self._run = mirror, run
        self._waiting: dict[str, Checkpoint] = {}
        self._thread: threading.Thread | None = None
        self._has_removed = False

    def add(self, checkpoint: str, newest: Checkpoint) -> None:
        """Training does not wait for the mirror."""
        self._waiting[checkpoint] = newest
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._try_to_remove, name="tensorkeep-removals")
            self._thread.start()

    def finish(self) -> None:
        if self._thread:
            self._thread.join()
        try:
            self._remove()
            if self._has_removed:
                self._has_removed = False
                self._mirror.gc()
        except TensorkeepError as error:
            log.warning("could not delete old checkpoints from the mirror: %s", error)

    def _try_to_remove(self) -> None:
        # The mirror's worker reports an outage, and the next removal tries again.
        with contextlib.suppress(TensorkeepError):
            self._remove()

    def _remove(self) -> None:
        waiting = dict(self._waiting)
        there = internal.resumable(self._mirror, self._run) if waiting else []
        for checkpoint, newest in waiting.items():
            if there and there[0].created >= newest.created:
                with contextlib.suppress(Conflict, NotFound):
                    self._mirror.remove(checkpoint)
                    self._has_removed = True
                del self._waiting[checkpoint]
