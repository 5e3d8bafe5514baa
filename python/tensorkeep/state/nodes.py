"""Small helpers for the nodes of a tree: built-in values, `Tagged` and `Slot`."""

from collections.abc import Iterator
from typing import Any

from .._engine import Slot, Tagged
from .bulk import ATOMS, BUILT_IN, Level


def join(path: str, step: object) -> str:
    try:
        return f"{path}/{step}" if path else str(step)
    except ValueError:
        # Python does not spell an integer of thousands of digits.
        return join(path, "...")


def plain(node: Any) -> Any:
    """The node without the tags around it."""
    while type(node) is Tagged:
        node = node.value
    return node


def tags_around(node: Any) -> dict[str, dict[str, Any]]:
    """Each tag around the node, with its attributes, from the outside in."""
    tags: dict[str, dict[str, Any]] = {}
    while type(node) is Tagged:
        tags.setdefault(node.tag, node.attrs)
        node = node.value
    return tags


def _levels(node: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """The containers at each depth of a node, and the `Tagged` and `Slot` nodes directly in those."""
    level: Level | None = Level([[node]])
    while level:
        kinds = level.kinds()
        found = [] if kinds <= BUILT_IN else [one for one in level if type(one) not in BUILT_IN]
        yield level.containers, found
        level = level.below(kinds)
        if inner := [[one.value, *one.attrs.values()] for one in found if type(one) is Tagged]:
            level = Level(inner + (level.containers if level else []))


def walk(node: Any) -> Iterator[Any]:
    """Each `Tagged` and `Slot` in the node, itself included."""
    return (one for _, found in _levels(node) for one in found)


def dicts_in(node: Any) -> Iterator[dict[Any, Any]]:
    return (one for containers, _ in _levels(node) for one in containers if type(one) is dict)


def holds_tensors(node: Any) -> bool:
    return type(node) not in ATOMS and any(type(part) is Slot for part in walk(node))
