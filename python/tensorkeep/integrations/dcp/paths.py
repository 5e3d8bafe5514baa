"""DCP knows each value by a flat, dotted name. A checkpoint holds the nested tree that those names were made from."""

from collections.abc import Container, Iterator
from typing import Any, TypeAlias

from ..._engine import Slot, Tagged
from ...live.dcp_layouts import WHOLE as WHOLE
from ...state.nodes import plain, tags_around

Path: TypeAlias = tuple[str | int, ...]


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def place(tree: dict[Any, Any], path: Path, node: Any) -> None:
    """A list gets `None` for the items that other ranks have."""
    step, rest = path[0], path[1:]
    holder: Any = tree
    if isinstance(step, int):
        holder.extend([None] * (step + 1 - len(holder)))
    if not rest:
        holder[step] = node
        return
    if (holder[step] if isinstance(step, int) else holder.get(step)) is None:
        holder[step] = [] if isinstance(rest[0], int) else {}
    place(holder[step], rest, node)


def tensor_in(node: Any) -> Slot | None:
    inner = node.value if type(node) is Tagged and node.tag == "torch" else node
    return inner if type(inner) is Slot else None


def is_branch(node: Any) -> bool:
    """Whether DCP would name the items one by one."""
    inner = plain(node)
    if type(inner) is list and tags_around(node).keys() <= {"shared", "state"}:
        return any(tensor_in(item) or is_branch(item) for item in inner)
    return type(inner) is dict


def leaves(node: Any, whole: Container[str], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_branch(node) or (path and name_of(path) in whole):
        yield path, node
    elif type(inner := plain(node)) is dict:
        for key, item in inner.items():
            yield from leaves(item, whole, (*path, str(plain(key))))
    else:
        for index, item in enumerate(inner):
            yield from leaves(item, whole, (*path, index))
