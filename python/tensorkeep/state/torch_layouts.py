"""torch's other tensors, each stored as the dense ones that it is made of."""

from collections.abc import Callable
from typing import Any

import torch

from .standard_types import Parts

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_SPARSE = {
    str(layout).removeprefix("torch.sparse_"): layout
    for layout in (torch.sparse_coo, *_BY_ROW, torch.sparse_csc, torch.sparse_bsc)
}


def take_apart(tensor: Any) -> Parts:
    """Raises `RuntimeError` for a tensor that could not be built again."""
    if tensor.layout is torch.jagged:
        jagged_dim = next(dim for dim, length in enumerate(tensor.shape) if isinstance(length, torch.SymInt))
        rows = {"offsets": tensor.offsets(), "lengths": tensor.lengths(), "jagged_dim": jagged_dim}
        return "torch_jagged", tensor.values(), rows
    if tensor.is_nested:
        return "torch_nested", None, {"items": list(tensor.unbind()), "dtype": tensor.dtype}
    shape = tuple(tensor.shape)
    if tensor.is_meta:
        if tensor.layout is not torch.strided or tensor.is_quantized:
            raise RuntimeError("a meta tensor must be dense")
        return "torch_meta", None, {"dtype": tensor.dtype, "shape": shape}
    if tensor.is_mkldnn:
        return "torch_mkldnn", tensor.to_dense(), {}
    if tensor.is_quantized:
        return "torch_quantized", tensor.int_repr(), {"dtype": tensor.dtype, "shape": shape} | _quantizer(tensor)
    attrs: dict[str, Any] = {"layout": str(tensor.layout).removeprefix("torch.sparse_"), "shape": shape}
    values = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_sparse:
        attrs |= {"indices": [tensor._indices()], "coalesced": tensor.is_coalesced()}
    elif tensor.layout in _BY_ROW:
        attrs["indices"] = [tensor.crow_indices(), tensor.col_indices()]
    else:
        attrs["indices"] = [tensor.ccol_indices(), tensor.row_indices()]
    # torch makes invalid ones without a check. What the load would refuse must not be acknowledged.
    _sparse(values, **attrs)
    return "torch_sparse", values, attrs


def _quantizer(tensor: Any) -> dict[str, Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"scale": scales, "zero_point": zero_points, "axis": tensor.q_per_channel_axis()}


def _sparse(values: Any, layout: str, shape: Any, indices: Any, coalesced: bool = False) -> torch.Tensor:
    # Indices out of range would let later operations write anywhere in memory.
    if layout == "coo":
        return torch.sparse_coo_tensor(indices[0], values, shape, is_coalesced=coalesced, check_invariants=True)
    compressed, plain = indices
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=_SPARSE[layout], device=values.device, check_invariants=True
    )


def _quantized(data: Any, dtype: Any, shape: Any, scale: Any, zero_point: Any, axis: int | None = None) -> torch.Tensor:
    options = {"dtype": dtype, "device": data.device}
    if axis is None:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, **options)
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=axis, **options
        )
    raw = torch.empty(0, dtype=torch.uint8, device=data.device).set_(tensor.untyped_storage())
    raw[: data.nbytes] = data.contiguous().view(-1).view(torch.uint8)
    return tensor


BUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "torch_sparse": _sparse,
    "torch_quantized": _quantized,
    "torch_jagged": torch.nested.nested_tensor_from_jagged,
    "torch_nested": lambda _, items, dtype: torch.nested.nested_tensor(items, dtype=dtype),
    "torch_mkldnn": lambda dense: dense.to_mkldnn(),
    "torch_meta": lambda _, dtype, shape: torch.empty(shape, dtype=dtype, device="meta"),
}
