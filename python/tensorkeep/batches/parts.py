"""The state that a dataset or a sampler keeps for itself: its own random generators, and attributes that change."""

import contextlib
import copy
import io
import os
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch.utils import data

from ..live.handles import Callback, as_callback, is_module
from ..state import changes, objects
from ..state.changes import Baseline
from .reach import OPAQUE, generators_in, walk
from .seeds import Key, seed_in_place

_MAX_BYTES = 1 << 24

_STOCK = ("accelerate", "albumentations", "datasets", "torch", "torchdata", "torchvision", "transformers")
"""Their objects change only in their generators and their caches."""


def _callback(generator: Any) -> Callback:
    return cast(Callback, as_callback(generator))


def _generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if not isinstance(state, dict):
        return torch.Generator() if torch.is_tensor(state) else random.Random()
    numpy = sys.modules["numpy"]
    kinds = {kind.__name__: kind for kind in numpy.random.BitGenerator.__subclasses__()}
    return (numpy.random.RandomState if "has_gauss" in state else numpy.random.Generator)(
        kinds[state["bit_generator"]]()
    )


def states_of(generators: dict[str, Any]) -> dict[str, Any]:
    return {path: _callback(one).save() for path, one in generators.items()}


def moved_since(generators: dict[str, Any], states: dict[str, Any]) -> dict[str, Any]:
    """The present states of those generators that have drawn since they had the `states`."""
    now = states_of(generators)
    return {path: one for path, one in now.items() if path in states and _bits(one) != _bits(states[path])}


def _bits(state: Any) -> Any:
    if isinstance(state, dict):
        return [_bits(item) for item in state.values()]
    return state.tolist() if hasattr(state, "tolist") else state


def seed_each(generators: dict[str, Any], key: Key) -> None:
    for path, generator in generators.items():
        seed_in_place(generator, (key[0] + path.encode(), *key[1:]))


