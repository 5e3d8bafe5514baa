"""The state that a dataset or a sampler keeps for itself: its own random generators, and attributes that change."""

import contextlib
import copy
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch.utils import data

from ..live.handles import Callback, as_callback, is_module
from ..state import changes, objects
from ..state.changes import Baseline
from .seeds import Key, seed_in_place

_MAX_DEPTH = 6
_MAX_OBJECTS = 2000
_MAX_BYTES = 1 << 24

_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")

_OPAQUE = ("datasets", "pyarrow", "pandas", "numpy", "PIL", "tokenizers", "transformers", "torchdata", "h5py")
"""Their objects do not change as they are read, or only in their caches."""


def walk(roots: dict[str, Any], left_out: Iterable[object] = (), opaque: tuple[str, ...] = _OPAQUE) -> dict[str, Any]:
    """The objects that the roots hold or use, by path. Of a long list only the start is looked at."""
    found: dict[int, tuple[str, Any]] = {}
    skipped = set(map(id, left_out))
    waiting = [(path, root, 0) for path, root in roots.items() if root is not None]
    for path, obj, depth in waiting:
        if id(obj) in found or id(obj) in skipped or len(found) >= _MAX_OBJECTS:
            continue
        found[id(obj)] = path, obj
        # A chain of datasets may be long, and is all of interest.
        below = depth + (not type(obj).__name__.endswith(("Dataset", "Iterable")))
        for name, value in _held_by(obj, opaque).items() if depth < _MAX_DEPTH else ():
            waiting += [(f"{path}/{name}{rest}", inner, below) for rest, inner in changes.inner_objects(value)]
    return dict(found.values())


def _held_by(obj: Any, opaque: tuple[str, ...]) -> dict[str, Any]:
    if isinstance(obj, types.MethodType):
        return {"self": obj.__self__} | _used_by(obj.__func__)
    if isinstance(obj, types.FunctionType):
        return _used_by(obj)
    if hasattr(obj, "func") and hasattr(obj, "keywords") and objects.is_code(obj):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if changes.is_generator(obj) or not changes.is_record_like(obj):
        return {}
    attributes = objects.attributes(obj)
    if type(obj).__module__.partition(".")[0] in opaque:
        # A dataset of Hugging Face keeps the user's transform here.
        return {"transform": attributes.get("_format_kwargs")}
    for method in (getattr(type(obj), name, None) for name in _METHODS):
        attributes |= _used_by(method) if isinstance(method, types.FunctionType) else {}
    return attributes


def _used_by(function: Any) -> dict[str, Any]:
    """The generators among the globals that it names, and all in its closure."""
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    used = {name: value for name, value in named.items() if changes.is_generator(value)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            used[name] = cell.cell_contents
    return used


def generators_in(found: dict[str, Any]) -> dict[str, Any]:
    return {path: obj for path, obj in found.items() if changes.is_generator(obj) and not _is_global(obj)}


def _is_global(generator: Any) -> bool:
    numpy = sys.modules.get("numpy")
    streams = vars(random)["_inst"], sys.modules["torch"].default_generator, numpy and numpy.random.mtrand._rand
    return any(generator is stream for stream in streams)


def _callback(generator: Any) -> Callback:
    return cast(Callback, as_callback(generator))


def seed_each(generators: dict[str, Any], key: Key) -> None:
    for path, generator in generators.items():
        seed_in_place(generator, (key[0] + path.encode(), *key[1:]))


class Parts:
    """Takes snapshots of the generators and the changed attributes of some objects, and puts them back."""

    def __init__(self, roots: dict[str, Any], left_out: Iterable[object] = (), *, has_caches: bool = False) -> None:
        """With `has_caches`, a container that was empty at first is taken for a cache or a log, and is not saved."""
        self._has_caches = has_caches
        self._roots, self._left_out = roots, list(left_out)
        self._owners = {path: obj for path, obj in walk(roots, self._left_out).items() if _may_change(obj)}
        self._baselines = self._take_baselines()
        self._empty = {
            path: {name for name, value in baseline.compound() if isinstance(value, list | dict | set) and not value}
            for path, baseline in self._baselines.items()
        }
        self._changed_by_itself: dict[str, set[str]] = {}
        self.unsaved: str | None = None
        """The path of a changed attribute that seems to matter, and that a snapshot cannot hold."""

    def _take_baselines(self) -> dict[str, Baseline]:
        return {path: Baseline(objects.attributes(obj)) for path, obj in self._owners.items()}

    def _changes_since(self, baselines: dict[str, Baseline]) -> dict[str, list[str]]:
        found = {path: baselines[path].changed(objects.attributes(obj)) for path, obj in self._owners.items()}
        return {path: names for path, names in found.items() if names}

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
            for path, names in self._changes_since(before).items():
                self._changed_by_itself.setdefault(path, set()).update(names)

    def changed(self) -> dict[str, dict[str, Any]]:
        """The changed attributes of each object, unless one of them is no plain data: then they may be a cache."""
        found = {}
        for path, names in self._changes_since(self._baselines).items():
            values = {name: objects.attributes(self._owners[path])[name] for name in names}
            values = {name: value for name, value in values.items() if not changes.is_generator(value)}
            sizes = [changes.size_as_data(value) for value in values.values()]
            has_cache = self._has_caches and any(name in self._empty[path] for name in values)
            if not has_cache and all(size is not None and size <= _MAX_BYTES for size in sizes):
                found[path] = values
            elif counters := [name for name, value in values.items() if type(value) in (int, float)]:
                self.unsaved = f"{path}/{counters[0]}"
        return {path: values for path, values in found.items() if values}

    def changed_number(self) -> str | None:
        """The path of a changed attribute that is a number, and so is likely to count something."""
        changed = self._changes_since(self._baselines).items()
        values = {
            f"{path}/{name}": objects.attributes(self._owners[path])[name] for path, names in changed for name in names
        }
        return next((path for path, value in values.items() if type(value) in (int, float)), None)

    def snapshot(self, with_attributes: bool = True) -> dict[str, Any]:
        generators = {path: _callback(one).save() for path, one in self.generators().items()}
        parts = {"generators": generators, "attributes": copy.deepcopy(self.changed()) if with_attributes else {}}
        return {name: part for name, part in parts.items() if part}

    def only_own(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        """Without the attributes that only the script has changed."""
        own = self._changed_by_itself
        attributes = {
            path: {name: value for name, value in values.items() if name in own[path]}
            for path, values in snapshot.get("attributes", {}).items()
            if path in own
        }
        return {name: part for name, part in (snapshot | {"attributes": attributes}).items() if part}

    def put_back(self, snapshot: dict[str, Any]) -> list[str]:
        """Returns the paths of the generators that are not here."""
        generators, saved = self.generators(), snapshot.get("generators", {})
        for path in saved.keys() & generators.keys():
            _callback(generators[path]).load(saved[path])
        for path, values in snapshot.get("attributes", {}).items():
            if path in self._owners:
                objects.set_attributes(self._owners[path], copy.deepcopy(values))
                self._changed_by_itself.setdefault(path, set()).update(values)
        return [path for path in saved if path not in generators]


def _may_change(obj: object) -> bool:
    is_stock = type(obj).__module__.partition(".")[0] in (
        *_OPAQUE,
        "torch",
        "torchvision",
        "accelerate",
        "albumentations",
    )
    is_other = is_module(obj) or changes.is_generator(obj) or isinstance(obj, data.DataLoader)
    return changes.is_record_like(obj) and not (is_stock or is_other)
