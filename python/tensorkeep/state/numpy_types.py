"""NumPy's arrays, scalars and dtypes."""

import ast
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._engine import Slot, Tagged
from ..errors import Unsupported
from . import libraries
from .arrays import ELEMENT_SIZES, Array, Span, blocks
from .decode import Decoder, Later
from .encode import Encoder


class NumpyArray(Array):
    """One of a dtype that the engine lacks (text, dates, records, big-endian) is bytes along one more dimension."""

    def __init__(self, array: NDArray[Any]) -> None:
        name = _engine_name(array.dtype)
        super().__init__(name or "uint8", array.shape if name else (*array.shape, array.itemsize))
        self.array = array
        self.opaque_dtype = None if name else _describe(array.dtype)

    def identity(self) -> Hashable:
        return "numpy", _span(self.array)[0], self.array.dtype, self.shape, self.array.strides

    def span(self) -> Span | None:
        return _span(self.array) if self.array.flags.c_contiguous else None

    def read_blocks(self) -> Iterator[Span]:
        return (_span(block.copy(order="C")) for block in blocks(self.array, self.array.itemsize))

    def write_blocks(self, fill: Callable[[Span], None]) -> None:
        for block in blocks(self.array, self.array.itemsize):
            staged = np.empty(block.shape, block.dtype)
            fill(_span(staged))
            block[...] = staged


def _span(array: NDArray[Any]) -> Span:
    return array.__array_interface__["data"][0], array.nbytes, array


@functools.lru_cache(maxsize=256)
def _engine_name(dtype: np.dtype[Any]) -> str | None:
    return dtype.name if dtype.isnative and ELEMENT_SIZES.get(dtype.name) == dtype.itemsize else None


def _describe(dtype: np.dtype[Any]) -> str:
    """The engine's name for it, or else the `descr` of an `.npy` header."""
    return _engine_name(dtype) or repr(np.lib.format.dtype_to_descr(dtype))


def dtype_named(name: str, path: str) -> np.dtype[Any]:
    if name not in ELEMENT_SIZES:
        return np.lib.format.descr_to_dtype(ast.literal_eval(name))
    if hasattr(np, name):
        return np.dtype(name)
    if libraries.is_installed("ml_dtypes"):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            kind: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(kind)
    raise Unsupported(f"{path or 'the array'} is of dtype {name}, which NumPy lacks\nhint: install ml_dtypes")


def _raw_dtype(name: str, path: str) -> np.dtype[Any]:
    """Stored bytes must never be taken for pointers."""
    dtype = dtype_named(name, path)
    if dtype.hasobject:
        raise Unsupported(f"{path or 'the array'} claims to be raw Python objects\nhint: do not trust this checkpoint")
    return dtype


def encode(value: Any, encoder: Encoder, path: str) -> Any:
    if type(value) in (np.ndarray, np.memmap):
        return _encode_array(value, encoder, path)
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        shown = value.item() if value.dtype.kind in "bif" and _engine_name(value.dtype) else None
        return Tagged("numpy_scalar", shown, {"dtype": _describe(value.dtype), "bytes": value.tobytes()})
    if isinstance(value, np.dtype) and value.kind != "T":
        return Tagged("numpy_dtype", _describe(value))
    return NotImplemented


def _encode_array(array: NDArray[Any], encoder: Encoder, path: str) -> Any:
    if array.dtype.hasobject:
        is_text = array.dtype.kind == "T" and not hasattr(array.dtype, "na_object")
        if not is_text and array.dtype.kind != "O":
            return NotImplemented
        items = encoder.encode(array.ravel().tolist(), path)
        return Tagged("numpy_objects", None, {"items": items, "shape": array.shape, "dtype": array.dtype.kind})
    memory = NumpyArray(array)
    attrs = {"dtype": memory.opaque_dtype} if memory.opaque_dtype else {}
    if np.isfortran(array):
        attrs["order"] = "F"
    return Tagged("numpy", encoder.add(memory), attrs)


def plan(node: Any, decoder: Decoder, path: str) -> Later:
    if type(node) is Slot or node.tag == "numpy":
        slot, attrs = (node, {}) if type(node) is Slot else (node.value, node.attrs)
        array = decoder.once(("numpy", slot.index), lambda: allocate(slot, attrs, decoder, path))
        return lambda: array
    if node.tag == "numpy_scalar":
        dtype, data = _raw_dtype(node.attrs["dtype"], path), node.attrs["bytes"]
        return lambda: np.frombuffer(bytearray(data), dtype)[0] if dtype.itemsize else dtype.type("")
    if node.tag == "numpy_dtype":
        return lambda: dtype_named(node.value, path)
    if node.tag == "numpy_objects":
        parts = decoder.plan_attrs(node, path)
        return lambda: _objects(**parts())
    raise decoder.unknown(node, path)


def allocate(slot: Slot, attrs: dict[str, Any], decoder: Decoder, path: str) -> NDArray[Any]:
    name, shape = decoder.describe(slot)
    dtype = _raw_dtype(attrs.get("dtype", name), path)
    array = np.empty(shape[:-1] if "dtype" in attrs else shape, dtype, order=attrs.get("order", "C"))
    if array.size and dtype.itemsize:
        decoder.fill(slot, NumpyArray(array))
    return array


def _objects(items: list[Any], shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    array = np.empty(len(items), "T" if dtype == "T" else object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def writable(value: Any) -> Array | None:
    is_plain = isinstance(value, np.ndarray) and not value.dtype.hasobject
    return NumpyArray(value) if is_plain and value.flags.writeable else None
