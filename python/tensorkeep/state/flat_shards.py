"""FSDP1 and ZeRO stage 3 give each rank a range of a flattened parameter. Such a range is a few boxes of the whole."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch

from ..errors import TensorkeepError
from . import bounce_buffer
from .arrays import Array, Span
from .boxes import Box


class Range(NamedTuple):
    local: torch.Tensor
    """This rank's elements, without padding."""
    start: int
    key: Hashable
    """Equal for tied parameters. An address would not do, since an empty range has none."""
    replica: tuple[int, int] = (0, 1)
    """Which one this rank is of those that hold the same range, and how many they are."""


class FlatShard(torch.Tensor):
    """Stands in for a whole parameter while a module gives or loads its state dict."""

    held: Range

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["FlatShard"], held: Range, shape: Sequence[int], dtype: torch.dtype | None = None) -> Any:
        """With another `dtype` than that of `held`, a stored tensor of that dtype is converted as it is read."""
        shard = cls._make_wrapper_subclass(cls, shape, dtype=dtype or held.local.dtype, device=held.local.device)
        shard.held = held
        return shard

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard({tuple(self.shape)}, from element {self.held.start})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, FlatShard) and func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return FlatShard(first.held, first.shape, first.dtype)
        if isinstance(first, FlatShard) and func is torch.ops.aten.copy_.default:
            return first._take(args[1])
        # `Unsupported` is a `TypeError`, which torch's operators swallow.
        raise TensorkeepError(
            f"a state dict hook calls {func} on a parameter, of which this rank has only a part\n"
            "hint: leave sharded parameters as they are in state_dict and load_state_dict"
        )

    def _take(self, source: torch.Tensor) -> Self:
        local, start, key, _ = self.held
        if not isinstance(source, FlatShard):
            bounce_buffer.copy(local, source.detach().reshape(-1)[start : start + len(local)])
        elif source.held.key != key:
            raise TensorkeepError("a load hook copies one sharded parameter to another\nhint: rename it instead")
        return self


def stand_in(held: Range, shape: Sequence[int], shards: int) -> torch.Tensor:
    """The only shard of a parameter is an ordinary tensor."""
    return held.local.view(tuple(shape)) if shards == 1 else FlatShard(held, shape)


class Sharded(Array):
    """It has the shape of the whole, and the size of what this rank holds."""

    is_sharded = True

    def __init__(self, shard: FlatShard) -> None:
        super().__init__(str(shard.dtype).removeprefix("torch."), tuple(shard.shape))
        self._held, self.size = shard.held, shard.held.local.nbytes
        self.boxes = list(boxes_of(shard.held.local, shard.held.start, self.shape))

    def identity(self) -> Hashable:
        return "flat", self._held.key

    def replica(self) -> tuple[int, int]:
        return self._held.replica

    def read_blocks(self) -> Iterator[Span]:
        raise NotImplementedError


def boxes_of(local: torch.Tensor, start: int, shape: tuple[int, ...]) -> Iterator[Box]:
    """The rest of a first row, whole rows, and the beginning of a last one; and the same within those two rows."""
    if not len(local):
        return
    if not shape:
        yield Box((), local.view(()))
        return
    width = math.prod(shape[1:])
    head = min(len(local), -start % width)
    rows = (len(local) - head) // width
    tail = head + rows * width

    def within_row(first: int, stop: int) -> Iterator[Box]:
        row, offset = divmod(start + first, width)
        return (Box((row, *box.start), box.tensor[None]) for box in boxes_of(local[first:stop], offset, shape[1:]))

    yield from within_row(0, head)
    if rows:
        yield Box(((start + head) // width, *[0] * len(shape[1:])), local[head:tail].view(rows, *shape[1:]))
    yield from within_row(tail, len(local))
