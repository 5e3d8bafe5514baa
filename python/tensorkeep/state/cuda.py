"""Copies between CUDA devices and pinned memory."""

import contextlib
import ctypes
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from .. import gpu
from .._engine import Reader, Snapshot, Staging
from . import bounce_buffer
from .arrays import Array, Span, blocks
from .torch_types import TorchArray, span_of

_PORTABLE = 1
"""`cudaHostRegisterPortable`: the memory counts as pinned for every device."""


def read_into(reader: Reader, targets: list[tuple[int, Array]]) -> None:
    """Fills each array with the stored tensor of that index."""
    if gpu.IS_DEFAULT:
        from ..gpu import restore

        filled = restore.read_into(reader, [(index, array.size, cast(TorchArray, array)) for index, array in targets])
        targets = [target for position, target in enumerate(targets) if position not in filled]
    for batch in bounce_buffer.batches(list(_blocks_of(targets))):
        reader.read([(block.owner, block.place, span_of(host_copy)) for block, host_copy in batch])
        for block, host_copy in batch:
            block.take(host_copy)


def lend(sources: list[tuple[int, Array]]) -> Iterator[list[tuple[int, Span]]]:
    for batch in bounce_buffer.batches(list(_blocks_of(sources))):
        yield [(block.owner, span_of(bounce_buffer.copy(host_copy, block.tensor))) for block, host_copy in batch]


def _blocks_of(arrays: list[tuple[int, Array]]) -> Iterator[bounce_buffer.Block]:
    for index, array in arrays:
        tensor, offset = cast(TorchArray, array).bits(), 0
        for block in blocks(tensor, tensor.element_size()):
            yield bounce_buffer.Block(index, offset, block, block.dtype)
            offset += block.nbytes


def blocks_into(snapshot: Snapshot, arrays: Mapping[int, Array]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each block's place in the snapshot, and the block. A strided one is first made contiguous on its device."""
    staging, offsets = snapshot.staging(), snapshot.offsets()
    memory = torch.frombuffer((ctypes.c_char * offsets[-1]).from_address(staging.address()), dtype=torch.uint8)
    for index, array in arrays.items():
        tensor, offset = cast(TorchArray, array).bits(), offsets[index]
        for block in blocks(tensor, tensor.element_size()):
            yield memory[offset : offset + block.nbytes].view(block.dtype).view(block.shape), block
            offset += block.nbytes


class PinnedMemory:
    """Pins the part of the staging memory that is in use, and unpins it when collected."""

    def __init__(self) -> None:
        self._pinned = (0, 0)
        self._unpin: Any = None

    @contextlib.contextmanager
    def copying(self, snapshot: Snapshot, arrays: dict[int, Array]) -> Iterator[None]:
        """The copies run during the block, and are complete after it."""
        devices = {cast(TorchArray, array).tensor.device for array in arrays.values()}
        self.pin(snapshot.staging(), snapshot.offsets()[-1], next(iter(devices)))
        # Work on other streams may still be changing the tensors.
        _synchronize(devices)
        try:
            for target, block in blocks_into(snapshot, arrays):
                bounce_buffer.copy(target, block, non_blocking=True)
            yield
        finally:
            _synchronize(devices)

    def pin(self, staging: Staging, size: int, device: torch.device, more: int = 0) -> None:
        """If the first `size` bytes are not pinned yet, pins those and `more`."""
        address, pinned_size = self._pinned
        if address == staging.address() and size <= pinned_size:
            return
        if self._unpin:
            self._unpin()
        size += more
        self._pinned = (staging.address(), size)
        # On the current device this would make a context, of some hundred MB, on a GPU that may be another process's.
        with torch.cuda.device(device):
            error = int(_runtime().cudaHostRegister(staging.address(), size, _PORTABLE))
        if not error:
            self._unpin = weakref.finalize(self, _unregister, staging, device, os.getpid())
            self._unpin.atexit = False
            return
        # The refusal is also left as the last error, which the next kernel launch would raise.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=device).add_(1)
        logging.getLogger("tensorkeep").warning("cannot pin %d MB of memory, so saves pause longer", size // 10**6)


def _runtime() -> Any:
    return cast(Any, torch.cuda).cudart()


def _unregister(staging: Staging, device: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        with torch.cuda.device(device):
            _runtime().cudaHostUnregister(staging.address())


def _synchronize(devices: set[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)
