"""JAX's arrays and random keys."""

from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from .._engine import Tagged
from . import numpy_types
from .arrays import ELEMENT_SIZES, Array, Span
from .decode import Decoder, Deferred
from .encode import Encoder

_WEAK_DTYPES = [(int, "int32", "int64"), (float, "float32", "float64"), (complex, "complex64", "complex128")]


class JaxArray(Array):
    """It comes to the host whole, which costs no copy if it is there already."""

    def __init__(self, array: jax.Array) -> None:
        super().__init__(array.dtype.name, array.shape)
        self.array = array

    def identity(self) -> Hashable:
        return "jax", id(self.array)

    def read_blocks(self) -> Iterator[Span]:
        host = numpy_types.NumpyArray(np.asarray(self.array))
        span = host.span()
        return iter([span]) if span else host.read_blocks()


def encode(value: Any, encoder: Encoder, path: str) -> Any:
    if not isinstance(value, jax.Array):
        return NotImplemented
    if isinstance(value, jax.core.Tracer) or not value.is_fully_addressable or value.is_deleted():
        cause = "this JAX array is traced, donated or on other hosts"
        raise encoder.refusal(path, cause, "save concrete arrays that this process can read")
    if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = encoder.add(JaxArray(jax.random.key_data(value)))
        return Tagged("jax_key", data, {"impl": str(jax.random.key_impl(value))})
    if value.dtype.name not in ELEMENT_SIZES:
        return NotImplemented
    return Tagged("jax", encoder.add(JaxArray(value)), {"weak_type": True} if jax.typeof(value).weak_type else {})


def plan(node: Any, decoder: Decoder, path: str) -> Deferred:
    if node.tag not in ("jax", "jax_key"):
        raise decoder.unknown(node, path)
    index = node.value.index
    host = decoder.once(("jax host", index), lambda: numpy_types.allocate(node.value, {}, decoder, path))

    def build() -> Any:
        # Otherwise JAX would narrow 64-bit values without a word.
        with jax.enable_x64():
            array = jax.device_put(host)
        if node.tag == "jax_key":
            return jax.random.wrap_key_data(array, impl=node.attrs["impl"])
        return _weaken(array) if node.attrs.get("weak_type") else array

    return lambda: decoder.once(("jax", index), build)


def _weaken(array: jax.Array) -> jax.Array:
    """A weak array promotes as a Python number does, so a strong one in its place would change later dtypes."""
    for number, narrow, wide in _WEAK_DTYPES:
        if array.dtype.name in (narrow, wide):
            with jax.enable_x64(array.dtype.name == wide):
                return jax.numpy.full(array.shape, number(0)).at[...].set(array)
    return array


def writable(value: Any) -> None:
    """JAX's arrays never change."""
