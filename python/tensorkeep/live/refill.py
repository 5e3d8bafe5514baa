"""Restores built-in values into live lists and dicts of built-in values, at little cost for each."""

from typing import Any

from ..state.bulk import CONTAINERS, are_atoms


class Refill:
    """Planning puts each live container in the place of its saved counterpart. Calling this fills them."""

    def __init__(self, live: Any, saved: Any) -> None:
        """Both are dicts, or both sequences. `saved` is used up, and `live` itself is left to the caller."""
        self.containers: list[Any] = []
        self._contents: list[Any] = []
        self._items = saved if type(saved) is not tuple else list(saved)
        self._pair_items(live, self._items)

    def _pair_items(self, live: Any, saved: Any) -> None:
        is_dict = type(saved) is dict
        if are_atoms(live.values() if is_dict else live):
            return
        for key, old in live.items() if is_dict else zip(range(len(saved)), live, strict=False):
            kind = type(old)
            if kind not in CONTAINERS or type(new := saved.get(key) if is_dict else saved[key]) is not kind:
                continue
            if kind is tuple:
                saved[key] = new if are_atoms(old) else self._paired_tuple(old, new)
            else:
                self._pair_items(old, new)
                self.containers.append(old)
                self._contents.append(new)
                saved[key] = old

    def _paired_tuple(self, live: tuple[Any, ...], saved: tuple[Any, ...]) -> tuple[Any, ...]:
        items = list(saved)
        self._pair_items(live, items)
        return live if holds_the_same(live, items) else tuple(items)

    def __call__(self) -> Any:
        """The items for the outermost container."""
        for container, contents in zip(self.containers, self._contents, strict=True):
            if type(container) is dict:
                container.clear()
                container.update(contents)
            else:
                container[:] = contents
        return self._items


def holds_the_same(live: tuple[Any, ...], items: Any) -> bool:
    return len(items) == len(live) and all(new is old for new, old in zip(items, live, strict=True))
