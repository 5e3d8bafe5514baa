"""Host memory for blocks of torch tensors that the engine cannot reach: on a GPU, strided, or of another dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .arrays import BLOCK_SIZE

_BATCH_SIZE = 2 * BLOCK_SIZE
"""Enough to keep the engine's threads and the disk busy."""

_ALIGNMENT = 64


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Between devices, `copy_` alone can lose the lazy sign of a view such as `z.conj().imag`."""
    source = source.resolve_conj().resolve_neg()
    if target.is_conj() or target.is_neg():
        source = source.to(target.device)
    return target.copy_(source, non_blocking)


class Block(NamedTuple):
    owner: int
    """Which stored tensor it is a part of."""
    place: Any
    """Where in that."""
    tensor: torch.Tensor
    stored_dtype: torch.dtype

    def room(self) -> int:
        size = self.tensor.numel() * self.stored_dtype.itemsize
        return size + -size % _ALIGNMENT

    def host_copy(self, memory: torch.Tensor, offset: int) -> torch.Tensor:
        elements = memory[offset : offset + self.room()].view(self.stored_dtype)
        return elements[: self.tensor.numel()].view(self.tensor.shape)

    def take(self, host_copy: torch.Tensor) -> None:
        with torch.inference_mode(self.tensor.is_inference()), torch.no_grad():
            copy(self.tensor, host_copy)


def batches(blocks: list[Block]) -> Iterator[list[tuple[Block, torch.Tensor]]]:
    """Gives each block a contiguous stand-in on the host. Each batch takes the memory of the one before."""
    if not blocks:
        return
    rooms = [block.room() for block in blocks]
    gpus = [*{block.tensor.device for block in blocks if block.tensor.is_cuda}]
    for gpu in gpus:
        # Work on other streams may still be using the tensors.
        torch.cuda.synchronize(gpu)
    size = min(sum(rooms), max(_BATCH_SIZE, *rooms))
    # Pinning makes a context on the current device, which may be another process's.
    with torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext():
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(gpus))
    batch: list[tuple[Block, torch.Tensor]] = []
    used = 0
    for block, room in zip(blocks, rooms, strict=True):
        if used + room > size:
            yield batch
            batch, used = [], 0
        batch.append((block, block.host_copy(memory, used)))
        used += room
    yield batch
