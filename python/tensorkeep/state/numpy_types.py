"""NumPy's arrays, scalars and dtypes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._engine import Slot, Tagged
from .arrays import Array, Span, blocks
from .decode import Decoder, Deferred
from .encode import Encoder
from .numpy_dtypes import check_long_double, describe, engine_name, long_double_in, rebuild, rebuild_raw


class NumpyArray(Array):
    """One of a dtype that the engine lacks (text, dates, records, big-endian) is bytes along one more dimension."""

    def __init__(self, array: NDArray[Any]) -> None:
        name = engine_name(array.dtype)
        super().__init__(name or "uint8", array.shape if name else (*array.shape, array.itemsize))
        self.array = array
        self.opaque_dtype = None if name else describe(array.dtype)
        self.long_double = None if name else long_double_in(array.dtype)

    def identity(self) -> Hashable:
        place = _span(self.array)[0] if self.size else id(self.array)
        return "numpy", place, self.array.dtype, self.shape, self.array.strides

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


def _is_raw(dtype: np.dtype[Any]) -> bool:
    """Whether values of this dtype can be stored as their bytes."""
    return not dtype.hasobject and describe(dtype) is not None


def encode(value: Any, encoder: Encoder, path: str) -> Any:
    dtype = value.dtype if type(value) in (np.ndarray, np.memmap) else value
    if isinstance(dtype, np.dtype) and dtype.metadata:
        encoder.note_loss(path, "will load without its dtype's metadata", "save the metadata beside the array")
    if type(value) in (np.ndarray, np.memmap):
        if _is_raw(value.dtype):
            return _encode_array(value, encoder)
        if value.dtype.kind == "O" or (value.dtype.kind == "T" and not hasattr(value.dtype, "na_object")):
            return encoder.once(value, path, lambda *_: _encode_objects(value, encoder, path))
    elif isinstance(value, np.generic) and type(value) is value.dtype.type and _is_raw(value.dtype):
        return _encode_scalar(value, encoder, path)
    elif isinstance(value, np.dtype) and (described := describe(value)):
        return Tagged("numpy_dtype", None, {"dtype": described})
    return NotImplemented


def _encode_scalar(scalar: Any, encoder: Encoder, path: str) -> Tagged:
    dtype = scalar.dtype
    is_plain = dtype.kind == "U" or (dtype.kind in "biuf" and engine_name(dtype))
    attrs = {"dtype": describe(dtype), "bytes": scalar.tobytes()[: dtype.itemsize]}
    if bits := long_double_in(dtype):
        attrs["long_double"] = bits
    return Tagged("numpy_scalar", encoder.encode(scalar.item(), path) if is_plain else None, attrs)


def _encode_objects(array: NDArray[Any], encoder: Encoder, path: str) -> Tagged:
    attrs = {"items": array.ravel().tolist(), "shape": array.shape, "dtype": array.dtype.kind}
    return encoder.tagged("numpy_objects", None, attrs, path)


def _encode_array(array: NDArray[Any], encoder: Encoder) -> Tagged:
    memory = NumpyArray(array)
    attrs = {"dtype": memory.opaque_dtype} if memory.opaque_dtype else {}
    if memory.long_double:
        attrs["long_double"] = memory.long_double
    if np.isfortran(array):
        attrs["order"] = "F"
    return Tagged("numpy", encoder.add(memory), attrs)


def plan(node: Any, decoder: Decoder, path: str) -> Deferred:
    if type(node) is Slot or node.tag == "numpy":
        slot, attrs = (node, {}) if type(node) is Slot else (node.value, node.attrs)
        array = decoder.once(("numpy", slot.index), lambda: allocate(slot, attrs, decoder, path))
        return lambda: array
    if node.tag == "numpy_scalar":
        return lambda: _scalar(_dtype_of(node.attrs, path), node.attrs["bytes"])
    if node.tag == "numpy_dtype":
        return lambda: rebuild(node.attrs["dtype"], path)
    if node.tag == "numpy_objects":
        parts = decoder.plan_attrs(node, path)
        return lambda: _objects(**parts())
    raise decoder.unknown(node, path)


def allocate(slot: Slot, attrs: dict[str, Any], decoder: Decoder, path: str) -> NDArray[Any]:
    name, shape = decoder.describe(slot)
    dtype = _dtype_of(attrs, path) if "dtype" in attrs else rebuild_raw(name, path)
    array = np.empty(shape[:-1] if "dtype" in attrs else shape, dtype, order=attrs.get("order", "C"))
    if array.size and dtype.itemsize:
        decoder.fill(slot, NumpyArray(array))
    return array


def _dtype_of(attrs: dict[str, Any], path: str) -> np.dtype[Any]:
    dtype = rebuild_raw(attrs["dtype"], path)
    check_long_double(dtype, attrs.get("long_double"), path)
    return dtype


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    # Taken from an array, text would lose its trailing NULs.
    if dtype.kind == "U":
        return np.str_(data.decode("utf-32-le", errors="surrogatepass"))
    if dtype.type in (np.bytes_, np.void) and dtype.names is None:
        return dtype.type(data)
    return np.ndarray((), dtype, bytearray(data))[()]


def _objects(items: list[Any], shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    array = np.empty(len(items), "T" if dtype == "T" else object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def writable(value: Any) -> Array | None:
    is_plain = isinstance(value, np.ndarray) and _is_raw(value.dtype)
    return NumpyArray(value) if is_plain and value.flags.writeable else None
