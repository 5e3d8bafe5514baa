"""The arrays behind what the engine gives this rank to write."""

from collections.abc import Callable, Iterator
from typing import Any

from .. import _engine
from ..live.capture import Capturer
from ..live.modules import buffer_names
from ..state import arrays, libraries
from ..state.arrays import ELEMENT_SIZES, Array, Span
from ..state.boxes import Box
from ..state.nodes import dicts_in, plain, walk
from ..state.torch_types import TorchArray
from . import replicas


class RankShare:
    """This rank's part of a captured state, as arrays that can be staged and lent like a whole state's."""

    def __init__(
        self, state: Any, capturer: Capturer, rank: int, count: int, can_hash: Callable[[list[Array]], bool]
    ) -> None:
        buffers = _buffers(state, capturer)
        shardings: list[Any] = []
        shards: dict[int, Iterator[Box]] = {}
        replicated_shards: list[tuple[int, Box]] = []
        for index, array in enumerate(capturer.arrays):
            if array.is_sharded:
                own = _own_boxes(array, turn=0 if index in buffers else len(shards))
                shardings.append([box.region() for box in own])
                shards[index] = iter(own)
                replicated_shards += [(index, box) for box in _replicated_boxes(array) if index not in buffers]
            # Bytes are plain values. Among them are pickles, which differ even for equal objects.
            elif index in buffers or isinstance(array, arrays.Bytes):
                shardings.append("first")
            else:
                shardings.append("divisible" if _is_divisible(array) else "indivisible")
        self.plan = _engine.WritePlan(state, shardings, (rank, count))
        whole = {index: capturer.arrays[index] for index in self.plan.replicated()}
        replicas.checksum(self.plan, whole, replicated_shards, can_hash)
        self.arrays = [
            _byte_range(capturer.arrays[index], *span) if span else TorchArray(next(shards[index]).tensor)
            for index, span in self.plan.portions()
        ]

    def blocks(self) -> Any:
        """A state of just these arrays, for the engine to make room for."""
        return None, None, [(array.dtype, array.shape) for array in self.arrays]

    def lend(self, wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
        return arrays.lend(self.arrays, wanted)


def _buffers(state: Any, capturer: Capturer) -> set[int]:
    """Their indexes. DDP keeps no buffers alike: it sends rank 0's to the others before each step."""
    live = (buffer for module in capturer.modules.values() for buffer in module.buffers())
    identities = {array.identity() for array in map(libraries.writable, live) if array}
    found = {index for index, array in enumerate(capturer.arrays) if array.identity() in identities}
    # A state dict may hold copies of them.
    named = [item for node in dicts_in(state[0]) for name, item in node.items() if replicas.is_statistic(name)]
    for path, module in capturer.modules.items():
        if type(entries := plain(capturer.state_nodes[path])) is dict:
            named += [entries[name] for name in buffer_names(module) if name in entries]
    return found | {node.index for node in walk(named) if type(node) is _engine.Slot}


def _replicated_boxes(array: Any) -> list[Box]:
    return array.boxes if array.replica()[1] > 1 else []


def _own_boxes(array: Any, turn: int) -> list[Box]:
    """Ranks that hold the same boxes take turns."""
    replica, count = array.replica()
    return array.boxes if turn % count == replica else []


def _is_divisible(array: Array) -> bool:
    return array.tensor.is_contiguous() if isinstance(array, TorchArray) else array.span() is not None


def _byte_range(array: Array, start: int, stop: int) -> Array:
    if stop - start == array.size:
        return array
    if isinstance(array, TorchArray):
        width = ELEMENT_SIZES[array.dtype]
        return TorchArray(array.tensor.detach().view(-1)[start // width : stop // width])
    return _ByteRange(array, start, stop)


class _ByteRange(Array):
    def __init__(self, whole: Array, start: int, stop: int) -> None:
        super().__init__(whole.dtype, ((stop - start) // ELEMENT_SIZES[whole.dtype],))
        self._whole, self._start = whole, start

    def span(self) -> Span | None:
        span = self._whole.span()
        return span and (span[0] + self._start, self.size, span[2])

    def read_blocks(self) -> Iterator[Span]:
        yield from filter(None, [self.span()])
