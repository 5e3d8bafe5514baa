"""Small helpers for the nodes of a tree: built-in values, `Tagged` and `Slot`."""

from collections.abc import Iterator
from typing import Any

from .._engine import Slot, Tagged


def join(path: str, step: object) -> str:
    return f"{path}/{step}" if path else str(step)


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


def walk(node: Any) -> Iterator[Any]:
    """The node and all nodes in it."""
    unvisited = [node]
    while unvisited:
        node = unvisited.pop()
        yield node
        if type(node) is Tagged:
            unvisited += [node.value, *node.attrs.values()]
        elif type(node) is dict:
            unvisited += [*node, *node.values()]
        elif type(node) in (list, tuple):
            unvisited += node


def holds_tensors(node: Any) -> bool:
    return any(type(part) is Slot for part in walk(node))
