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
    if tensor.is_nested:
        return "torch_nested", None, {"items": list(tensor.unbind()), "jagged": tensor.layout is torch.jagged}
    shape = tuple(tensor.shape)
    if tensor.is_meta:
        return "torch_meta", None, {"dtype": tensor.dtype, "shape": shape}
    if tensor.is_mkldnn:
        return "torch_mkldnn", tensor.to_dense(), {}
    if tensor.is_quantized:
        return "torch_quantized", tensor.int_repr(), {"dtype": tensor.dtype, "shape": shape} | _quantizer(tensor)
    attrs = {"layout": str(tensor.layout).removeprefix("torch.sparse_"), "shape": shape}
    if tensor.layout is torch.sparse_coo:
        return (
            "torch_sparse",
            tensor._values(),
            attrs | {"indices": [tensor._indices()], "coalesced": tensor.is_coalesced()},
        )
    if tensor.layout in _BY_ROW:
        return "torch_sparse", tensor.values(), attrs | {"indices": [tensor.crow_indices(), tensor.col_indices()]}
    return "torch_sparse", tensor.values(), attrs | {"indices": [tensor.ccol_indices(), tensor.row_indices()]}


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


def _nested(_: None, items: Any, jagged: bool) -> torch.Tensor:
    return torch.nested.nested_tensor(items, layout=torch.jagged if jagged else torch.strided)


BUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "torch_sparse": _sparse,
    "torch_quantized": _quantized,
    "torch_nested": _nested,
    "torch_mkldnn": lambda dense: dense.to_mkldnn(),
    "torch_meta": lambda _, dtype, shape: torch.empty(shape, dtype=dtype, device="meta"),
}
