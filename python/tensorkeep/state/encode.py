"""Turns Python values into a tree, and lends the engine its tensors' bytes."""

import pickle
from collections.abc import Callable, Hashable, Iterator
from datetime import date, time, timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

from .._engine import MAX_DEPTH, Slot, Tagged
from ..arguments import is_unicode
from ..errors import Unsupported
from . import arrays, instances, libraries, losses, standard_types
from .arrays import Array, Span
from .bulk import ATOMS, are_atoms
from .nodes import join, plain
from .recursion import SHALLOW, with_room

_MAX_INLINE_BYTES = 64 << 10

_IMMUTABLE = (frozenset, complex, Enum, PurePath, date, time, timedelta)
"""Whether two of these are one object makes no difference."""

_MAX_REPEATED_NODES = 10_000_000
"""A value that is in several places is stored in each, so a few nested ones can multiply beyond all bounds."""

_MAX_NESTED_REPEATS = 50_000
"""How often shared containers may repeat by way of other shared ones. Each place takes about a kilobyte of memory."""

_MAX_TEXT = 1 << 30
"""No manifest holds more. Counting here spares making every copy first."""


class _Encoded(NamedTuple):
    value: object
    """Holding it keeps its id from being reused."""
    node: Any
    nodes: int
    text: int
    repeats: int


class _Nowhere:
    def write(self, data: object) -> None:
        """Takes a pickle that is made only to see whether it can be."""


