"""Notices which attributes of an object have changed, and whether their values are data that can be saved."""

import collections
import ctypes
import enum
import itertools
import operator
import random
import weakref
import zlib
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from . import libraries, objects
from .bulk import ATOMS
from .libraries import is_a

MISSING: Any = object()

_CONTAINERS = frozenset([list, tuple, dict, set, collections.deque, collections.OrderedDict, collections.Counter])
_CONTAINERS |= {collections.defaultdict}

_LEAVES = ATOMS.union(weakref.ProxyTypes)
"""A proxy does not own its object, and raises at any look once that is gone."""

_SAMPLED_ITEMS = 64
"""Of a longer container of more than numbers and text, only the length and so many items at each end are watched."""

_SAMPLED_ELEMENTS = 4096
"""A tensor that is no larger is watched by its contents, since not every write to it raises its version."""

_HASHED_BYTES = 4 << 20
"""A NumPy array has no version. Of a larger one only a sample is watched."""

_MAX_VALUES = 100_000
_MAX_DEPTH = 4


def is_generator(value: object) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    kinds = ("Generator", "BitGenerator", "RandomState")
    return is_a(value, "torch", "Generator") or any(is_a(value, "numpy.random", kind) for kind in kinds)


def _is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def fingerprint(value: Any, depth: int = 0) -> object:
    """Differs after most changes to `value`, and costs little however large that is."""
    kind = type(value)
    if kind in ATOMS:
        return value.hex() if kind is float else value
    if kind in _CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        if _SAMPLED_ITEMS < len(value) <= _MAX_VALUES and ATOMS.issuperset(map(type, items)):
            return list(items)
        ends = [items] if kind is set or len(value) <= _SAMPLED_ITEMS else [items, reversed(items)]
        sampled = (item for end in ends for item in itertools.islice(end, _SAMPLED_ITEMS) if depth < _MAX_DEPTH)
        return len(value), [fingerprint(item, depth + 1) for item in sampled]
    if kind in weakref.ProxyTypes:
        return id(value)
    if _is_tensor(value):
        return _fingerprint_tensor(value)
    if is_a(value, "numpy", "ndarray"):
        sample = value if value.nbytes <= _HASHED_BYTES else value.flat[:: 1 + value.size // _SAMPLED_ELEMENTS]
        return id(value), zlib.crc32(sample.tobytes())
    return id(value)


def _fingerprint_tensor(tensor: Any) -> object:
    array = libraries.writable(tensor) if type(tensor).__name__ == "Tensor" else None
    if array and tensor.numel() <= _SAMPLED_ELEMENTS and (span := array.span()):
        return array.shape, ctypes.string_at(*span[:2])
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def size_as_data(value: Any) -> int | None:
    """The bytes of the arrays in `value`. `None` unless it is a modest amount of numbers, text and arrays."""
    size, waiting = 0, [value]
    for count, item in enumerate(waiting):
        if type(item) in _CONTAINERS:
            if len(waiting) + len(item) > _MAX_VALUES or count > _MAX_VALUES:
                return None
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
        elif _is_tensor(item) or is_a(item, "numpy", "ndarray") or is_a(item, "numpy", "generic"):
            if not _is_plain_array(item):
                return None
            size += item.nbytes
        elif not (type(item) in ATOMS or isinstance(item, enum.Enum | PurePath) or _is_torch_constant(item)):
            return None
    return size


def _is_torch_constant(value: object) -> bool:
    return any(is_a(value, "torch", name) for name in ("dtype", "device", "Size"))


def is_container_or_array(value: object) -> bool:
    return type(value) in _CONTAINERS or _is_tensor(value) or is_a(value, "numpy", "ndarray")


def _is_plain_array(array: Any) -> bool:
    if _is_tensor(array):
        # Sharding frees a tensor's memory and leaves its shape.
        return type(array).__name__ == "Tensor" and libraries.writable(array) is not None
    return (type(array).__name__ == "ndarray" or is_a(array, "numpy", "generic")) and not array.dtype.hasobject


class Baseline:
    """The entries of a dict, such as an object's attributes, as they were at one time."""

    def __init__(self, entries: dict[str, Any], ignored: Iterable[str] = frozenset()) -> None:
        self._ignored = frozenset(ignored)
        self.values = dict(entries)
        watched = (name for name in entries if name not in self._ignored and type(entries[name]) not in _LEAVES)
        self._fingerprints = {name: fingerprint(entries[name]) for name in watched}

    def compound(self) -> list[tuple[str, Any]]:
        """The entries that were more than a number or a text."""
        return [(name, self.values[name]) for name in self._fingerprints]

    def changed(self, entries: dict[str, Any]) -> list[str]:
        """The names whose values are new."""
        # Most objects are as they were, and this is all that they cost.
        is_same = len(entries) == len(self.values) and all(map(operator.is_, entries.values(), self.values.values()))
        names = self._fingerprints if is_same else (name for name in entries if name not in self._ignored)
        return [name for name in names if self._has_changed(name, entries[name])]

    def _has_changed(self, name: str, value: Any) -> bool:
        if name in self._fingerprints:
            return fingerprint(value) != self._fingerprints[name]
        before = self.values.get(name, MISSING)
        return value is not before and (type(value) is not type(before) or fingerprint(value) != fingerprint(before))


def inner_objects(value: Any, depth: int = 0) -> list[tuple[str, Any]]:
    """`value` if it is no built-in value, or else the first such ones in it. Each has the rest of its path."""
    if type(value) not in _CONTAINERS:
        return [] if type(value) in _LEAVES else [("", value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    sampled = itertools.islice(items, _SAMPLED_ITEMS if depth < 2 and type(value) is not set else 0)
    return [(f"/{key}{rest}", inner) for key, item in sampled for rest, inner in inner_objects(item, depth + 1)]


def is_record_like(value: object) -> bool:
    """Whether all of its state is in its attributes, so that watching those watches it."""
    is_other = objects.is_code(value) or _is_tensor(value) or isinstance(value, enum.Enum | PurePath)
    return not is_other and objects.is_plain(type(value))
