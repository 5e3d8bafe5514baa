"""What the integrations need of a `Store` and a `Checkpointer` beyond the public API. None of this is promised."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from . import _engine, arguments, lineage_link, process
from ._engine import Reader
from .checkpointer import Checkpointer
from .keep import Keep
from .live.restore import Loader
from .points import Points
from .records import Checkpoint, checkpoint_from
from .state import libraries
from .store import Store

T = TypeVar("T")


def reader(store: Store, ref: str) -> Reader:
    """`ref` is never taken for a path."""
    return store._engine.reader((ref,))


def folder(store: Store, checkpoint: str, key: str | None = None, weights_only: bool = True) -> _engine.Folder | None:
    """The directory that an export of the checkpoint would write, if it stands for one."""
    return store._engine.folder(checkpoint, (key, weights_only, False))


def write_out(store: Store, checkpoint: Checkpoint, dest: Path | str) -> None:
    """An export that nobody else will load, and that the store therefore need not know."""
    store._engine.write_out(checkpoint.id, dest)


def identify(store: Store, run: str, path: str, url: str | None, name: str | None, framework: str) -> str | None:
    """The id of the checkpoint that the model at `path` came from. An unknown model gets a record in `run`."""
    return store._engine.identify(run, path, (None, False, url, (None, name, {}, [], framework), []))


def copy_record(store: Store, source: Store, checkpoint: str) -> None:
    store._engine.copy_record(source._engine, checkpoint)


def checkpointer(store: Store, run: str, reported: object, parents: list[str], **options: Any) -> Checkpointer:
    """A `Checkpointer` that also records the `reported` settings, and gives each save what is in `parents` by then."""
    made = Checkpointer.__new__(Checkpointer)
    made._reported_config = arguments.config(reported)
    Checkpointer.__init__(made, store, run, **options)
    made._more_parents = parents
    return made


def points(checkpointer: Checkpointer) -> Points:
    return checkpointer._points


def resumable(store: Store, run: str) -> list[Checkpoint]:
    """The run's held checkpoints since it last began anew, newest first."""
    return [checkpoint_from(fields) for fields in json.loads(store._engine.resumable(run))]


def best_rule(store: Store, run: str) -> Keep | None:
    """The most recent `best` and `unscored` rules of the run."""
    rule = json.loads(store._engine.best_rule(run))
    if not rule:
        return None
    return Keep(
        best=rule["best"]["count"], by=rule["best"]["by"], mode=rule["best"]["mode"], unscored=rule.get("unscored")
    )


def read_newest_intact(store: Store, run: str, load: Callable[[Reader], T]) -> T | None:
    """Tries the run's checkpoints, newest first, until `load` finds no damage. Writes nothing."""
    options = {"every": None, "keep": None, "keep_is_default": False, "restart": False, "read_only": True}
    settings: dict[str, Any] = {"mirror": None, "on_signal": False, "config": "null", "labels": "null", "tags": []}
    settings |= {"reported_config": "{}", "snapshot": "auto"}
    found = _engine.Attempt(store._engine, run, options | settings | process.describe()).resume(load)
    return found[1] if found else None


def rank_writer(store: Store, plan: _engine.WritePlan) -> _engine.RankWriter:
    return _engine.RankWriter(store._engine, plan)


def commit_results(store: Store, run: str, results: list[bytes], details: Any) -> bool:
    """Makes one checkpoint of what all ranks have written. Returns `False` if they have to write again."""
    return bool(json.loads(_engine.commit_parts(store._engine, run, results, details)))


def reserve(checkpointer: Checkpointer, size: int | None) -> None:
    """Gets the memory for a background save of so many bytes ready, or else for the registered objects."""
    libraries.in_use()  # The first save would wait for these imports.
    checkpointer._reserve(size)


def resume(checkpointer: Checkpointer, load: Callable[[Reader], T]) -> tuple[Checkpoint, T] | None:
    """Like `restore()`, but `load` takes the place of the registered objects."""
    with checkpointer._working():
        outcome = checkpointer._attempt.resume(load)
    if outcome is None:
        return None
    checkpoint = checkpoint_from(json.loads(outcome[0])[0])
    lineage_link.note_load(checkpointer.store, checkpoint.id)
    return checkpoint, outcome[1]


def restore(checkpointer: Checkpointer, checkpoint: str, load: Callable[[Reader], T]) -> T:
    """Like `restore(checkpoint)`, but `load` takes the place of the registered objects."""
    with checkpointer._working():
        loaded = checkpointer._attempt.restore((checkpoint,), load)[1]
    lineage_link.note_load(checkpointer.store, checkpoint)
    return loaded


def load_registered(checkpointer: Checkpointer, reader: Reader) -> None:
    """For a `load` that also fills the registered objects. Every rank calls it."""
    registry = checkpointer._registry
    registry.begin_restore()
    Loader(registry, checkpointer._attempt.check_other_ranks, list(registry.entries), strict=True)(reader)


def check_share(checkpointer: Checkpointer, reader: Reader) -> None:
    """For a `load` in which the ranks together check every byte. Every rank calls it."""
    registry = checkpointer._registry
    reader.check(list(range(registry.rank, len(reader.tensors()), registry.ranks)))
    checkpointer._attempt.check_other_ranks()


def continue_from(checkpointer: Checkpointer, checkpoint: str) -> None:
    """Makes a checkpoint that the trainer has already loaded the parent of the next saves."""
    checkpointer._attempt.restore((checkpoint,), lambda _: None)


def from_leader(channel: object, find: Callable[[], str | None]) -> str | None:
    """Runs `find` on rank 0, and gives its result or its error to every rank. `channel` has `rank` and `broadcast`."""
    return _engine.from_leader(channel, find)
