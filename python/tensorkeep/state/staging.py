"""Copies a state into the engine's staging memory, for a background save."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, cast, get_args

from .. import arguments, gpu
from .._engine import Attempt, Snapshot
from ..errors import Invalid
from .arrays import Array, Span

if TYPE_CHECKING:
    from ..gpu.snapshot import Snapshots
    from .cuda import PinnedMemory

SnapshotMode: TypeAlias = Literal["auto", "host", "overlap"]

_HOST, _DEVICE, _OVERLAP = range(3)
"""How much of a GPU's copy is hidden. Each torn save takes the attempt one level down."""

STEPS_TO_PEAK = 2
"""An optimizer makes its state after the first backward pass, so only the second step shows what memory is needed."""


class Lender(Protocol):
    arrays: list[Array]

    def lend(self, wanted: list[int]) -> Iterator[list[tuple[int, Span]]]: ...


def checked_mode(mode: object, background: bool) -> SnapshotMode:
    if not isinstance(mode, str) or mode not in get_args(SnapshotMode):
        raise Invalid(f'snapshot is {arguments.shown(mode)}\nhint: give "auto", "host" or "overlap"')
    if mode == "overlap" and not background:
        raise Invalid('snapshot="overlap" needs a background save\nhint: leave out one of snapshot and background')
    return cast(SnapshotMode, mode)


class Stager:
    """The engine copies from host memory. A GPU writes into the staging memory itself, at the same time or later."""

    def __init__(self, mode: SnapshotMode) -> None:
        self._level = {"host": _HOST, "auto": _DEVICE if gpu.IS_DEFAULT else _HOST, "overlap": _OVERLAP}[mode]
        self._pinned: PinnedMemory | None = None
        self._snapshots: Snapshots | None = None
        self._watch_optimizers()
        # A loop that only calls `save` never gets to `prepare`.
        if self._level > _HOST and "torch" in sys.modules:
            self._on_device().prepare(None, 0)

    def prepare(self, attempt: Attempt, size: int) -> None:
        """Gets memory ready for so many bytes, and the GPUs too."""
        attempt.reserve(size)
        self._watch_optimizers()
        if self._level > _HOST and "torch" in sys.modules:
            self._on_device().prepare(attempt.reserved(), size)

    def hashes_on_device(self, attempt: Attempt, arrays: list[Array]) -> bool:
        """Whether the GPUs that hold these arrays hash them for this save."""
        if self._level - attempt.torn_saves() <= _HOST:
            return False
        places = {cast(Any, array).tensor.device for array in arrays if array.is_on_cuda and array.size}
        return bool(places) and self._on_device().can_take(places)

    def fill(self, attempt: Attempt, snapshot: Snapshot, encoder: Lender, step: int) -> None:
        on_cuda = {index: array for index, array in enumerate(encoder.arrays) if array.is_on_cuda and array.size}
        on_host = [index for index in range(len(encoder.arrays)) if index not in on_cuda]
        if not on_cuda:
            snapshot.fill(encoder.lend, on_host)
            return
        if self.hashes_on_device(attempt, encoder.arrays):
            from ..gpu.snapshot import Ways

            may_borrow = step >= attempt.first_step() + STEPS_TO_PEAK
            ways = Ways(may_borrow, may_overlap=self._level - attempt.torn_saves() == _OVERLAP)
            copying = self._on_device().copying(snapshot, on_cuda, ways)
        else:
            self._join()
            copying = self._pinned_memory().copying(snapshot, on_cuda)
        with copying:
            snapshot.fill(encoder.lend, on_host)

    def release(self) -> None:
        self._join()
        self._pinned = self._snapshots = None

    def _join(self) -> None:
        if self._snapshots:
            self._snapshots.join()

    def _watch_optimizers(self) -> None:
        if self._level == _OVERLAP and "torch" in sys.modules:
            from ..gpu import overlap

            overlap.watch_optimizers()

    def _pinned_memory(self) -> "PinnedMemory":
        from .cuda import PinnedMemory

        self._pinned = self._pinned or PinnedMemory()
        return self._pinned

    def _on_device(self) -> "Snapshots":
        from ..gpu.snapshot import Snapshots

        self._snapshots = self._snapshots or Snapshots(self._pinned_memory())
        return self._snapshots
