"""Short digests that tell one trainer's model and data from another's, and are the same at each start."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from ..live.handles import is_a
from ..live.modules import unwrapped

_SAMPLES = 16
_LONGEST_ROW = 64


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


def of_model(model: Any) -> str | None:
    """Of the names of its parameters, and of the model that it was loaded from. Shapes depend on the sharding."""
    if model is None:
        return None
    model = unwrapped(model)
    wrappers = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
    names = [[part for part in name.split(".") if part not in wrappers] for name, _ in model.named_parameters()]
    source = str(getattr(model, "name_or_path", "")).rstrip("/").rpartition("/")[2]
    return _digest([source, sorted(names)])


def of_data(data: Any) -> str | None:
    """Of its length and of some rows. `None` for a stream, or whatever else has no length.

    It never asks a dataset for a sample: that may draw random numbers, or open a file that workers must open.
    """
    try:
        return _digest(_outline(data))
    except Exception:
        return None


def _outline(data: Any) -> object:
    if is_a(data, "torch.utils.data", "DataLoader"):
        return [_outline(data.dataset), _rows(getattr(data.sampler, "indices", None))]
    if isinstance(data, Mapping):
        return {name: _outline(part) for name, part in data.items()}
    if is_a(data, "torch.utils.data", "Subset"):
        return [_outline(data.dataset), [int(index) for index in data.indices]]
    if is_a(data, "torch.utils.data", "ConcatDataset"):
        return [_outline(part) for part in data.datasets]
    if is_a(data, "torch.utils.data", "IterableDataset"):
        raise TypeError("a stream has no length")
    length = len(data)
    if (rows := _rows(data)) is not None:
        return [length, rows]
    return [length, _columns(list(getattr(data, "__dict__", {}).values()), length, depth=2)]


def _columns(values: list[Any], length: int, depth: int) -> list[object]:
    """The rows of those attributes of a dataset that have one for each sample."""
    found: list[object] = []
    for value in values:
        if _is_table(value) and len(value) == length and not isinstance(value, tuple):
            found.append(_rows(value))
        elif depth and isinstance(value, Mapping | tuple) and len(value) <= _SAMPLES:
            found += _columns(list(value.values() if isinstance(value, Mapping) else value), length, depth - 1)
    return found


def _is_table(value: object) -> bool:
    kinds = ("datasets", "Dataset"), ("pandas", "DataFrame"), ("pandas", "Series")
    is_array = (is_a(value, "torch", "Tensor") or is_a(value, "numpy", "ndarray")) and getattr(value, "ndim", 0) > 0
    return isinstance(value, list | tuple | range) or is_array or any(is_a(value, *kind) for kind in kinds)


def _rows(table: Any) -> object:
    if not _is_table(table) or len(table) == 0:
        return None
    positions = sorted({(len(table) - 1) * turn // (_SAMPLES - 1) for turn in range(_SAMPLES)})
    if is_a(table, "datasets", "Dataset"):
        # Its transforms may be random.
        return _plain(table.with_format(None)[positions])
    if hasattr(table, "iloc"):
        return _plain(table.iloc[positions].to_numpy().tolist())
    # Another machine may list the same files in another order.
    if isinstance(table, list) and _is_path(table[0][0] if isinstance(table[0], tuple) else table[0]):
        return sorted(repr(_plain(row)) for row in table)
    return [_plain(table[position]) for position in positions]


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and " " not in value and "." in value[-6:])


def _plain(row: Any) -> object:
    """On another machine, floats may differ in their last bits, and files may be in another directory."""
    if isinstance(row, Mapping):
        return {str(name): _plain(value) for name, value in row.items()}
    if hasattr(row, "reshape") and hasattr(row, "tolist"):
        return _plain(row.reshape(-1)[:_LONGEST_ROW].tolist())
    if isinstance(row, list | tuple):
        return [_plain(item) for item in row[:_LONGEST_ROW]]
    if isinstance(row, float):
        return f"{row:.2g}"
    if _is_path(row):
        return os.path.basename(row)
    return row if isinstance(row, str | bytes | int | None) else type(row).__name__
