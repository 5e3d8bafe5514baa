"""A loader's workers, made to survive the signals that ask training to stop, and to end with their parent.

Schedulers signal the whole process group, and a worker that dies of it takes the main process down before it can
save. But SIGTERM is also how multiprocessing ends workers at exit, so each one watches a pipe for that instead.
"""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ..signals import USUAL as SIGNALS

PARENT_CHECK_SECONDS = 0.5


class StandIn:
    """A dataset that wraps the user's, and that `get_worker_info` must not show."""

    dataset: Any


class Workers:
    """Starts and stops the workers, if any, of a loader that nobody else iterates."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._user_init = loader.worker_init_fn
        self._stop: Callable[[], object] | None = None
        loader._iterator = None
        loader.in_order = True

    def start_epoch(self) -> Iterator[Any]:
        loader = self._loader
        if loader.num_workers == 0 or self._stop is not None:
            return iter(loader)

        reader, writer = multiprocessing.Pipe(duplex=False)
        loader.worker_init_fn = _WorkerInit(os.getpid(), reader, self._user_init)
        if sys.platform == "win32":
            self._stop = util.Finalize(self, _stop, (started := iter(loader), reader, writer), exitpriority=0)
            return started
        # Workers inherit the mask, which covers them until they have handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        iterator = None
        try:
            if _start_method(loader) != "fork":
                # The signals would kill a fork server, and its workers with it.
                loader.multiprocessing_context = "spawn"
                # Starting the tracker, as the first queue would, unblocks SIGTERM.
                resource_tracker.ensure_running()
                signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            iterator = iter(loader)
            return iterator
        finally:
            # Also runs when `self` is collected, and at exit just before multiprocessing joins its children.
            self._stop = util.Finalize(self, _stop, (iterator, reader, writer), exitpriority=0)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def finish_epoch(self) -> None:
        if not self._loader.persistent_workers:
            self.stop()

    def stop(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            stop()
        self._loader._iterator = None


def surviving(user_init: Callable[[int], None] | None) -> Callable[[int], None]:
    """The `worker_init_fn` for a loader whose workers somebody else starts and stops."""
    return user_init if isinstance(user_init, _WorkerInit) else _WorkerInit(os.getpid(), _exit(os.getpid()), user_init)


@functools.cache
def _exit(pid: int) -> Connection:
    """Can be read from once this process exits."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    util.Finalize(None, _stop, (None, reader, writer), exitpriority=0)
    return reader


def _start_method(loader: DataLoader[Any]) -> str | None:
    method: str | None = (loader.multiprocessing_context or multiprocessing).get_start_method()
    return method


def _stop(iterator: object, reader: Connection, writer: Connection) -> None:
    try:
        # First, because a worker that exits abruptly may hold a lock that this needs. Not at exit: the queues
        # are closed by then, and it would wait ten seconds for each worker.
        if hasattr(iterator, "_shutdown_workers") and not util.is_exiting():
            iterator._shutdown_workers()
    finally:
        # Closing alone would go unseen: forked processes hold the writing end too.
        with reader, writer:
            writer.send_bytes(b"")


@dataclass
class _WorkerInit:
    parent: int
    stop: Connection
    user_init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        threading.Thread(target=self._exit_with_parent, name="tensorkeep-parent", daemon=True).start()
        if sys.platform != "win32":
            for number in SIGNALS:
                # Not SIG_IGN, which the programs that a dataset runs would inherit.
                signal.signal(number, lambda *_: None)
                signal.siginterrupt(number, False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

        info = get_worker_info()
        if info is not None and isinstance(info.dataset, StandIn):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.user_init is not None:
            self.user_init(worker)

    def _exit_with_parent(self) -> None:
        while os.getppid() == self.parent and not self.stop.poll(PARENT_CHECK_SECONDS):
            pass
        # torch reports any other status as a crash.
        os._exit(0)
