"""Short digests that tell one trainer's model and data from another's, and are the same at each start."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from ..live.handles import is_a
from ..live.modules import unwrapped

_SAMPLES = 16
_MOST_ITEMS = 4096
_MOST_FLOATS = 64
"""Each float is one more chance that another machine rounds it the other way."""


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


def of_model(model: Any) -> str | None:
    """Of the names of its parameters, and of which of them train. Shapes depend on the sharding."""
    if model is None:
        return None
    wrappers = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
    named = unwrapped(model).named_parameters()
    return _digest(
        sorted(([part for part in name.split(".") if part not in wrappers], one.requires_grad) for name, one in named)
    )


def settings_of_model(model: Any) -> dict[str, Any]:
    """The names that its parts were loaded by, and the numbers in their configs."""
    parts = [vars(part) for part in model.modules()] if model is not None else []
    sources = {os.path.basename(str(part["name_or_path"]).rstrip("/")) for part in parts if "name_or_path" in part}
    found: dict[str, Any] = {}
    # A script may load its model from its last checkpoint.
    if not any(re.fullmatch(r"checkpoint-\d+", source) for source in sources):
        found["the model's name"] = " and ".join(sorted(sources))
    for config in [part["config"] for part in parts if "name_or_path" in part and "config" in part][:1]:
        found |= _numbers("config", config)
    for adapters in [part["peft_config"] for part in parts if isinstance(part.get("peft_config"), dict)][:1]:
        for name, config in adapters.items():
            found |= _numbers(f"peft_config.{name}", config)
    return found


def settings_of(name: str, part: Any) -> dict[str, Any]:
    """The class and the numbers of something that a trainer was given, such as its loss."""
    if part is None:
        return {}
    # A script's own objects may count their calls.
    is_stock = type(part).__module__.partition(".")[0] in ("torch", "transformers", "trl", "sentence_transformers")
    return {name: str(getattr(part, "__name__", type(part).__name__))} | (_numbers(name, part) if is_stock else {})


def _numbers(prefix: str, owner: Any) -> dict[str, Any]:
    # The trainer makes the ids of special tokens agree with the tokenizer's.
    named = ((name, one) for name, one in getattr(owner, "__dict__", {}).items() if not re.search("^_|token_id$", name))
    return {f"{prefix}.{name}": one for name, one in named if type(one) in (int, float) and math.isfinite(one)}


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
        flat = row.reshape(-1)
        return _plain(flat[:: len(flat) // _MOST_ITEMS + 1].tolist())
    if isinstance(row, list | tuple):
        most = _MOST_ITEMS if row and isinstance(row[0], int | str) else _MOST_FLOATS
        return [len(row), *(_plain(item) for item in row[:: len(row) // most + 1])]
    if isinstance(row, float):
        return f"{row:.2g}"
    if _is_path(row):
        return os.path.basename(row)
    return row if isinstance(row, str | bytes | int | None) else type(row).__name__
