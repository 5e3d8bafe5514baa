"""Finds the objects and functions that a dataset or a sampler uses, and the random generators among them."""

import contextlib
import functools
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ..state import changes, objects

_MAX_DEPTH = 8
_MAX_OBJECTS = 2000

OPAQUE = ("pyarrow", "pandas", "numpy", "PIL", "tokenizers", "torchdata", "h5py", "fsspec")
"""Their objects hold data, and no state of the user's."""

_HELD_BY_DATASETS = ("_ex_iterable", "ex_iterable", "ex_iterables", "function", "mask_function", "_format_kwargs")
"""In Hugging Face's datasets, these lead to the user's functions. Their own generators never change."""

_SOUNDS_RANDOM = re.compile("rand|shuffle|choice|permut|bernoulli|uniform")


def walk(roots: dict[str, Any], left_out: Iterable[object] = ()) -> dict[str, Any]:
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
        for name, value in _held_by(obj).items() if depth < _MAX_DEPTH else ():
            waiting += [(f"{path}/{name}{rest}", inner, below) for rest, inner in changes.inner_objects(value)]
    return dict(found.values())


def _held_by(obj: Any) -> dict[str, Any]:
    if isinstance(obj, types.MethodType):
        return {"self": obj.__self__} | _used_by(obj.__func__)
    if isinstance(obj, types.FunctionType):
        return _used_by(obj)
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    library = objects.library_of(obj)
    if changes.is_generator(obj) or not changes.is_record_like(obj) or library in OPAQUE:
        return {}
    attributes = objects.attributes(obj)
    if library == "datasets":
        return {name: attributes.get(name) for name in _HELD_BY_DATASETS}
    kind: type = type(obj)
    return _of_class(kind) | attributes


@functools.lru_cache(256)
def _of_class(kind: type) -> dict[str, Any]:
    """The methods that the user wrote, and the generators that all instances share."""
    members = (item for base in reversed(kind.__mro__) for item in vars(base).items())
    return {name: one for name, one in members if changes.is_generator(one) or _is_users_function(one)}


def _is_users_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) and not objects.is_library_file(value.__code__.co_filename)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _used_by(function: Any) -> dict[str, Any]:
    """All in its closure, and the generators and callables among the globals that it names."""
    names = _names_in(function.__code__) if _is_users_function(function) else ()
    named = {name: function.__globals__.get(name) for name in names}
    used = {name: one for name, one in named.items() if changes.is_generator(one) or callable(one)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            used[name] = cell.cell_contents
    return used


def generators_in(found: dict[str, Any]) -> dict[str, Any]:
    numpy = sys.modules.get("numpy")
    streams = vars(random)["_inst"], sys.modules["torch"].default_generator, numpy and numpy.random.mtrand._rand
    return {path: one for path, one in found.items() if changes.is_generator(one) and id(one) not in map(id, streams)}


def seems_random(found: dict[str, Any]) -> bool:
    """Whether using these objects may draw random numbers, as far as their names tell."""
    functions = (one for one in found.values() if _is_users_function(one) and one.__name__ != "__init__")
    names = [name for one in functions for name in _names_in(one.__code__)]
    names += [type(one).__name__.lower() for one in found.values()]
    return bool(generators_in(found)) or any(map(_SOUNDS_RANDOM.search, names))


def why_state_is_incomplete(dataset: object) -> str | None:
    """Why the `state_dict` of a stream of Hugging Face would not give the same samples, if it would not."""
    parts = walk({"dataset": dataset}).values() if "datasets" in sys.modules else ()
    for part in (one for one in parts if objects.library_of(one) == "datasets"):
        if type(part).__name__ == "BufferShuffledExamplesIterable":
            return "the state of a shuffled Hugging Face stream leaves out the samples in its buffer"
        used = walk({name: vars(part).get(name) for name in ("function", "mask_function")})
        names = (name for one in used.values() if _is_users_function(one) for name in _names_in(one.__code__))
        if generators_in(used) or any(map(_SOUNDS_RANDOM.search, names)):
            return "the state of a Hugging Face stream leaves out the random numbers that its functions draw"
    return None
