"""A private gloo group. On the user's group, our messages would pair up with those of training, and spoil its sums."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import TensorkeepError
from .watchdog import Watchdog

_TIMEOUT = timedelta(minutes=30)
_NO_TIMEOUT = timedelta(days=365)
_SECONDS_TO_CLOSE = 5
_SAVES, _CALLS, _UNANSWERED = 1, 2, 3


class GlooGroup:
    """Carries the engine's messages between ranks. What they say is the engine's business.

    It has two channels, so that a save in the background never mixes with the calls of the training thread.
    """

    def __init__(self, group: Any, owner: object) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._owner, self._pid = weakref.ref(owner), os.getpid()
        self._daemon: threading.Thread | None = None
        # `new_group` will not do: ranks outside `group` would have to call it, and `destroy_process_group` ends it.
        store = group.get_group_store()
        prefix = f"tensorkeep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        serial = store.add(f"{prefix}/groups of {self.rank}", 1)
        own_store = dist.PrefixStore(f"{prefix}/{serial}", store)  # type: ignore[attr-defined]
        self._backend: Any = dist.ProcessGroupGloo(own_store, self.rank, self.size, _TIMEOUT)
        self.saves, self.calls = Channel(self, _SAVES), Channel(self, _CALLS)
        self.watchdog = Watchdog(own_store, _TIMEOUT.total_seconds(), self.disconnect)
        self.watchdog.start()

    @contextlib.contextmanager
    def connection_to(self, whom: str) -> Iterator[Any]:
        """The backend, with its failures explained."""
        try:
            if (backend := self._backend) is None:
                raise RuntimeError("the connection is closed")
            yield backend
        except RuntimeError as error:
            raise TensorkeepError(
                f"rank {self.rank} has lost contact with {whom}, which failed, left, or was silent for {_TIMEOUT}\n"
                "hint: see that rank's output; the run resumes from its last complete checkpoint"
            ) from error

    def maximum(self, number: int) -> int:
        """Only one thread may use this."""
        numbers = _numbers(number)
        with self.connection_to("another rank") as backend:
            backend.allreduce(numbers, dist.ReduceOp.MAX).wait()
        return int(numbers)

    def spawn(self, job: Callable[[], None], is_daemon: bool) -> None:
        if is_daemon:
            self._daemon = threading.Thread(target=job, name="tensorkeep-ranks", daemon=True)
            self._daemon.start()
        else:
            threading.Thread(target=self._save, args=[job, self._owner()], daemon=False).start()

    def _save(self, job: Callable[[], None], owner: object) -> None:
        """It holds the `owner`. If that were collected on this thread, it would wait for this very save."""
        with self.watchdog.working():
            job()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self.disconnect()
        if self._daemon and self._daemon.is_alive() and self._daemon is not threading.current_thread():
            # Gloo may never wake it: see `Channel`. It then keeps the backend alive, whose destructor would hang too.
            self._daemon.join(_SECONDS_TO_CLOSE)

    def disconnect(self) -> None:
        """Whoever waits for this rank, here or elsewhere, gets an error."""
        self.watchdog.stop()
        backend, self._backend = self._backend, None
        if backend is not None:
            # Gloo has no call for this, but it closes all its connections when a wait runs out.
            with contextlib.suppress(RuntimeError):
                backend.recv_anysource([_numbers(0)], _UNANSWERED).wait(timedelta(milliseconds=1))


def _numbers(number: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor([number], dtype=torch.int64, device="cpu")


class Channel:
    """Messages to and from rank 0. They are not collectives, so rank 0 can tell the others whom it has lost.

    When a connection closes, gloo fails the transfers that have not begun, and leaves the others to their timeouts.
    So the only wait without a timeout is for the other rank's first number, which arrives in one piece.
    """

    def __init__(self, group: GlooGroup, tag: int) -> None:
        self.rank, self._group, self._tag = group.rank, group, tag

    def gather(self, message: bytes) -> list[bytes]:
        if self.rank:
            self._send(0, message)
            return []
        messages, lost = [message], None
        for rank in range(1, self._group.size):
            try:
                messages.append(self._receive(rank))
            except TensorkeepError as error:
                lost = lost or error
        if lost:
            raise lost
        return messages

    def broadcast(self, message: bytes) -> bytes:
        if self.rank:
            return self._receive(0)
        for rank in range(1, self._group.size):
            with contextlib.suppress(TensorkeepError):
                self._send(rank, message)
        return message

    def abort(self) -> None:
        self._group.disconnect()

    def _send(self, rank: int, message: bytes) -> None:
        with self._group.connection_to(f"rank {rank}") as backend:
            self._exchange_sizes(backend, rank, len(message))
            if message:
                payload = torch.frombuffer(bytearray(message), dtype=torch.uint8)
                self._await(backend.send([payload], rank, self._tag), _TIMEOUT)

    def _receive(self, rank: int) -> bytes:
        with self._group.connection_to(f"rank {rank}") as backend:
            if message := bytearray(self._exchange_sizes(backend, rank, 0)):
                self._await(backend.recv([torch.frombuffer(message, dtype=torch.uint8)], rank, self._tag), _TIMEOUT)
        return bytes(message)

    def _exchange_sizes(self, backend: Any, rank: int, size: int) -> int:
        """Waits for `rank` to arrive, and returns the size of its message."""
        receiving = backend.recv([other := _numbers(0)], rank, self._tag)
        sending = backend.send([_numbers(size)], rank, self._tag)
        self._await(receiving, _NO_TIMEOUT)
        self._await(sending, _TIMEOUT)
        return int(other)

    def _await(self, work: Any, timeout: timedelta) -> None:
        with self._group.watchdog.waiting():
            work.wait(timeout)
