"""The stored forms of NumPy's dtypes. The `descr` of `.npy` files would not do: it takes `bfloat16` for raw bytes."""

import functools
from typing import Any

import numpy as np

from ..errors import Unsupported
from . import libraries, losses
from .arrays import ELEMENT_SIZES, X86_LONG_DOUBLE

_LONG_DOUBLE = int(np.finfo(np.longdouble).nmant)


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


def long_double_in(dtype: np.dtype[Any]) -> int | None:
    """If `dtype` holds long doubles, the bits in their fraction on this processor."""
    if fields := dtype.base.fields:
        return _LONG_DOUBLE if any(long_double_in(field[0]) for field in fields.values()) else None
    return _LONG_DOUBLE if dtype.base.type in (np.longdouble, np.clongdouble) else None


def check_long_double(dtype: np.dtype[Any], saved: int | None, path: str) -> None:
    """Processors give one dtype to different kinds of long double, so the same bytes would be other numbers."""
    here = long_double_in(dtype)
    if here and saved and saved != here:
        raise Unsupported(
            f"{path or 'the array'} holds long doubles with {saved} bits of fraction, and this processor's have {here}"
            "\nhint: convert it to float64 on the kind of processor that saved it, or leave it out with keys"
        )
    if here and not saved and here != X86_LONG_DOUBLE:
        loss = "holds long doubles from an unknown processor, and their values are wrong here if that was an x86"
        losses.warn(path, loss, "convert it to float64 on the kind of processor that saved it")


def _from_ml_dtypes(name: str, path: str) -> Any:
    if libraries.is_installed("ml_dtypes"):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return getattr(ml_dtypes, name)
    raise Unsupported(f"{path or 'the array'} is of dtype {name}, which NumPy lacks\nhint: install ml_dtypes")