class Parts:
    """Takes snapshots of the generators and the changed attributes of some objects, and puts them back."""

    def __init__(self, roots: dict[str, Any], left_out: Iterable[object] = (), *, has_caches: bool = False) -> None:
        """With `has_caches`, a container that was empty at first and only grows is a cache or a log, and no state."""
        self._roots, self._left_out, self._has_caches = roots, list(left_out), has_caches
        self._owners = {path: obj for path, obj in walk(roots, self._left_out).items() if _may_change(obj)}
        self._own_changes: dict[str, set[str]] = {path: set() for path in self._owners}
        self.unsaved: str | None = None
        """The path of an attribute that seems to matter, and that a snapshot cannot hold."""
        self.begin()

    def begin(self) -> None:
        """What the script has changed so far is its own doing."""
        self._baselines = self._take_baselines()
        self._cache_lengths = {
            (path, name): 0
            for path, baseline in self._baselines.items()
            for name, value in baseline.compound()
            if self._has_caches and isinstance(value, list | dict | set) and not value
        }

    def _take_baselines(self) -> dict[str, Baseline]:
        return {path: Baseline(objects.attributes(obj)) for path, obj in self._owners.items()}

    def generators(self) -> dict[str, Any]:
        """Found anew, since a dataset may make one only when it first needs it."""
        return generators_in(walk(self._roots, self._left_out))

    @contextlib.contextmanager
    def noting_own_changes(self) -> Iterator[None]:
        """What changes in here is the objects' own state. What the script changes, it changes again at a resume."""
        before = self._take_baselines()
        try:
            yield
        finally:
            for path, obj in self._owners.items():
                self._own_changes[path].update(before[path].changed(objects.attributes(obj)))

    def watch_caches(self) -> None:
        """A container that shrinks is no cache, but a pool or a queue."""
        for (path, name), before in list(self._cache_lengths.items()):
            now = self._cache_lengths[path, name] = len(objects.attributes(self._owners[path]).get(name) or ())
            if now < before:
                del self._cache_lengths[path, name]
                self._own_changes[path].add(name)

    def _changed(self, path: str) -> dict[str, Any]:
        attributes = objects.attributes(self._owners[path])
        names = self._own_changes[path].union(self._baselines[path].changed(attributes))
        return {name: one for name, one in attributes.items() if name in names and not changes.is_generator(one)}

    def _is_cache(self, path: str, name: str) -> bool:
        return (path, name) in self._cache_lengths and name not in self._own_changes[path]

    def _is_state(self, path: str, name: str, value: Any) -> bool:
        """A handle that is opened late, or a cache, changes too, and makes no difference to the samples."""
        first = self._baselines[path].values.get(name)
        is_filled_in = isinstance(first, list) and any(one is None for one in first[-1:])
        is_bulk = first is not None and changes.is_container_or_array(value) and not is_filled_in
        return type(value) in (int, float) or (is_bulk and not self._is_cache(path, name))

    def changed_state(self) -> str | None:
        """The path of a changed attribute that the samples are likely to depend on."""
        changed = ((path, *item) for path in self._owners for item in self._changed(path).items())
        return next((f"{path}/{name}" for path, name, value in changed if self._is_state(path, name, value)), None)

    def _attributes(self) -> dict[str, dict[str, Any]]:
        """An object's changed attributes may make sense only together, so either all are taken or none."""
        found = {}
        for path, obj in self._owners.items():
            values = self._changed(path)
            sizes = (None if self._is_cache(path, name) else changes.size_as_data(one) for name, one in values.items())
            if all(size is not None and size <= _MAX_BYTES for size in sizes):
                found[path] = values
            elif lost := [name for name, value in values.items() if self._is_state(path, name, value)]:
                self.unsaved = f"{path}/{lost[0]}"
            for name, value in objects.attributes(obj).items():
                # An iterator that is made for each epoch is made again by a replay.
                is_lasting = value is self._baselines[path].values.get(name) or self._has_caches
                if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and is_lasting:
                    self.unsaved = f"{path}/{name}"
        return {path: values for path, values in found.items() if values}

    def snapshot(self) -> dict[str, Any]:
        parts = {"generators": states_of(self.generators()), "attributes": copy.deepcopy(self._attributes())}
        return {name: part for name, part in parts.items() if part}

    def only_own(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        """Without the attributes that only the script has changed."""
        attributes = {
            path: {name: value for name, value in values.items() if name in self._own_changes[path]}
            for path, values in snapshot.get("attributes", {}).items()
            if self._own_changes.get(path)
        }
        return {name: part for name, part in (snapshot | {"attributes": attributes}).items() if part}

    def put_back(self, snapshot: dict[str, Any]) -> list[str]:
        """Returns the paths of the generators that have no place here."""
        found, lacking = walk(self._roots, self._left_out) if snapshot else {}, []
        for path, state in snapshot.get("generators", {}).items():
            holder, _, name = path.rpartition("/")
            if path not in found and changes.is_record_like(found.get(holder)):
                # Its holder makes it only when it first needs it.
                found[path] = _generator_for(state)
                # Transformers' collators make it anew unless they know it to be of this process.
                pids = {one: os.getpid() for one in objects.attributes(found[holder]) if one.endswith("_pid")}
                objects.set_attributes(found[holder], {name: found[path]} | pids)
            if changes.is_generator(found.get(path)):
                _callback(found[path]).load(state)
            else:
                lacking.append(path)
        for path, values in snapshot.get("attributes", {}).items():
            if path in self._owners:
                objects.set_attributes(self._owners[path], copy.deepcopy(values))
                self._own_changes[path].update(values)
        return lacking


def _may_change(obj: object) -> bool:
    is_other = is_module(obj) or changes.is_generator(obj) or isinstance(obj, data.DataLoader)
    return changes.is_record_like(obj) and not is_other and objects.library_of(obj) not in (*_STOCK, *OPAQUE)
