"""torch's dense tensors, dtypes, sizes and devices."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from .._engine import Slot, Tagged
from ..errors import Unsupported
from . import bounce_buffer, libraries, torch_layouts, torch_subclasses
from .arrays import ELEMENT_SIZES, Array, Span, blocks
from .decode import Decoder, Deferred
from .encode import Encoder

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchArray(Array):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(name_of(tensor.dtype), tuple(tensor.shape))
        self.tensor, self.is_on_cuda = tensor, tensor.is_cuda
        self._version = _version_of(tensor)

    def identity(self) -> Hashable:
        tensor = self.tensor
        place = tensor.data_ptr() if self.size else id(tensor)
        return place, tensor.device, self.dtype, self.shape, tensor.stride(), _is_lazy(tensor)

    def has_changed(self) -> bool:
        return _version_of(self.tensor) != self._version

    def span(self) -> Span | None:
        return span_of(self.tensor) if self.tensor.is_cpu and self.is_in_stored_form() else None

    def is_in_stored_form(self) -> bool:
        return self.tensor.is_contiguous() and not any(_is_lazy(self.tensor))

    def bits(self) -> torch.Tensor:
        """The same memory as integers where possible, since torch cannot copy every dtype."""
        tensor = self.tensor.detach()
        return tensor if any(_is_lazy(tensor)) else tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))

    def read_blocks(self) -> Iterator[Span]:
        for block in self._settled_blocks():
            yield span_of(bounce_buffer.copy(torch.empty(block.shape, dtype=block.dtype, device="cpu"), block))

    def write_blocks(self, fill: Callable[[Span], None]) -> None:
        for block in self._settled_blocks():
            staged = torch.empty(block.shape, dtype=block.dtype, device="cpu")
            fill(span_of(staged))
            with torch.inference_mode(block.is_inference()):
                bounce_buffer.copy(block, staged)

    def _settled_blocks(self) -> Iterator[torch.Tensor]:
        if self.is_on_cuda:
            # Work on other streams may still be using the tensor.
            torch.cuda.synchronize(self.tensor.device)
        return blocks(self.bits(), self.tensor.element_size())


def span_of(tensor: torch.Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes, tensor


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_lazy(tensor: torch.Tensor) -> tuple[bool, bool]:
    """A conjugate or negative view holds other bytes than its values."""
    return tensor.is_conj(), tensor.is_neg()


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str, path: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"{path or 'the tensor'} is of dtype {name}, which this torch lacks\nhint: upgrade torch")
    return dtype


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _has_memory(tensor: torch.Tensor) -> bool:
    """Sharding and offloading libraries free a tensor's storage and leave its shape."""
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        extent = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + extent) * tensor.element_size()
    return not tensor.numel() or (tensor.untyped_storage().nbytes() >= needed and tensor.data_ptr() != 0)


def encode(value: Any, encoder: Encoder, path: str) -> Any:
    kind = type(value)
    if kind in _PLAIN or (isinstance(value, torch.Tensor) and value.is_nested):
        return _encode_tensor(value, encoder, path)
    if kind is torch.dtype:
        return Tagged("torch_dtype", name_of(value))
    if kind is torch.device:
        return Tagged("torch_device", str(value))
    if kind is torch.Size:
        return Tagged("torch_size", None, {"items": tuple(value)})
    if kind is torch.qscheme:
        return Tagged("torch_qscheme", str(value).removeprefix("torch."))
    if isinstance(value, torch.Tensor) and libraries.is_dtensor(value):
        return _with_attrs(_dtensors().encode(value, encoder, path), value, {"dtensor": True})
    if shard := _flat_shard(value):
        return _with_attrs(encoder.add(shard), value, {})
    if isinstance(value, torch.Tensor) and not encoder.prefers_pickle:
        return torch_subclasses.encode(value, encoder, path)
    return NotImplemented


def _dtensors() -> Any:
    """Importing `DTensor` takes long, so that is left to those who use it."""
    return importlib.import_module(f"{__package__}.dtensors")


def _flat_shard(value: object) -> Array | None:
    name = f"{__package__}.flat_shards"
    return sys.modules[name].Sharded(value) if libraries.is_a(value, name, "FlatShard") else None


