"""Takes a snapshot on the GPU, and leaves its way to the host for later.

The device hashes every chunk, and those that the staging memory holds already stay where they are. Each tensor that
has changed then goes the first of these ways that is open to it:

1. into spare memory on the device, from where it drains while training goes on;
2. with `may_overlap`, straight to the host while training goes on, if only an optimizer's step changes it;
3. straight to the host, before `save` returns.

The engine compares each copy with its hash, so a tensor that changes too early fails the save and never tears it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch

from .._engine import Snapshot, Staging
from ..state import cuda
from ..state.arrays import Array
from ..state.torch_types import TorchArray, span_of
from . import device as devices
from . import overlap
from .device import Copy, Device
from .drain import Drain, Part

MARGIN = 0.2
"""The share of a device's memory that stays free, beyond the most that training has needed."""

_ALIGNMENT = 64


class Ways(NamedTuple):
    may_borrow: bool
    """Whether training has shown how much memory it needs."""
    may_overlap: bool


class Snapshots:
    """Those of one attempt, one at a time."""

    def __init__(self, pinned: cuda.PinnedMemory) -> None:
        self._pinned, self._pinning = pinned, threading.Lock()
        self._preparing: threading.Thread | None = None
        self._has_staging = False
        self._drains: list[Drain] = []
        self._peaks: dict[torch.device, int] = {}

    def prepare(self, staging: Staging | None, size: int) -> None:
        """Compiles the kernels, and pins any `staging`, on another thread, so that the first save need not."""
        before = self._preparing

        def work() -> None:
            if before:
                before.join()
            for place in places:
                if (device := devices.with_kernels(place)) and staging:
                    with device.current():
                        self._pin(staging, size, place)

        if not self._has_staging and (places := devices.in_use()):
            thread = threading.Thread(target=work, name="tensorkeep-prepare", daemon=False)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._preparing, self._has_staging = thread, staging is not None

    def join(self) -> None:
        if self._preparing:
            self._preparing.join()
        while self._drains:
            self._drains.pop().join()

    def can_take(self, places: set[torch.device]) -> bool:
        self.join()
        return all(map(devices.with_kernels, places))

    @contextlib.contextmanager
    def copying(self, snapshot: Snapshot, arrays: dict[int, Array], ways: Ways) -> Iterator[None]:
        """The devices hash during the block. After it the program may change the tensors, as far as `ways` allows."""
        groups: dict[torch.device, dict[int, TorchArray]] = {}
        for index, array in cast(dict[int, TorchArray], arrays).items():
            groups.setdefault(array.tensor.device, {})[index] = array
        copiers = [_Copier(place, group, snapshot) for place, group in groups.items()]
        with contextlib.ExitStack() as stack:
            for copier in copiers:
                stack.callback(copier.finish, self._drains)
                copier.hash()
            yield
            for copier in copiers:
                copier.compare()
            staging = snapshot.staging()
            pin = functools.partial(self._pin, staging, snapshot.offsets()[-1], copiers[0].place)
            for copier in copiers:
                copier.copy(staging, self._room(copier) if ways.may_borrow else 0, ways.may_overlap, pin)

    def _pin(self, staging: Staging, size: int, place: torch.device) -> None:
        # A state grows a little, and pinning more later would mean pinning all again.
        spare = min(size // 32 + (4 << 20), staging.size() - size)
        with self._pinning:
            self._pinned.pin(staging, size, place, spare)

    def _room(self, copier: "_Copier") -> int:
        if not copier.changed:
            return 0
        with copier.device.current():
            free, total, reserved, peak = copier.device.memory()
        # The program may reset torch's count.
        peak = self._peaks[copier.place] = max(peak, self._peaks.get(copier.place, 0))
        return free - (peak - reserved) - int(MARGIN * total)


class _Copier:
    """One device's part of one snapshot."""

    def __init__(self, place: torch.device, arrays: dict[int, TorchArray], snapshot: Snapshot) -> None:
        self.place, self.device, self._snapshot = place, cast(Device, devices.with_kernels(place)), snapshot
        self._dense = {index: array for index, array in arrays.items() if array.is_in_stored_form()}
        self._strided = {index: array for index, array in arrays.items() if index not in self._dense}
        self.changed: dict[int, list[tuple[int, int]]] = {}
        """The start and length of each tensor's ranges."""
        self._drain: Drain | None = None
        self._table: object = None

    def hash(self) -> None:
        ranges = [(array.tensor.data_ptr(), array.size) for array in self._dense.values()]
        with self.device.current():
            self.device.follow_other_streams()
            self._hashes = self.device.hash(ranges)

    def compare(self) -> None:
        with self.device.current():
            self.device.wait()
        changed, transfer = self._snapshot.expect(list(self._dense), span_of(self._hashes))
        self._drain = Drain(self.device, transfer)
        for index, start, length in changed:
            self.changed.setdefault(index, []).append((start, length))

    def copy(self, staging: Staging, room: int, may_overlap: bool, pin: Callable[[], None]) -> None:
        drain, base, offsets = cast(Drain, self._drain), staging.address(), self._snapshot.offsets()
        drain.pin = pin
        rooms = {index: sum(_padded(length) for _, length in ranges) for index, ranges in self.changed.items()}
        owned = self._owned() if may_overlap and sum(rooms.values()) > room else set()
        spared, used = set(), 0
        # Spare memory goes first to those that would otherwise stop training.
        for index in sorted(rooms, key=owned.__contains__):
            if used + rooms[index] <= room:
                spared.add(index)
                used += rooms[index]
        with self.device.current():
            spare = drain.spare_address = self.device.allocate(used) if used else None
            gathered, at_once = [], []
            for index, ranges in self.changed.items():
                tensor = self._dense[index].tensor
                for start, length in ranges:
                    target, source = base + offsets[index] + start, tensor.data_ptr() + start
                    if spare is not None and index in spared:
                        gathered.append(Copy(spare, source, length))
                        drain.spare.append(Part(index, Copy(target, spare, length)))
                        spare += _padded(length)
                    elif index in owned:
                        # An alias keeps the memory even if the program gives the tensor other data.
                        drain.live.append(Part(index, Copy(target, source, length), tensor.detach()))
                    else:
                        at_once.append(Part(index, Copy(target, source, length)))
            if gathered:
                self._table = self.device.gather(gathered)
            if at_once or self._strided:
                pin()
            for part in at_once:
                self.device.copy(part.copy)
            drain.done = [part.tensor for part in at_once]
            for target_block, block in cuda.blocks_into(self._snapshot, self._strided) if self._strided else ():
                self.device.copy_strided(target_block, block)

    def _owned(self) -> set[int]:
        storages = overlap.owned_storages()
        return {index for index in self.changed if overlap.storage_of(self._dense[index].tensor) in storages}

    def finish(self, drains: list[Drain]) -> None:
        try:
            # The host waits, and not just the current stream, since the program may write from any other.
            with self.device.current():
                self.device.wait()
        finally:
            if self._drain:
                drains.append(self._drain)
                self._drain.start()


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
