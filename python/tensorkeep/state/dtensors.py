"""A `DTensor` is stored as its full tensor, of which each rank writes and reads only its own boxes."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._engine import Reader, Slot
from ..errors import Unsupported
from . import boxes, torch_types
from .arrays import Array, Span
from .boxes import Box
from .decode import Decoder
from .encode import Encoder

_Stretches = list[tuple[int, int]]
"""Indexes along one dimension: the start and stop of each stretch."""


class Sharded(Array):
    """It has the shape of the whole, and the size of what this rank holds."""

    is_sharded = True

    def __init__(self, tensor: DTensor, local: torch.Tensor) -> None:
        super().__init__(torch_types.name_of(tensor.dtype), tuple(tensor.shape))
        self.size, self.boxes = local.nbytes, _boxes(tensor, local)
        self._tensor, self._storage, self._offset = tensor, local.untyped_storage(), local.storage_offset()

    def identity(self) -> Hashable:
        # Not by address: an empty shard has none, and all ranks must see the same ties.
        return id(self._storage), self._offset, self.dtype, self.shape, self._tensor.placements

    def replica(self) -> tuple[int, int]:
        """Which one this rank is of those that hold the same boxes, and how many they are."""
        mesh, number, count = self._tensor.device_mesh, 0, 1
        for axis, place in enumerate(mesh.get_coordinate() or ()):
            if self._tensor.placements[axis].is_replicate():
                number, count = number * mesh.size(axis) + place, count * mesh.size(axis)
        return number, count

    def read_blocks(self) -> Iterator[Span]:
        raise NotImplementedError


def read(reader: Reader, targets: list[tuple[int, Any]], only_check: bool) -> None:
    found = [(index, array.dtype, box) for index, array in targets for box in array.boxes]
    if only_check:
        reader.read_regions([(index, box.region(), None) for index, _, box in found])
    else:
        boxes.read(reader, found)


def _boxes(tensor: DTensor, local: torch.Tensor) -> list[Box]:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    held: list[_Stretches] = [[(0, length)] for length in tensor.shape]
    placement: Any
    for axis, placement in enumerate(tensor.placements):
        if isinstance(placement, Shard) or hasattr(placement, "split_factor"):
            groups = int(getattr(placement, "split_factor", 1))
            held[placement.dim] = _shard(held[placement.dim], groups, mesh.size(axis), coordinate[axis])
        elif not placement.is_replicate():
            raise Unsupported(f"it is placed as {placement}")
    if (expected := tuple(sum(stop - start for start, stop in one) for one in held)) != tuple(local.shape):
        raise Unsupported(f"its shard here has the shape {tuple(local.shape)}, but its placements imply {expected}")
    return [
        Box([start for start, _ in sides], local[tuple(within for _, within in sides)])
        for sides in itertools.product(*map(_laid_out, held))
    ]


def _laid_out(stretches: _Stretches) -> list[tuple[int, slice]]:
    """Where each stretch starts in the whole, and where it lies in the local tensor."""
    ends = itertools.accumulate(stop - start for start, stop in stretches)
    return [(start, slice(end - stop + start, end)) for (start, stop), end in zip(stretches, ends, strict=True)]


def _chunk(start: int, stop: int, count: int, number: int) -> tuple[int, int]:
    """As `torch.chunk` cuts: the last ones may be short or empty."""
    length = -((start - stop) // count)
    return min(stop, start + number * length), min(stop, start + (number + 1) * length)


def _shard(held: _Stretches, groups: int, count: int, number: int) -> _Stretches:
    """A strided shard cuts what is held into `groups`, and takes its chunk of each."""
    length, kept = sum(stop - start for start, stop in held), []
    for group in range(groups):
        first, last = _chunk(*_chunk(0, length, groups, group), count, number)
        for start, within in _laid_out(held):
            low, high = max(first, within.start), min(last, within.stop)
            kept += [(start + low - within.start, start + high - within.start)] if low < high else []
    return kept


def array_of(tensor: DTensor) -> Array:
    with torch.no_grad():
        local: Any = tensor.to_local()
    local = (local.wait() if hasattr(local, "wait") else local).detach()
    array = torch_types.writable(local)
    if array is None:
        raise Unsupported(
            f"its shard here is not an ordinary dense tensor, but a {type(local).__name__} on {local.device}"
        )
    mesh = tensor.device_mesh
    is_whole = all(one.is_replicate() or mesh.size(axis) == 1 for axis, one in enumerate(tensor.placements))
    return array if is_whole and mesh.get_coordinate() is not None else Sharded(tensor, local)


def encode(tensor: DTensor, encoder: Encoder, path: str) -> Slot:
    try:
        array = array_of(tensor)
    except Unsupported as error:
        raise encoder.refusal(path, f"of this DTensor, {error}", "redistribute it to Shard or Replicate") from None
    if array.is_sharded and not encoder.spans_ranks:
        way_out = "save it with a Checkpointer whose group spans its mesh, or save its full_tensor()"
        raise encoder.refusal(path, "this process holds only a shard of this DTensor", way_out)
    return encoder.add(array)


def allocate(like: DTensor, slot: Slot, was_dtensor: bool, decoder: Decoder, path: str) -> DTensor | None:
    """Has `decoder` fill a new `DTensor` on the mesh of `like`. `None` if the stored one is better off plain."""
    (name, shape), mesh = decoder.describe(slot), like.device_mesh
    dtype = torch_types.dtype_named(name, path)
    if shape == tuple(like.shape) and (shape or was_dtensor):
        local = torch.empty_like(like.to_local().detach(), dtype=dtype)
        tensor = DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())
    elif was_dtensor:
        tensor = DTensor.from_local(
            torch.empty(shape, dtype=dtype, device=like.device), mesh, [Replicate()] * mesh.ndim
        )
    else:
        return None
    decoder.fill(slot, array_of(tensor))
    return tensor