class Encoder:
    """Encodes the values of one checkpoint. It copies containers, and only refers to arrays."""

    spans_ranks = False
    """Whether other ranks save the rest of what this process holds a shard of."""

    restores_in_place = False
    """Whether the values go back into live arrays, which keep their own attributes."""

    def __init__(self, allow_pickle: bool) -> None:
        self.arrays: list[Array] = []
        self._allow_pickle = allow_pickle
        self.prefers_pickle = allow_pickle
        """Whether instances of classes are pickled even where they have a stored form. Only a pickle imports them."""
        self._libraries = libraries.in_use()
        self._used: set[str] = set()
        self._slots: dict[Hashable, Slot] = {}
        self._entered: dict[int, str] = {}
        self._encoded: dict[int, _Encoded] = {}
        self._shared: dict[int, int] = {}
        self._shared_tuples: set[int] = set()
        self._paths: list[str] = []
        # These count what is in several places once for each.
        self._nodes = self._text = self._repeats = 0
        self._repeated_nodes = self._nested_repeats = 0

    @property
    def depth(self) -> int:
        """How many values with parts are being encoded, one inside the other."""
        return len(self._entered)

    @property
    def framework(self) -> str | None:
        return next((name for name in libraries.FRAMEWORKS if name in self._used), None)

    def encode(self, value: Any, path: str) -> Any:
        self._nodes += 1
        kind = type(value)
        if value is None or kind is float or kind is bool:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else Tagged("int", self.encode(hex(value), path))
        if kind is str:
            self._count_text(len(value), path)
            return value if is_unicode(value) else Tagged("str", value.encode(errors="surrogatepass"))
        if kind is bytes:
            data = self._bytes(value, path)
            return Tagged("bytes", data) if type(data) is Slot else data
        for name, library in self._libraries if kind not in (dict, list, tuple) else ():
            if (node := library.encode(value, self, path)) is not NotImplemented:
                self._used.add(name)
                self._paths += [path] * (len(self.arrays) - len(self._paths))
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
        return with_room(self._mark_shared)(tree, {}) if self._shared else tree, resume, tensors

    def lend(self, wanted: list[int]) -> Iterator[list[tuple[int, Span]]]:
        yield from arrays.lend(self.arrays, wanted)
        for array, path in zip(self.arrays, self._paths, strict=False):
            if array.has_changed():
                loss = "changed while it was being saved, so the checkpoint may mix old and new values"
                losses.warn(path, loss, "pause the threads that write to it until save returns")
                return

    def note_loss(self, path: str, loss: str, way_out: str) -> None:
        """For what a fresh array will lack."""
        if not self.restores_in_place:
            losses.warn(path, loss, way_out)

    def once(self, value: Any, path: str, encode: Callable[[Any, str], Any]) -> Any:
        """The node that `encode` makes for a value with parts. It is made only once, and a cycle is refused."""
        identity = id(value)
        if identity in self._entered:
            raise self.refusal(path, f"it is {self._entered[identity] or 'the whole'} again", "break the cycle")
        if identity in self._encoded:
            return self._repeat(self._encoded[identity], path)
        if len(self._entered) >= MAX_DEPTH:
            raise self.refusal(f"{path[:60]}...", f"values nest more than {MAX_DEPTH} deep", "flatten them")
        self._entered[identity] = path
        nodes, text, repeats = self._nodes, self._text, self._repeats
        try:
            node = (with_room(encode) if len(self._entered) == SHALLOW else encode)(value, path)
        except RecursionError:
            raise self.refusal(f"{path[:60]}...", "values nest too deep", "flatten them") from None
        finally:
            del self._entered[identity]
        self._encoded[identity] = _Encoded(value, node, self._nodes - nodes, self._text - text, self._repeats - repeats)
        return node

    def _repeat(self, known: _Encoded, path: str) -> Any:
        self._nodes += known.nodes
        self._repeated_nodes += known.nodes
        self._nested_repeats += known.repeats
        if self._repeated_nodes > _MAX_REPEATED_NODES:
            cause = f"shared values repeat too often: they make over {_MAX_REPEATED_NODES:,} more values"
            raise self.refusal(path, cause, "put bulk data in arrays")
        if self._nested_repeats > _MAX_NESTED_REPEATS:
            cause = f"shared values repeat too often: over {_MAX_NESTED_REPEATS:,} times inside other shared ones"
            raise self.refusal(path, cause, "keep each in one list, and refer to it by its position there")
        self._count_text(known.text, path)
        # Python itself shares constant tuples, and they cannot multiply.
        if not (type(known.value) is tuple and are_atoms(known.value)):
            self._repeats += 1 + known.repeats
            self._share(known.value)
        return known.node

    def _count_text(self, length: int, path: str) -> None:
        self._text += length
        if self._text > _MAX_TEXT:
            raise self.refusal(path, "the values outside tensors take more than 1 GiB", "put bulk data in arrays")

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
            return Tagged("bytearray", self._bytes(value, path))
        if parts := standard_types.take_apart(value):
            return self.tagged(*parts, path)
        return self.encode_other(value, path)

    def tagged(self, tag: str, value: Any, attrs: dict[str, Any], path: str) -> Tagged:
        return Tagged(tag, self.encode(value, path), {name: self.encode(item, path) for name, item in attrs.items()})

    def encode_other(self, value: object, path: str) -> Any:
        if not self.prefers_pickle and (node := instances.encode(value, self, path)):
            return node
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        if not self._allow_pickle:
            raise self.refusal(path, f"a {kind} has no stored form", self.way_to_save(value))
        try:
            pickled = pickle.dumps(value, protocol=5)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise self.refusal(path, f"a {kind} cannot be pickled ({error})", "leave it out") from error
        return Tagged("pickle", self._bytes(pickled, path), {"class": kind})

    def way_to_save(self, value: object) -> str:
        way_out = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to plain values"
        try:
            pickle.dump(value, _Nowhere(), protocol=5)
        except Exception:
            return f"{way_out}, or leave it out"
        return f"{way_out}, or pass allow_pickle=True"

    def refusal(self, path: str, cause: str, way_out: str) -> Unsupported:
        return Unsupported(f"cannot save {path or 'this value'}: {cause}\nhint: {way_out}")

    def _bytes(self, data: bytes | bytearray, path: str) -> bytes | Slot:
        if len(data) > _MAX_INLINE_BYTES:
            return self.add(arrays.Bytes(data))
        self._count_text(len(data), path)
        return bytes(data)

    def _share(self, value: object) -> None:
        """What a tuple holds is in as many places as the tuple."""
        if isinstance(value, tuple):
            if id(value) not in self._shared_tuples:
                self._shared_tuples.add(id(value))
                for item in value:
                    self._share(item)
        elif id(value) in self._encoded and not isinstance(value, _IMMUTABLE):
            self._shared.setdefault(id(self._encoded[id(value)].node), len(self._shared))

    def _mark_shared(self, node: Any, done: dict[int, Any]) -> Any:
        """Whether a value is shared shows only at its second place, when the first is already in the tree."""
        kind, mark = type(node), self._mark_shared
        if kind in ATOMS:
            return node
        if id(node) in done:
            return done[id(node)]
        marked = node
        if kind is dict:
            marked = {key: mark(item, done) for key, item in node.items()}
        elif kind is list or kind is tuple:
            marked = kind([mark(item, done) for item in node])
        elif kind is Tagged:
            attrs = {name: mark(item, done) for name, item in node.attrs.items()}
            marked = Tagged(node.tag, mark(node.value, done), attrs)
        if id(node) in self._shared:
            marked = Tagged("shared", marked, {"id": self._shared[id(node)]})
        done[id(node)] = marked
        return marked
