"""Has the engine take checksums of what other ranks hold too, so that the commit can tell whether the copies differ."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from .. import _engine
from ..state import arrays, bounce_buffer
from ..state.arrays import Array, Span
from ..state.boxes import Box
from ..state.torch_types import TorchArray, span_of

_STATISTICS = ("running_mean", "running_var")

_ROW = 4096
"""How many words of 32 bits a digest sums into one number."""

_ROWS_AT_ONCE = 512


def is_statistic(name: object) -> bool:
    """Batch norm's buffers differ under DDP. In a state dict that the user made, only their names tell them."""
    return isinstance(name, str) and name.endswith(_STATISTICS)


def checksum(
    share: _engine.WritePlan,
    whole: dict[int, Array],
    shards: list[tuple[int, Box]],
    can_hash: Callable[[list[Array]], bool] = lambda _: False,
) -> None:
    """Each array and box comes with the index of its tensor. `can_hash` tells whether their GPUs can hash them."""
    copies: list[Any] = [(index, array.size) for index, array in whole.items()]
    copies += [(index, box.region()) for index, box in shards]
    held = [*whole.values(), *(TorchArray(box.tensor) for _, box in shards)]
    if can_hash(held):
        share.checksum(copies, functools.partial(_lend_hashes, held))
        return
    for device in {cast(TorchArray, array).tensor.device for array in held if array.is_on_cuda}:
        # Work on other streams may still be changing the tensors.
        torch.cuda.synchronize(device)
    share.checksum(copies, functools.partial(_lend, held))


def _lend(held: list[Array], wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
    on_cuda = [index for index in wanted if held[index].is_on_cuda and held[index].size]
    digests = [(index, digest(cast(TorchArray, held[index]))) for index in on_cuda]
    yield from arrays.lend(held, [index for index in wanted if not held[index].is_on_cuda])
    yield [(index, span_of(sums.cpu())) for index, sums in digests]


def _lend_hashes(held: list[Array], wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
    from ..gpu.hashes import hashes_of

    on_cuda = {index: cast(TorchArray, held[index]) for index in wanted if held[index].is_on_cuda and held[index].size}
    hashes = dict(hashes_of(on_cuda))
    yield from _lend(held, [index for index in wanted if index not in hashes])
    # The engine compares only what is equally long. With one more byte, these are never taken for a rank's `digest`.
    yield [*hashes.items(), *((index, arrays.Bytes(b"\0").span()) for index in hashes)]


def digest(array: TorchArray) -> torch.Tensor:
    """Sums of its words, each times a random weight, made on its device: copying all to the host would take too long.

    At worst, about one change in 2^29 leaves them as they were.
    """
    tensor = array.bits()
    weights, sums = _weights(tensor.device), []
    for block in arrays.blocks(tensor, tensor.element_size()):
        words = torch.zeros(-(-block.nbytes // (4 * _ROW)), _ROW, dtype=torch.int32, device=tensor.device)
        bounce_buffer.copy(words.view(-1).view(block.dtype)[: block.numel()].view(block.shape), block)
        sums += [(rows * weights).sum(1) for rows in torch.split(words, _ROWS_AT_ONCE)]
    return torch.cat(sums)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """The same on every rank, and drawn from no stream of the user's."""
    generator = torch.Generator("cpu").manual_seed(0)
    return (torch.randint(2**62, (_ROW,), dtype=torch.int64, device="cpu", generator=generator) | 1).to(device)
