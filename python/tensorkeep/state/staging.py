"""Copies a state into the engine's staging memory, for a background save."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from .._engine import Snapshot
from .arrays import Array, Span

if TYPE_CHECKING:
    from .cuda import PinnedMemory


class Lender(Protocol):
    arrays: list[Array]

    def lend(self, wanted: list[int]) -> Iterator[list[tuple[int, Span]]]: ...


class Stager:
    """The engine copies from host memory. A GPU writes into the staging memory itself, at the same time."""

    def __init__(self) -> None:
        self._pinned: PinnedMemory | None = None

    def fill(self, snapshot: Snapshot, encoder: Lender) -> None:
        on_cuda = {index: array for index, array in enumerate(encoder.arrays) if array.is_on_cuda and array.size}
        on_host = [index for index in range(len(encoder.arrays)) if index not in on_cuda]
        if not on_cuda:
            snapshot.fill(encoder.lend, on_host)
            return
        from .cuda import PinnedMemory

        self._pinned = self._pinned or PinnedMemory()
        with self._pinned.copying(snapshot, on_cuda):
            snapshot.fill(encoder.lend, on_host)

    def release(self) -> None:
        self._pinned = None
