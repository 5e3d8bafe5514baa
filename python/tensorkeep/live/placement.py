"""Reads stored tensors straight into the memory of live ones, where that is safe."""

import bisect
import ctypes
import logging
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from .._engine import Slot, Tagged
from ..state import libraries
from ..state.arrays import X86_LONG_DOUBLE, Array
from ..state.decode import Decoder, Deferred
from ..state.nodes import join, walk
from .handles import is_a


def slot_of(node: Any) -> Slot | None:
    """The stored tensor, if `node` is a dense array."""
    inner = node.value if type(node) is Tagged and node.tag in ("torch", "numpy", "jax") else node
    return inner if type(inner) is Slot else None


def _was_dtensor(node: Any) -> bool:
    return type(node) is Tagged and node.tag == "torch" and "dtensor" in node.attrs


def holds_dtensors(node: Any) -> bool:
    return "torch.distributed.tensor" in sys.modules and any(map(_was_dtensor, walk(node)))


def dtensors_in(state: Any, path: str) -> dict[str, Any]:
    """By their paths."""
    items = state.items() if isinstance(state, Mapping) else enumerate(state) if isinstance(state, list | tuple) else ()
    found = {path: state} if libraries.is_dtensor(state) else {}
    for key, item in items:
        found |= dtensors_in(item, join(path, key))
    return found


def plan_like(template: Any, node: Any, path: str, decoder: Decoder) -> Deferred | None:
    """A fresh `DTensor` on the mesh of `template`, so that this rank reads no more than its shard."""
    from ..state import dtensors

    if (slot := slot_of(node)) is None:
        return None
    key = ("dtensor", slot.index, template.device_mesh, template.placements)
    tensor = decoder.once(key, lambda: dtensors.allocate(template, slot, _was_dtensor(node), decoder, path))
    return None if tensor is None else lambda: tensor


@dataclass
class RestoreTarget:
    """A live array that might take a stored one. Calling this gives the array that did."""

    live: Any
    node: Any
    path: str
    is_owned: bool
    """Whether it is a module's or an optimizer's. Their claim on memory comes before that of other holders."""
    fresh: Deferred | None = None
    is_contested: bool = False
    """Whether its memory went to another stored tensor."""
    is_view: bool = False
    """Whether it lies inside an array that another stored tensor fills, as `rows[0]` does in `rows`."""

    def __call__(self) -> Any:
        return self.fresh() if self.fresh else self.live


class _Ranges:
    """The memory of contiguous arrays."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []

    def add(self, live: Any, array: Array) -> None:
        if array.size and (array.span() or (array.is_on_cuda and live.is_contiguous())):
            bisect.insort(self._ranges, (_address(live), array.size))

    def hold(self, live: Any, array: Array) -> bool:
        if array.is_sharded:
            return False
        address = _address(live)
        after = bisect.bisect(self._ranges, address, key=lambda one: one[0])
        return bool(array.size and after) and address < sum(self._ranges[after - 1])


def _address(live: Any) -> int:
    live = live.to_local() if libraries.is_dtensor(live) else live
    return int(live.data_ptr() if is_a(live, "torch", "Tensor") else live.__array_interface__["data"][0])


def _is_same(live: Any, value: Any) -> bool:
    def bits(array: Array | None) -> object:
        return array and (array.dtype, array.shape, [ctypes.string_at(*span[:2]) for span in array.read_blocks()])

    return type(live) is type(value) and bits(libraries.writable(live)) == bits(libraries.writable(value))


def _means_the_same(array: Array, node: Any) -> bool:
    attrs = node.attrs if type(node) is Tagged else {}
    long_double = attrs.get("long_double", X86_LONG_DOUBLE)
    return array.opaque_dtype == attrs.get("dtype") and array.long_double in (None, long_double)


def settle(offers: list[RestoreTarget], decoder: Decoder) -> None:
    """Gives each piece of live memory to one stored tensor, and plans a fresh array for every other offer."""
    claims: dict[Hashable, tuple[int, bool]] = {}
    filled = _Ranges()
    arrays = [(offer, libraries.writable(offer.live)) for offer in offers]
    for offer, array in sorted(arrays, key=lambda pair: (not pair[0].is_owned, -pair[1].size if pair[1] else 0)):
        slot = slot_of(offer.node)
        if slot and array:
            fits = (array.dtype, array.shape) == decoder.describe(slot) and _means_the_same(array, offer.node)
            memory = array.identity() if array.size else id(offer.live)
            if memory not in claims and not offer.is_owned and filled.hold(offer.live, array):
                offer.is_view = True
            elif memory not in claims:
                claims[memory] = (slot.index, fits or offer.is_owned)
                if fits:
                    decoder.fill(slot, array)
                    filled.add(offer.live, array)
                    continue
            elif claims[memory] == (slot.index, True) and (fits or not offer.is_owned):
                continue
            else:
                offer.is_contested = claims[memory][0] != slot.index
        offer.fresh = decoder.plan(offer.node, offer.path)


def overwrite(offer: RestoreTarget) -> Any:
    """For an array that is registered by itself: it keeps its dtype, as a module's parameter does."""
    live, value = offer.live, offer()
    saved, here = (str(one.dtype).removeprefix("torch.") for one in (value, live))
    if saved != here:
        logging.getLogger("tensorkeep").warning("%r was saved as %s, and is %s here", offer.path, saved, here)
    if is_a(live, "torch", "Tensor"):
        import torch

        from ..state import bounce_buffer

        if value is not live:
            with torch.inference_mode(live.is_inference()), torch.no_grad():
                bounce_buffer.copy(live, torch.as_tensor(value))
        _note_change(live)
    elif value is not live:
        live[...] = value
    return live


def adopt(offer: RestoreTarget) -> Any:
    """For an array inside a container: it takes the saved shape and dtype, and keeps its identity if it can."""
    live, value = offer.live, offer()
    if offer.is_view:
        # It may have been a view of another part when it was saved.
        return live if _is_same(live, value) else value
    if not (is_a(live, "torch", "Tensor") and is_a(value, "torch", "Tensor")) or offer.is_contested:
        return value
    if value is not live and hasattr(value, "__tensor_flatten__"):
        # Its data is in its attributes, which assigning to `data` would not replace.
        if type(value) is not type(live) or value.shape != live.shape:
            return value
        live.detach().copy_(value)
    elif value is not live:
        try:
            live.data = value.detach().to(live.device) if live.numel() else value.detach()
        except RuntimeError:
            return value
    _note_change(live)
    return live


def _note_change(tensor: Any) -> None:
    """Autograd must refuse a backward pass that saved the old values."""
    import torch

    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
