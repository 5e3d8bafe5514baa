"""Turns Python values into a tree, and lends the engine its tensors' bytes."""

import pickle
from collections.abc import Callable, Hashable, Iterator
from datetime import date, time, timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any

from .._engine import MAX_DEPTH, Slot, Tagged
from ..arguments import is_unicode
from ..errors import Unsupported
from . import arrays, libraries, standard_types
from .arrays import Array, Span
from .nodes import join, plain

_MAX_INLINE_BYTES = 64 << 10

_IMMUTABLE = (frozenset, complex, Enum, PurePath, date, time, timedelta)
"""Whether two of these are one object makes no difference."""

_MAX_REPEATED_NODES = 10_000_000
"""A value that is in several places is stored in each, so a few nested ones can multiply beyond all bounds."""


class Encoder:
    """Encodes the values of one checkpoint. It copies containers, and only refers to arrays."""

    spans_ranks = False
    """Whether other ranks save the rest of what this process holds a shard of."""

    def __init__(self, allow_pickle: bool) -> None:
        self.arrays: list[Array] = []
        self._allow_pickle = allow_pickle
        self._libraries = libraries.in_use()
        self._used: set[str] = set()
        self._slots: dict[Hashable, Slot] = {}
        self._entered: dict[int, str] = {}
        # Holding each value keeps its id from being reused.
        self._encoded: dict[int, tuple[object, Any, int]] = {}
        self._shared: dict[int, int] = {}
        self._nodes = self._repeated_nodes = 0

    @property
    def framework(self) -> str | None:
        return next((name for name in libraries.NAMES if name in self._used), None)

    def encode(self, value: Any, path: str) -> Any:
        self._nodes += 1
        kind = type(value)
        if value is None or kind is float or kind is bool:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else Tagged("int", hex(value))
        if kind is str:
            return value if is_unicode(value) else Tagged("str", value.encode(errors="surrogatepass"))
        if kind is bytes:
            return value if len(value) <= _MAX_INLINE_BYTES else Tagged("bytes", self._bytes(value))
        for name, library in self._libraries if kind not in (dict, list, tuple) else ():
            if (node := library.encode(value, self, path)) is not NotImplemented:
                self._used.add(name)
                return node
        return self.once(value, path, self.encode_compound)

    def add(self, array: Array) -> Slot:
        """The slot of `array`, which is the same for tied ones."""
        identity = array.identity() or id(array)
        if identity not in self._slots:
            self._slots[identity] = Slot(len(self.arrays))
            self.arrays.append(array)
        return self._slots[identity]

    def finish(self, tree: Any, resume: Any = None) -> tuple[Any, Any, list[tuple[str, tuple[int, ...]]]]:
        """The state as the engine takes it."""
        tensors = [(array.dtype, array.shape) for array in self.arrays]
        return self._mark_shared(tree) if self._shared else tree, resume, tensors

    def lend(self, wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
        return arrays.lend(self.arrays, wanted)

    def once(self, value: Any, path: str, encode: Callable[[Any, str], Any]) -> Any:
        """The node that `encode` makes for a value with parts. It is made only once, and a cycle is refused."""
        identity = id(value)
        if identity in self._entered:
            raise self.refusal(path, f"it is {self._entered[identity] or 'the whole'} again", "break the cycle")
        if identity in self._encoded:
            _, node, size = self._encoded[identity]
            self._nodes, self._repeated_nodes = self._nodes + size, self._repeated_nodes + size
            if self._repeated_nodes > _MAX_REPEATED_NODES:
                raise self.refusal(path, "shared values repeat too often", "put bulk data in arrays")
            self._share(value)
            return node
        if len(self._entered) >= MAX_DEPTH:
            raise self.refusal(f"{path[:60]}...", f"values nest more than {MAX_DEPTH} deep", "flatten them")
        self._entered[identity], before = path, self._nodes
        try:
            node = encode(value, path)
        except RecursionError:
            raise self.refusal(f"{path[:60]}...", "values nest too deep", "flatten them") from None
        finally:
            del self._entered[identity]
        self._encoded[identity] = (value, node, self._nodes - before)
        return node

    def encode_compound(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is dict:
            keys = [self.encode(key, path) for key in value]
            slots = [plain(key) for key in keys if type(plain(key)) is Slot]
            if len(set(slots)) < len(slots):
                raise self.refusal(path, "two of its keys are tied tensors, and would load as one", "use names as keys")
            items = [self.encode(item, join(path, key)) for key, item in value.items()]
            return dict(zip(keys, items, strict=True))
        if kind is list or kind is tuple:
            return kind([self.encode(item, join(path, index)) for index, item in enumerate(value)])
        if kind is bytearray:
            return Tagged("bytearray", self._bytes(value))
        if parts := standard_types.take_apart(value):
            return self.tagged(*parts, path)
        return self.encode_other(value, path)

    def tagged(self, tag: str, value: Any, attrs: dict[str, Any], path: str) -> Tagged:
        return Tagged(tag, self.encode(value, path), {name: self.encode(item, path) for name, item in attrs.items()})

    def encode_other(self, value: object, path: str) -> Any:
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        if not self._allow_pickle:
            way_out = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to plain values"
            raise self.refusal(path, f"a {kind} has no stored form", f"{way_out}, or pass allow_pickle=True")
        try:
            return Tagged("pickle", self._bytes(pickle.dumps(value, protocol=5)), {"class": kind})
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise self.refusal(path, f"a {kind} cannot be pickled ({error})", "leave it out") from error

    def refusal(self, path: str, cause: str, way_out: str) -> Unsupported:
        return Unsupported(f"cannot save {path or 'this value'}: {cause}\nhint: {way_out}")

    def _bytes(self, data: bytes | bytearray) -> bytes | Slot:
        return bytes(data) if len(data) <= _MAX_INLINE_BYTES else self.add(arrays.Bytes(data))

    def _share(self, value: object) -> None:
        """What a tuple holds is in as many places as the tuple."""
        if isinstance(value, tuple):
            for item in value:
                self._share(item)
        elif id(value) in self._encoded and not isinstance(value, _IMMUTABLE):
            self._shared.setdefault(id(self._encoded[id(value)][1]), len(self._shared))

    def _mark_shared(self, node: Any) -> Any:
        """Whether a value is shared shows only at its second place, when the first is already in the tree."""
        kind, mark = type(node), self._mark_shared
        marked = node
        if kind is dict:
            marked = {key: mark(item) for key, item in node.items()}
        elif kind is list or kind is tuple:
            marked = kind([mark(item) for item in node])
        elif kind is Tagged:
            marked = Tagged(node.tag, mark(node.value), {name: mark(item) for name, item in node.attrs.items()})
        return Tagged("shared", marked, {"id": self._shared[id(node)]}) if id(node) in self._shared else marked
