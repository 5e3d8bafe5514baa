"""Turns a tree into Python values, in two phases: plan and allocate, then read all tensors at once and build."""

import copy
import pickle
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

from .._engine import Reader, Slot, Tagged
from ..errors import Unsupported
from . import arrays, instances, libraries, objects, standard_types
from .arrays import Array
from .bulk import ATOMS, are_atoms, is_built_in
from .nodes import join, plain
from .recursion import SHALLOW, with_room

T = TypeVar("T")

Deferred: TypeAlias = Callable[[], Any]
"""Returns a value, once the tensors have been read."""

_HOLD_BYTES = ("bytes", "bytearray", "pickle")
_LIVE_TAGS = ("object", "enum", "state", "code", "per_rank")


class Decoder:
    """Decodes the values of one checkpoint. With `device=None`, torch tensors go to the kind they were saved from."""

    def __init__(self, reader: Reader, device: Any, allow_pickle: bool) -> None:
        self.device = device
        self._reader, self._allow_pickle = reader, allow_pickle
        self._tensors = reader.tensors()
        self._targets: list[tuple[int, Array]] = []
        self._shards: list[tuple[int, Array]] = []
        self._made: dict[Hashable, Any] = {}
        self._depth = 0

    def fresh(self) -> "Decoder":
        """A decoder of the same checkpoint that has planned nothing, so that it holds no tensor of this one."""
        other = copy.copy(self)
        other._targets, other._shards, other._made = [], [], {}
        return other

    def describe(self, slot: Slot) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape of a stored tensor."""
        dtype, shape = self._tensors[slot.index]
        return dtype, tuple(shape)

    def fill(self, slot: Slot, array: Array) -> None:
        """Has `read` fill `array`, which must have the tensor's dtype and shape."""
        if (array.dtype, array.shape) != self.describe(slot):
            raise Unsupported(f"a stored {self.describe(slot)} does not fit a {array.dtype, array.shape}")
        (self._shards if array.is_sharded else self._targets).append((slot.index, array))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned the first time for this key. This is what keeps ties."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def check(self) -> None:
        """Raises `Damaged` if `read` would, and changes nothing."""
        self._reader.check(list({index for index, _ in self._targets}))
        self._read_shards(only_check=True)

    def read(self) -> None:
        arrays.read_into(self._reader, self._targets)
        self._read_shards(only_check=False)

    def _read_shards(self, only_check: bool) -> None:
        if self._shards:
            from . import dtensors

            dtensors.read(self._reader, self._shards, only_check)

    def plan(self, node: Any, path: str) -> Deferred:
        """The value takes over the node's built-in containers, so a node is good for one value."""
        if is_built_in(node):
            return lambda: node
        self._depth += 1
        try:
            if self._depth == SHALLOW:
                return with_room(with_room(self._plan_parts)(node, path))
            return self._plan_parts(node, path)
        finally:
            self._depth -= 1

    def _plan_parts(self, node: Any, path: str) -> Deferred:
        kind = type(node)
        if kind is Tagged and node.tag == "torch" and type(node.value) is Slot and not libraries.is_installed("torch"):
            return self.plan(node.value, path)
        if kind is Slot:
            name = "torch" if libraries.is_installed("torch") else "numpy"
            return libraries.needed_for(name, path).plan(node, self, path)
        if kind is Tagged:
            return self._plan_tagged(node, path)
        if kind is dict and not are_atoms(node):
            keys = [self.plan(key, path) for key in node]
            items = [self.plan(item, join(path, plain(key))) for key, item in node.items()]
            return lambda: {key(): item() for key, item in zip(keys, items, strict=True)}
        entries = node.items() if kind is dict else enumerate(node)
        parts = {key: self.plan(item, join(path, key)) for key, item in entries if type(item) not in ATOMS}
        return lambda: tuple(replaced(node, parts)) if kind is tuple else replaced(node, parts)

    def plan_attrs(self, node: Tagged, path: str) -> Callable[[], dict[str, Any]]:
        return self.plan(node.attrs, path)

    def class_for(self, node: Tagged, path: str) -> type | None:
        return objects.find_class(node.attrs["class"])

    def lack_class(self, name: str, path: str) -> None:
        self.once(("class", name), lambda: instances.warn_of_placeholder(name, path))

    def plan_live(self, node: Tagged, path: str) -> Deferred:
        """As a value, what a `Checkpointer` saved of an object is just its contents."""
        return self.plan(node.value, path)

    def _plan_tagged(self, node: Tagged, path: str) -> Deferred:
        tag = node.tag
        if tag == "shared":
            return self.once((tag, node.attrs["id"]), lambda: cached(self.plan(node.value, path)))
        if tag in _LIVE_TAGS:
            return self.plan_live(node, path)
        if tag in instances.TAGS:
            return instances.plan(node, self, path)
        if (library := tag.partition("_")[0]) in libraries.NAMES:
            return libraries.needed_for(library, path).plan(node, self, path)
        if tag == "pickle" and not self._allow_pickle:
            raise Unsupported(
                f"{path or 'the value'} is a pickled {node.attrs['class']}, and unpickling runs stored code\n"
                "hint: pass allow_pickle=True if you trust the checkpoint"
            )
        build = standard_types.BUILDERS.get(tag) if tag != "pickle" else lambda data, _: pickle.loads(data)
        if build is None:
            raise self.unknown(node, path)
        is_bulk = tag in _HOLD_BYTES and type(node.value) is Slot
        value = self._plan_bytes(node.value) if is_bulk else self.plan(node.value, path)
        attrs = self.plan_attrs(node, path)
        return lambda: build(value(), attrs())

    def _plan_bytes(self, slot: Slot) -> Deferred:
        data = bytearray(self.describe(slot)[1][0])
        self.fill(slot, arrays.Bytes(data))
        return lambda: data

    def unknown(self, node: Tagged, path: str) -> Unsupported:
        return Unsupported(
            f"{path or 'the value'} is of the unknown type {node.tag!r}\n"
            "hint: upgrade tensorkeep, or leave it out with keys"
        )


def cached(later: Deferred) -> Deferred:
    """Lighter than `functools.cache`, and it takes no room on the C stack."""
    made: list[Any] = []

    def get() -> Any:
        if not made:
            made.append(later())
        return made[0]

    return get


def replaced(node: Any, parts: dict[Any, Deferred]) -> Any:
    """A dict or list with the node's items, but with the values of `parts` at their keys."""
    items = node.copy() if type(node) is dict else list(node)
    for key, part in parts.items():
        items[key] = part()
    return items