def _encode_tensor(tensor: torch.Tensor, encoder: Encoder, path: str) -> Any:
    if not _is_dense(tensor):
        return encoder.once(tensor, path, lambda *_: _encode_parts(tensor, encoder, path))
    if name_of(tensor.dtype) not in ELEMENT_SIZES:
        return NotImplemented
    if not _has_memory(tensor):
        raise encoder.refusal(path, "this tensor's storage has been freed", "gather it before saving")
    if names := [name for name in vars(tensor) if not name.startswith("_")]:
        encoder.note_loss(path, f"will load without its attribute {names[0]!r}", "save attributes beside their tensor")
    # Kernels may round differently in another memory format, so exact resuming needs this.
    attrs = {"dim_order": _dim_order(tensor)} if _is_permuted(tensor) else {}
    return _with_attrs(encoder.add(TorchArray(tensor)), tensor, attrs)


def _encode_parts(tensor: torch.Tensor, encoder: Encoder, path: str) -> Any:
    try:
        parts = torch_layouts.take_apart(tensor.detach())
    except RuntimeError as error:
        raise encoder.refusal(path, f"this tensor could not be loaded again: {error}", "make it dense") from error
    return _with_attrs(encoder.tagged(*parts, path), tensor, {})


def _with_attrs(node: Slot | Tagged, tensor: torch.Tensor, attrs: dict[str, Any]) -> Slot | Tagged:
    if type(tensor) is torch.nn.Parameter:
        attrs["parameter"] = True
    if tensor.requires_grad:
        attrs["requires_grad"] = True
    if not (tensor.is_cpu or tensor.is_meta):
        attrs["device"] = tensor.device.type
    return Tagged("torch", node, attrs) if attrs else node


def _is_permuted(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.permute(_dim_order(tensor)).is_contiguous()


def _dim_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def plan(node: Any, decoder: Decoder, path: str) -> Deferred:
    if type(node) is Slot or node.tag in torch_layouts.BUILDERS:
        return _plan_tensor(node, {}, decoder, path)
    if node.tag == "torch":
        return _plan_tensor(node.value, node.attrs, decoder, path)
    if node.tag in torch_subclasses.TAGS:
        return torch_subclasses.plan(node, decoder, path)
    if node.tag == "torch_dtype":
        return lambda: dtype_named(node.value, path)
    if node.tag == "torch_device":
        return lambda: torch.device(node.value)
    if node.tag == "torch_size":
        return lambda: torch.Size(node.attrs["items"])
    if node.tag == "torch_qscheme" and isinstance(scheme := vars(torch).get(node.value), torch.qscheme):
        return lambda: scheme
    raise decoder.unknown(node, path)


def _plan_tensor(node: Any, attrs: dict[str, Any], decoder: Decoder, path: str) -> Deferred:
    device = decoder.device if decoder.device is not None else _available(attrs.get("device", "cpu"))
    flags = (attrs.get("parameter", False), attrs.get("requires_grad", False))
    if type(node) is Slot:
        tensor = decoder.once(("torch", node.index), lambda: _allocate(node, attrs, device, decoder, path))
        return lambda: decoder.once(("torch", node.index, flags), lambda: _with_flags(tensor, *flags))
    if node.tag not in torch_layouts.BUILDERS:
        raise decoder.unknown(node, path)
    value, parts = decoder.plan(node.value, path), decoder.plan_attrs(node, path)
    build = torch_layouts.BUILDERS[node.tag]
    return lambda: _with_flags(build(value(), **parts()), *flags)


def _available(device_type: str) -> str:
    backend = getattr(torch, device_type, None)
    return device_type if backend and hasattr(backend, "is_available") and backend.is_available() else "cpu"


def _allocate(slot: Slot, attrs: dict[str, Any], device: Any, decoder: Decoder, path: str) -> torch.Tensor:
    name, shape = decoder.describe(slot)
    dtype = dtype_named(name, path)
    if "dim_order" in attrs:
        tensor = torch.empty_permuted(shape, attrs["dim_order"], dtype=dtype, device=device)
    else:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    if not tensor.is_meta:
        decoder.fill(slot, TorchArray(tensor))
    return tensor


def _with_flags(tensor: torch.Tensor, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor


def writable(value: Any) -> Array | None:
    if libraries.is_dtensor(value):
        with contextlib.suppress(Unsupported):
            shards: Array = _dtensors().array_of(value)
            return shards
    if type(value) not in _PLAIN or not _is_dense(value) or name_of(value.dtype) not in ELEMENT_SIZES:
        return _flat_shard(value)
    is_expanded = not value.is_contiguous() and 0 in value.stride()
    return TorchArray(value) if _has_memory(value) and not is_expanded else None
