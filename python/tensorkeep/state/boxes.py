"""Reads boxes of stored tensors into torch tensors."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .. import gpu
from .._engine import Reader
from . import bounce_buffer
from .arrays import BLOCK_SIZE
from .torch_types import TorchArray, dtype_named, name_of, span_of


class Box(NamedTuple):
    """`tensor` stands for the box of its own shape at `start` in a larger one."""

    start: Sequence[int]
    tensor: torch.Tensor

    def region(self) -> tuple[Sequence[int], Sequence[int]]:
        return tuple(self.start), tuple(self.tensor.shape)


def read(reader: Reader, targets: Iterable[tuple[int, str, Box]]) -> None:
    """Fills each box from the stored tensor of that index and dtype. Another dtype is converted."""
    direct, staged = [], []
    for index, dtype, box in _after_uploads(reader, list(targets)) if gpu.IS_DEFAULT else targets:
        if name_of(box.tensor.dtype) == dtype and (span := TorchArray(box.tensor).span()):
            direct.append((index, box.region(), span))
        elif box.tensor.numel():
            staged += [
                bounce_buffer.Block(index, one.region(), one.tensor, dtype_named(dtype, "")) for one in _blocks(box)
            ]
    reader.read_regions(direct)
    for batch in bounce_buffer.batches(staged):
        reader.read_regions([(block.owner, block.place, span_of(host_copy)) for block, host_copy in batch])
        for block, host_copy in batch:
            block.take(host_copy)


def _after_uploads(reader: Reader, targets: list[tuple[int, str, Box]]) -> list[tuple[int, str, Box]]:
    """Fills those that a GPU can take as they are stored, and returns the others."""
    from ..gpu import restore

    alike = [one for one in targets if name_of(one[2].tensor.dtype) == one[1]]
    filled = restore.read_into(reader, [(index, box.region(), TorchArray(box.tensor)) for index, _, box in alike])
    converted = [one for one in targets if name_of(one[2].tensor.dtype) != one[1]]
    return converted + [one for position, one in enumerate(alike) if position not in filled]


def _blocks(box: Box) -> list[Box]:
    start, tensor = box.start, box.tensor.detach()
    if not start:
        return [box]
    rows = max(1, BLOCK_SIZE // (math.prod(tensor.shape[1:]) * tensor.element_size()))
    return [Box((start[0] + row, *start[1:]), tensor[row : row + rows]) for row in range(0, len(tensor), rows)]
