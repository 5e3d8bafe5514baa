"""Lets stores and checkpointers share their lineage with tracking, without importing it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arguments import Source
    from .store import Store
    from .tracking.run import TrackedRun

tracked: "TrackedRun | None" = None

pointer_tests: list[Callable[[str], bool]] = []
"""Each tells whether a path only stands for a checkpoint that is in a store already. Tracking leaves those alone."""


def parents_in(store: "Store") -> list[str]:
    """The ids of the models that this process has loaded. `store` gets a record of each that it lacks."""
    return tracked._parents_in(store) if tracked else []


def note_load(store: "Store", checkpoint: str, obj: object = None) -> None:
    if tracked:
        tracked._note_load(store, checkpoint, obj)


def note_file(path: str, framework: str | None, obj: object) -> None:
    if tracked:
        tracked._note_file(path, framework, obj)


def note_logged(values: Mapping[str, Any], step: int) -> None:
    if tracked:
        tracked._note_logged(values, step)


def overridden(store: "Store", source: "Source") -> "Source":
    """What `store` is to load in place of `source`, which differs if `inputs` names that path."""
    return tracked._overridden(store, source) if tracked else source
