"""The stored forms of NumPy's dtypes. The `descr` of `.npy` files would not do: it takes `bfloat16` for raw bytes."""

import functools
from typing import Any

import numpy as np

from ..errors import Unsupported
from . import libraries
from .arrays import ELEMENT_SIZES


@functools.lru_cache(maxsize=256)
def engine_name(dtype: np.dtype[Any]) -> str | None:
    return dtype.name if dtype.isnative and ELEMENT_SIZES.get(dtype.name) == dtype.itemsize else None


def describe(dtype: np.dtype[Any]) -> Any:
    """Plain values from which `rebuild` makes an equal dtype, or `None` if there are none."""
    if dtype.subdtype:
        base = describe(dtype.base)
        return base and (base, dtype.shape)
    if dtype.fields is None or dtype.names is None:
        is_builtin = dtype.kind != "T" and dtype.type.__module__ == "numpy"
        return engine_name(dtype) or (dtype.str if is_builtin else None)
    fields = [dtype.fields[name] for name in dtype.names]
    formats, titles = [describe(field[0]) for field in fields], [(*field, None)[2] for field in fields]
    if None in formats or not all(isinstance(title, str | None) for title in titles):
        return None
    record = {"names": list(dtype.names), "formats": formats, "offsets": [field[1] for field in fields]}
    return record | {"titles": titles, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}


def rebuild(described: Any, path: str) -> np.dtype[Any]:
    if type(described) is tuple:
        return np.dtype((rebuild(described[0], path), described[1]))
    if type(described) is dict:
        record: Any = described | {"formats": [rebuild(field, path) for field in described["formats"]]}
        described = record
    elif described in ELEMENT_SIZES and not hasattr(np, described):
        described = _from_ml_dtypes(described, path)
    dtype: np.dtype[Any] = np.dtype(described)
    return dtype


def rebuild_raw(described: Any, path: str) -> np.dtype[Any]:
    """For stored bytes, which must never be taken for pointers."""
    dtype = rebuild(described, path)
    if dtype.hasobject:
        raise Unsupported(f"{path or 'the array'} claims to be raw Python objects\nhint: do not trust this checkpoint")
    return dtype


def _from_ml_dtypes(name: str, path: str) -> Any:
    if libraries.is_installed("ml_dtypes"):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return getattr(ml_dtypes, name)
    raise Unsupported(f"{path or 'the array'} is of dtype {name}, which NumPy lacks\nhint: install ml_dtypes")
