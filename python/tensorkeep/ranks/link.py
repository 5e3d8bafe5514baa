"""A private gloo group. On the user's, our messages would pair up with training's, and give wrong sums."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import errors
from ..errors import Damaged, StorageError, TensorkeepError
from .watchdog import Watchdog

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=30)
_NO_TIMEOUT = timedelta(days=365)
_SAVES, _CALLS, _UNANSWERED = 1, 2, 3


class Link:
    """It has two channels, so that a save in the background never mixes with the calls of the training thread."""

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self.count: int = group.size()
        # Not by `new_group`: ranks outside `group` would have to call that too, and `destroy_process_group` ends it.
        store = group.get_group_store()
        prefix = f"tensorkeep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        serial = store.add(f"{prefix}/links of {self.rank}", 1)
        own_store = dist.PrefixStore(f"{prefix}/{serial}", store)  # type: ignore[attr-defined]
        self._group: Any = dist.ProcessGroupGloo(own_store, self.rank, self.count, _TIMEOUT)
        self.saves, self.calls = Channel(self, _SAVES), Channel(self, _CALLS)
        self.watchdog = Watchdog(own_store, _TIMEOUT.total_seconds(), self.close)

    @contextlib.contextmanager
    def reaching(self, whom: str) -> Iterator[Any]:
        """The group, with its failures explained."""
        try:
            if (group := self._group) is None:
                raise RuntimeError("the connection is closed")
            yield group
        except RuntimeError as error:
            raise TensorkeepError(
                f"rank {self.rank} has lost {whom}, which has failed, left, or not answered for {_TIMEOUT}\n"
                "hint: see that rank's output; the run resumes from its last complete checkpoint"
            ) from error

    def maximum(self, number: int) -> int:
        """Only one thread may use this."""
        numbers = _numbers(number)
        with self.reaching("another rank") as group:
            group.allreduce(numbers, dist.ReduceOp.MAX).wait()
        return int(numbers)

    def close(self) -> None:
        """Whoever waits for this rank, here or elsewhere, gets an error."""
        self.watchdog.stop()
        group, self._group = self._group, None
        if group is not None:
            # Gloo has no call for this, but it closes all its connections when a wait runs out.
            with contextlib.suppress(RuntimeError):
                group.recv_anysource([_numbers(0)], _UNANSWERED).wait(timedelta(milliseconds=1))


def _numbers(number: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor([number], dtype=torch.int64, device="cpu")


class Channel:
    """Messages to and from rank 0. They are not collectives, so rank 0 can tell the others whom it has lost."""

    def __init__(self, link: Link, tag: int) -> None:
        self.rank, self._link, self._tag = link.rank, link, tag

    def gather(self, message: bytes) -> list[bytes]:
        if self.rank:
            self._send(0, message)
            return []
        messages, lost = [message], None
        for rank in range(1, self._link.count):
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
        for rank in range(1, self._link.count):
            with contextlib.suppress(TensorkeepError):
                self._send(rank, message)
        return message

    def broadcast_result(self, find: Callable[[], T]) -> T:
        """What `find` returns or raises on rank 0, on every rank. It must be JSON."""
        if self.rank:
            found: T = _opened(json.loads(self.broadcast(b"")))
            return found
        try:
            found = find()
        except BaseException as error:
            self.broadcast(_failure(error, getattr(error, "_rank", 0)))
            raise
        self.broadcast(json.dumps({"value": found}).encode())
        return found

    def agree(self, report: Any = None, decide: Callable[[list[Any]], Any] = lambda reports: None) -> Any:
        """What rank 0 decides on the reports of all. Raises on every rank if one calls `fail` instead."""
        return self._exchange(json.dumps({"value": report}).encode(), decide)

    def fail(self, error: BaseException) -> None:
        """Takes the place of `agree`. Raises if another rank failed in a graver way than by damage."""
        try:
            self._exchange(_failure(error, self.rank), lambda reports: None)
        except Exception as agreed:
            if isinstance(error, Damaged) and not isinstance(agreed, Damaged):
                raise

    def _exchange(self, message: bytes, decide: Callable[[list[Any]], Any]) -> Any:
        def hear_all() -> Any:
            reports = [json.loads(one) for one in self.gather(message)]
            # Damage makes all fall back, so any other failure must come first.
            for report in sorted(reports, key=lambda report: report.get("error") == Damaged.__name__):
                _opened(report)
            return decide([report["value"] for report in reports])

        if self.rank:
            self.gather(message)
        return self.broadcast_result(hear_all)

    def _send(self, rank: int, message: bytes) -> None:
        with self._link.reaching(f"rank {rank}") as group:
            self._await(group.send([_numbers(len(message))], rank, self._tag))
            if message:
                self._await(group.send([torch.frombuffer(bytearray(message), dtype=torch.uint8)], rank, self._tag))

    def _receive(self, rank: int) -> bytes:
        with self._link.reaching(f"rank {rank}") as group:
            self._await(group.recv([size := _numbers(0)], rank, self._tag))
            if message := bytearray(int(size)):
                self._await(group.recv([torch.frombuffer(message, dtype=torch.uint8)], rank, self._tag))
        return bytes(message)

    def _await(self, work: Any) -> None:
        with self._link.watchdog.waiting():
            work.wait(_NO_TIMEOUT)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, TensorkeepError) else f"{type(error).__name__}: {error}"


def _failure(error: BaseException, rank: int) -> bytes:
    kind = type(error) if isinstance(error, TensorkeepError) else TensorkeepError
    text = describe(error).removeprefix(f"rank {rank}: ")
    return json.dumps(
        {"error": kind.__name__, "text": text, "rank": rank, "errno": getattr(error, "errno", None)}
    ).encode()


def _opened(message: dict[str, Any]) -> Any:
    if "error" not in message:
        return message["value"]
    kind, text = getattr(errors, message["error"], TensorkeepError), f"rank {message['rank']}: {message['text']}"
    error = StorageError(message["errno"], text) if kind is StorageError else kind(text)
    error._rank = message["rank"]  # type: ignore[union-attr]
    raise error
