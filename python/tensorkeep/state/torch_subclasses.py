"""Subclasses of `torch.Tensor`: those that wrap other tensors, as torchao's do, and those that hold their own data.

They are stored as `torch.save` has them: a class, a shape, and the attributes. No `__init__` is called.
"""

from typing import Any

import torch

from .._engine import Tagged
from ..errors import Unsupported
from . import objects
from .decode import Decoder, Deferred
from .encode import Encoder

TAGS = ("torch_wrapper", "torch_subclass")
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


def _tag_for(kind: Any) -> str | None:
    if not issubclass(kind, torch.Tensor) or issubclass(kind, _LAZY):
        return None
    if hasattr(kind, "__tensor_flatten__"):
        return "torch_wrapper"
    return "torch_subclass" if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else None


def encode(tensor: torch.Tensor, encoder: Encoder, path: str) -> Any:
    if not (tag := _tag_for(type(tensor))):
        return NotImplemented
    return encoder.once(tensor, path, lambda *_: _encode(tag, tensor, encoder, path))


def _encode(tag: str, tensor: torch.Tensor, encoder: Encoder, path: str) -> Tagged:
    attrs: dict[str, Any] = {"class": objects.class_name(type(tensor)), "requires_grad": tensor.requires_grad}
    if tag == "torch_subclass":
        with torch._C.DisableTorchFunctionSubclass():
            data = tensor.detach().as_subclass(torch.Tensor)
        return encoder.tagged(tag, data, attrs | {"attributes": dict(vars(tensor))}, path)
    attrs |= {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "strides": tensor.stride()}
    return encoder.tagged(tag, dict(vars(tensor)), attrs, path)


def plan(node: Tagged, decoder: Decoder, path: str) -> Deferred:
    kind: Any = decoder.class_for(node, path)
    if kind is None or _tag_for(kind) != node.tag:
        raise Unsupported(
            f"{path or 'the tensor'} was saved from a {node.attrs['class']}, and there is no such tensor class here\n"
            "hint: import the module that defines it first"
        )
    value, planned_attrs = decoder.plan(node.value, path), decoder.plan_attrs(node, path)

    def build() -> Any:
        attrs = planned_attrs()
        if node.tag == "torch_subclass":
            attributes, tensor = attrs["attributes"], torch.Tensor._make_subclass(kind, value(), attrs["requires_grad"])
        else:
            attributes = value()
            device = next((part.device for part in attributes.values() if isinstance(part, torch.Tensor)), None)
            options = {name: attrs[name] for name in ("strides", "dtype", "requires_grad")}
            tensor = torch.Tensor._make_wrapper_subclass(kind, attrs["shape"], device=device, **options)
        vars(tensor).update(attributes)
        return tensor

    return build
