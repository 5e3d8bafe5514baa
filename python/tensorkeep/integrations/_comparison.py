"""Compares a training with the one that saved a run's newest checkpoint, so that a new experiment is not resumed."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .. import arguments, internal
from ..errors import Damaged, Mismatch, NotFound
from ..records import Checkpoint
from ..store import Store
from ._pointer import own_entry

DATA = "the training data"
STAGES = "the trainings that the model went through before"


@dataclass(frozen=True)
class Training:
    """One call of a trainer's `train` or `fit`."""

    settings: Mapping[str, Any]
    """What must be the same at a resume."""
    length: Mapping[str, float | None]
    """The limits on steps and epochs, which may grow. `None` or a negative number is no limit."""
    place: str
    """Its output directory."""
    model: Any
    """The torch module, or `None` if it has not been made yet."""
    data: Any
    """The training set or its loader, or `None` if it is unknown."""
    may_differ: Callable[[Mapping[str, Any]], Collection[str]] = lambda _: ()
    """Given the earlier settings, names those that may have changed after all."""


@dataclass(frozen=True)
class Earlier:
    """A run's newest checkpoint, compared with the training at hand."""

    changes: dict[str, str]
    has_grown: bool
    has_ended: bool
    has_moved: bool

    @property
    def lines(self) -> str:
        return "".join(f"\n  {name} {change}" for name, change in self.changes.items())


def _newest(stores: list[Store], run: str) -> tuple[Checkpoint, dict[str, Any]] | None:
    """With its own entry, which is empty if no trainer saved it."""
    heads = [(found, store) for store in stores if (found := internal.resumable(store, run))]
    heads.sort(key=lambda head: head[0][0].created, reverse=True)
    for checkpoint, store in ((checkpoint, store) for found, store in heads for checkpoint in found):
        with contextlib.suppress(Damaged, NotFound):
            is_state = checkpoint.kind == "state"
            return checkpoint, own_entry(internal.reader(store, checkpoint.id)) if is_state else {}
    # The resume says that all are damaged.
    return (heads[0][0][0], {}) if heads else None


def compare(stores: list[Store], run: str, training: Training, now: dict[str, Any]) -> Earlier | None:
    if (newest := _newest(stores, run)) is None:
        return None
    checkpoint, own = newest
    # A trainer that the script attached has only the run's config, in which secrets are hidden.
    config = {name: value for name, value in checkpoint.config.items() if "***" not in json.dumps(value)}
    before = json.loads(own["training"]) if "training" in own else now | {"settings": config}
    shared = (now["settings"].keys() & before["settings"].keys()) - set(training.may_differ(before["settings"]))
    changes = {
        name: f"was {_shown(name, before['settings'][name])}, and is {_shown(name, now['settings'][name])}"
        for name in sorted(shared)
        if json.dumps(before["settings"][name], sort_keys=True) != json.dumps(now["settings"][name], sort_keys=True)
    }
    lengths = {name: (before["length"].get(name, limit), limit) for name, limit in now["length"].items()}
    lengths = {name: pair for name, pair in lengths.items() if pair[0] != pair[1]}
    for name, (old, new) in lengths.items():
        if new is not None and (old is None or new < old):
            changes[name] = f"was {'unlimited' if old is None else old}, and is {new}"
    for part, name in ("model", "the model's parameters"), ("data", DATA):
        if None not in (before[part], now[part]) and before[part] != now[part]:
            changes[name] = "have changed"
    # A script may skip a stage that it has finished.
    if any(now["stages"].get(run, length) != length for run, length in before["stages"].items()):
        changes[STAGES] = "have grown"
    has_grown = bool(lengths) or before["length"].keys() != now["length"].keys()
    return Earlier(changes, has_grown, bool(own.get("finished")), before["place"] != now["place"])


def _shown(name: str, value: object) -> str:
    return "hidden" if re.search("token$|secret|passw|key$", name.lower()) else arguments.shown(value)


def refusal(run: str, earlier: Earlier) -> Mismatch:
    seed = "; if the data are split or made at random, seed that" if DATA in earlier.changes else ""
    return Mismatch(
        f"run {run!r} was trained with other settings, so it is not resumed{earlier.lines}\n"
        f"hint: give a new experiment another --name, or put the settings back{seed}. To go on with the new ones, "
        f"pass {run!r} as resume_from_checkpoint, or as Lightning's ckpt_path"
    )
