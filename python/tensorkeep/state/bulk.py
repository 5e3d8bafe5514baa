"""Looks through built-in values a whole level at a time, which is far faster than a call for each."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

ATOMS = frozenset([type(None), bool, int, float, str, bytes])
CONTAINERS = frozenset([list, tuple, dict])
BUILT_IN = ATOMS | CONTAINERS


def are_atoms(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


class Level:
    """The lists, tuples and dicts at one depth."""

    def __init__(self, containers: list[Any], may_have_dicts: bool = True) -> None:
        self.containers = containers
        self._dicts = [one for one in containers if type(one) is dict] if may_have_dicts else []

    def __iter__(self) -> Iterator[Any]:
        """Their items, keys and values."""
        return chain.from_iterable(chain(self.containers, map(dict.values, self._dicts)))

    def kinds(self) -> set[type]:
        return set(map(type, self))

    def below(self, kinds: set[type]) -> "Level | None":
        """The next level, given what `kinds` returned."""
        if kinds.isdisjoint(CONTAINERS):
            return None
        containers = list(self) if kinds <= CONTAINERS else [one for one in self if type(one) in CONTAINERS]
        return Level(containers, dict in kinds)


def is_built_in(node: Any) -> bool:
    """Whether a node has nothing but atoms, lists, tuples and dicts in it. It is then the value that it stands for."""
    kind = type(node)
    if kind not in CONTAINERS:
        return kind in ATOMS
    # Most nodes are small, and their first level settles it.
    kinds = {*map(type, node), *map(type, node.values())} if kind is dict else set(map(type, node))
    if kinds <= ATOMS or not kinds <= BUILT_IN:
        return kinds <= ATOMS
    level = Level([node]).below(kinds)
    while level:
        kinds = level.kinds()
        if not kinds <= BUILT_IN:
            return False
        level = level.below(kinds)
    return True


def container_ids(container: Any, depth: int) -> set[int] | None:
    """The ids of a live list, tuple or dict and of those in it.

    `None` unless all in it is built in, it nests at most `depth` deep, and no container is in two places.
    """
    ids: set[int] = set()
    level: Level | None = Level([container])
    for _ in range(depth):
        if level is None:
            break
        fresh = set(map(id, level.containers))
        if len(fresh) < len(level.containers) or not ids.isdisjoint(fresh):
            # Python itself shares constant tuples.
            unique = {id(one): one for one in level.containers}
            harmless = {key for key, one in unique.items() if type(one) is tuple and are_atoms(one)}
            level, fresh = Level([one for one in level.containers if id(one) not in harmless]), fresh - harmless
            if len(fresh) < len(level.containers) or not ids.isdisjoint(fresh):
                return None
        fresh |= ids
        ids, kinds = fresh, level.kinds()
        if not kinds <= BUILT_IN:
            return None
        level = level.below(kinds)
    return None if level else ids
