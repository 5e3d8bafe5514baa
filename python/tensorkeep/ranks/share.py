"""The arrays behind what the engine gives this rank to write."""

from collections.abc import Iterator
from typing import Any

from .. import _engine
from ..live.capture import Capturer
from ..state import arrays, libraries
from ..state.arrays import ELEMENT_SIZES, Array, Span
from ..state.boxes import Box
from ..state.torch_types import TorchArray


class Share:
    """This rank's part of a captured state, as arrays that can be staged and lent like a whole state's."""

    def __init__(self, state: Any, capturer: Capturer, rank: int, count: int) -> None:
        # DDP keeps no buffers alike: it sends rank 0's to the others before each step.
        buffers = (buffer for module in capturer.modules.values() for buffer in module.buffers())
        first_ranks = {array.identity() for array in map(libraries.writable, buffers) if array}
        holdings: list[Any] = []
        shards: dict[int, Iterator[Box]] = {}
        for index, array in enumerate(capturer.arrays):
            if array.is_sharded:
                own = _own_boxes(array, turn=len(shards))
                holdings.append([box.region() for box in own])
                shards[index] = iter(own)
            elif array.identity() in first_ranks:
                holdings.append("first")
            else:
                holdings.append("divisible" if _is_divisible(array) else "indivisible")
        self.engine = _engine.Share(state, holdings, (rank, count))
        self.arrays = [
            _stretch(capturer.arrays[index], *stretch) if stretch else TorchArray(next(shards[index]).tensor)
            for index, stretch in self.engine.portions()
        ]

    def blocks(self) -> Any:
        """A state of just these arrays, for the engine to make room for."""
        return None, None, [(array.dtype, array.shape) for array in self.arrays]

    def lend(self, wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
        return arrays.lend(self.arrays, wanted)


def _own_boxes(array: Any, turn: int) -> list[Box]:
    """Ranks that hold the same boxes take turns."""
    replica, replicas = array.replica()
    return array.boxes if turn % replicas == replica else []


def _is_divisible(array: Array) -> bool:
    return array.tensor.is_contiguous() if isinstance(array, TorchArray) else array.span() is not None


def _stretch(array: Array, start: int, stop: int) -> Array:
    if stop - start == array.size:
        return array
    if isinstance(array, TorchArray):
        width = ELEMENT_SIZES[array.dtype]
        return TorchArray(array.tensor.detach().view(-1)[start // width : stop // width])
    return _Stretch(array, start, stop)


class _Stretch(Array):
    def __init__(self, whole: Array, start: int, stop: int) -> None:
        super().__init__(whole.dtype, ((stop - start) // ELEMENT_SIZES[whole.dtype],))
        self._whole, self._start = whole, start

    def span(self) -> Span | None:
        span = self._whole.span()
        return span and (span[0] + self._start, self.size, span[2])

    def read_blocks(self) -> Iterator[Span]:
        yield from filter(None, [self.span()])
