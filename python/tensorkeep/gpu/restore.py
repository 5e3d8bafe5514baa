"""Restores onto a GPU with reading, decoding and uploading all going on at once."""

from collections.abc import Sequence
from typing import Any

import torch

from .._engine import CHUNK_SIZE, Reader
from ..state.torch_types import TorchArray, span_of
from . import device as devices
from .device import Copy, Device

BUFFERS = 64
"""Of one chunk each: enough for the engine's threads, a batch of uploads, and the next batch."""

Target = tuple[int, Any, TorchArray]
"""A stored tensor's index, its size or the region of it that is wanted, and the array to fill."""


def read_into(reader: Reader, targets: Sequence[Target]) -> set[int]:
    """Fills what it can, and returns the positions of those targets."""
    groups: dict[torch.device, list[int]] = {}
    for position, (_, _, array) in enumerate(targets):
        if array.size and array.is_on_cuda and array.is_in_stored_form():
            groups.setdefault(array.tensor.device, []).append(position)
    filled: set[int] = set()
    for place, positions in groups.items():
        if device := devices.of(place):
            left = _upload(reader, device, [targets[position] for position in positions])
            filled |= set(positions) - {positions[one] for one in left}
    return filled


def _upload(reader: Reader, device: Device, targets: list[Target]) -> list[int]:
    addresses = [array.tensor.data_ptr() for _, _, array in targets]

    def upload(pieces: list[tuple[int, int, int, int]]) -> None:
        try:
            for position, offset, source, length in pieces:
                device.copy(Copy(addresses[position] + offset, memory.data_ptr() + source, length))
        finally:
            device.wait()

    with device.current():
        chunks = sum(-(-array.size // CHUNK_SIZE) for _, _, array in targets)
        memory = device.pinned(min(chunks, BUFFERS) * CHUNK_SIZE)
        # What the program has queued may still use the tensors.
        device.follow_other_streams()
        return reader.read_through([(index, extent) for index, extent, _ in targets], span_of(memory), upload)
