"""The memory behind a stored tensor, whichever library owns it."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

from .. import _engine

Span: TypeAlias = tuple[int, int, object]
"""The address and size of contiguous host memory, and the object that keeps it alive."""

ELEMENT_SIZES = _engine.dtypes()

BLOCK_SIZE = 32 << 20
"""An array that must be fetched or rearranged is handled in blocks of at most this many bytes."""

X86_LONG_DOUBLE = 63
"""The bits in the fraction of a long double on x86. On ARM the same 16 bytes have 112."""


class Array(ABC):
    """An array, seen as bytes in row-major order."""

    opaque_dtype: Any = None
    """What its bytes mean, where the engine has no such dtype."""

    long_double: int | None = None
    """If it holds long doubles, the bits in their fraction."""

    is_on_cuda = False

    is_sharded = False
    """Whether this process holds only some boxes of it."""

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self.size = math.prod(shape) * ELEMENT_SIZES[dtype]

    def identity(self) -> Hashable | None:
        """Equal for arrays that are tied: the same elements in the same memory."""
        return None

    def has_changed(self) -> bool:
        """Whether it is known to have been written to since this was made."""
        return False

    def span(self) -> Span | None:
        """Its own memory, if that is in the stored form already."""
        return None

    @abstractmethod
    def read_blocks(self) -> Iterator[Span]:
        """Its bytes, one block after another."""

    def write_blocks(self, fill: Callable[[Span], None]) -> None:
        """Takes its bytes from `fill`, one block after another."""
        raise NotImplementedError


class Bytes(Array):
    """Too many bytes for a manifest."""

    def __init__(self, data: bytes | bytearray) -> None:
        super().__init__("uint8", (len(data),))
        self.data = data

    def span(self) -> Span:
        if isinstance(self.data, bytes):
            return ctypes.cast(ctypes.c_char_p(self.data), ctypes.c_void_p).value or 0, self.size, self.data
        # While this view lives, the bytearray cannot be resized.
        view = (ctypes.c_char * self.size).from_buffer(self.data)
        return ctypes.addressof(view), self.size, view

    def read_blocks(self) -> Iterator[Span]:
        yield self.span()


def blocks(array: Any, element_size: int) -> Iterator[Any]:
    """Views of a torch or NumPy array that together cover it, in row-major order."""
    shape = tuple(array.shape)
    row_size = math.prod(shape[1:]) * element_size
    if not shape or shape[0] * row_size <= BLOCK_SIZE:
        yield array
    elif row_size > BLOCK_SIZE and len(shape) > 1:
        for row in range(shape[0]):
            yield from blocks(array[row], element_size)
    else:
        rows = max(1, BLOCK_SIZE // row_size)
        yield from (array[start : start + rows] for start in range(0, shape[0], rows))


def lend(arrays: list[Array], wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
    """The bytes of the `wanted` arrays, in batches that each hold at most two blocks' worth of copies."""
    if on_cuda := [(index, arrays[index]) for index in wanted if arrays[index].size and arrays[index].is_on_cuda]:
        from . import cuda

        yield from cuda.lend(on_cuda)
    spans = [(index, arrays[index].span()) for index in wanted if arrays[index].size and not arrays[index].is_on_cuda]
    batch, copied = [(index, span) for index, span in spans if span], 0
    for index in (index for index, span in spans if not span):
        for block in arrays[index].read_blocks():
            batch.append((index, block))
            copied += block[1]
            if copied >= BLOCK_SIZE:
                yield batch
                batch, copied = [], 0
    yield batch


def read_into(reader: _engine.Reader, targets: list[tuple[int, Array]]) -> None:
    """Fills each array with the stored tensor of that index."""
    if on_cuda := [(index, array) for index, array in targets if array.size and array.is_on_cuda]:
        from . import cuda

        cuda.read_into(reader, on_cuda)
    spans = [(index, array, array.span()) for index, array in targets if array.size and not array.is_on_cuda]
    reader.read([(index, 0, span) for index, _, span in spans if span])
    for index, array, span in spans:
        if not span:
            array.write_blocks(_Cursor(reader, index).fill)


class _Cursor:
    def __init__(self, reader: _engine.Reader, index: int) -> None:
        self._reader, self._index, self._offset = reader, index, 0

    def fill(self, span: Span) -> None:
        self._reader.read([(self._index, self._offset, span)])
        self._offset += span[1]
