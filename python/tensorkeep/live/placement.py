"""Reads stored tensors straight into the memory of live ones, where that is safe."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from .._engine import Slot, Tagged
from ..state import libraries
from ..state.decode import Decoder, Later
from .handles import is_a


def slot_of(node: Any) -> Slot | None:
    """The stored tensor, if `node` is a dense array."""
    inner = node.value if type(node) is Tagged and node.tag in ("torch", "numpy", "jax") else node
    return inner if type(inner) is Slot else None


@dataclass
class Offer:
    """A live array that might take a stored one. Calling this gives the array that did."""

    live: Any
    node: Any
    path: str
    is_owned: bool
    """Whether it is a module's or an optimizer's. Their claim on memory comes before that of other holders."""
    fresh: Later | None = None
    is_contested: bool = False
    """Whether its memory went to another stored tensor."""

    def __call__(self) -> Any:
        return self.fresh() if self.fresh else self.live


def settle(offers: list[Offer], decoder: Decoder) -> None:
    """Gives each piece of live memory to one stored tensor, and plans a fresh array for every other offer."""
    claims: dict[Hashable, tuple[int, bool]] = {}
    for offer in sorted(offers, key=lambda offer: not offer.is_owned):
        slot, array = slot_of(offer.node), libraries.writable(offer.live)
        if slot and array:
            meaning = offer.node.attrs.get("dtype") if type(offer.node) is Tagged else None
            fits = (array.dtype, array.shape) == decoder.describe(slot) and array.opaque_dtype == meaning
            memory = array.identity() if array.size else id(offer.live)
            if memory not in claims:
                claims[memory] = (slot.index, fits or offer.is_owned)
                if fits:
                    decoder.fill(slot, array)
                    continue
            elif claims[memory] == (slot.index, True) and (fits or not offer.is_owned):
                continue
            else:
                offer.is_contested = claims[memory][0] != slot.index
        offer.fresh = decoder.plan(offer.node, offer.path)


def overwrite(offer: Offer) -> Any:
    """For an array that is registered by itself: it keeps its dtype, as a module's parameter does."""
    live, value = offer.live, offer()
    if is_a(live, "torch", "Tensor"):
        import torch

        if value is not live:
            with torch.inference_mode(live.is_inference()), torch.no_grad():
                live.copy_(torch.as_tensor(value))
        _note_change(live)
    elif value is not live:
        live[...] = value
    return live


def adopt(offer: Offer) -> Any:
    """For an array inside a container: it takes the saved shape and dtype, and keeps its identity if it can."""
    live, value = offer.live, offer()
    if not (is_a(live, "torch", "Tensor") and is_a(value, "torch", "Tensor")) or offer.is_contested:
        return value
    if value is not live:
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
