"""Remembers which load an object came from, without keeping the object alive."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ..records import Checkpoint

Lookup: TypeAlias = Callable[[], Checkpoint | None]

_known: dict[int, tuple[weakref.ref[Any], Lookup]] = {}


def origin(obj: object) -> Checkpoint | None:
    """Returns the checkpoint that `obj` was loaded from while tracking was on, or else `None`.

    Example:
        with tensorkeep.track("evaluate", store=store):
            state = store.load("gpt2@200")
            assert tensorkeep.origin(state).step == 200
    """
    witness, lookup = _known.get(id(obj), (lambda: None, None))
    seen = witness()
    return lookup() if lookup and seen is not None and any(seen is part for part in _parts(obj)) else None


def remember(obj: object, lookup: Lookup) -> None:
    """Also for the entries of a dict, so that `origin(checkpoint["model"])` works."""
    for one in [obj, *itertools.islice(obj.values(), 32)] if type(obj) is dict else [obj]:
        _remember_one(one, lookup)


def _remember_one(obj: object, lookup: Lookup) -> None:
    """A dict or list cannot be referred to weakly, so something in it vouches that its id has not been reused."""
    key = id(obj)
    for part in _parts(obj):
        with contextlib.suppress(TypeError):
            _known[key] = (weakref.ref(part, lambda dead: _forget(key, dead)), lookup)
            return


def _forget(key: int, dead: weakref.ref[Any]) -> None:
    if key in _known and _known[key][0] is dead:
        del _known[key]


def _parts(obj: object, depth: int = 3) -> Iterator[object]:
    yield obj
    items = obj.values() if isinstance(obj, dict) else obj if isinstance(obj, list | tuple) else ()
    for item in itertools.islice(items, 32 if depth else 0):
        yield from _parts(item, depth - 1)
