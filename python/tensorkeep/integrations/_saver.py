"""Saves and loads for a trainer that makes its own checkpoints, and decides by itself when to save and what stays."""

import contextlib
import inspect
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from .. import arguments, internal, lineage_link
from .._engine import Reader
from ..checkpointer import Checkpointer
from ..errors import Conflict, Damaged, Invalid, NotFound, Preempted, TensorkeepError, Unsupported
from ..keep import Keep
from ..records import Checkpoint, Pending
from ..signals import Signals
from ..store import Location, Store
from ._attempt import Attempt, Channel
from ._mirror import Removals
from ._pointer import OWN_ENTRY, Pointer, in_flight

T = TypeVar("T")

log = logging.getLogger("tensorkeep")

EVERYTHING = 10**9
"""As `Keep(last=...)`, for a run that has a best checkpoint and drops none by itself."""

_OPTIONS = ("on_signal", "background", "snapshot", "mirror", "restart", "config", "labels", "tags", "allow_pickle")


def require(owner: object, name: str, *parameters: str, library: str) -> None:
    """Refuses a version of a library whose private function is gone, or starts with other parameters."""
    function = getattr(owner, name, None)
    if not callable(function) or tuple(inspect.signature(function).parameters)[: len(parameters)] != parameters:
        raise Unsupported(
            f"{library} is not supported: {getattr(owner, '__name__', owner)} has no {name}({', '.join(parameters)})\n"
            "hint: upgrade tensorkeep, or install a version that docs/reference/trainers.md names"
        )


class Saver:
    """Rank 0 decides. Its attempt starts only when needed, since a trainer may never save, or may begin anew."""

    def __init__(self, store: Store | Location | None, run: str, options: Mapping[str, Any]) -> None:
        for name in (name for name in options if name not in _OPTIONS):
            raise Invalid(
                f"{name!r} is not an option of a trainer's integration\n"
                f"hint: the trainer decides when to save and what stays; the options are {', '.join(_OPTIONS)}"
            )
        self.store, self.run = store if isinstance(store, Store) else Store(store), run
        self.options: dict[str, Any] = {**options, "group": False}
        self.must_restart = bool(self.options.pop("restart", False))
        self.on_signal = Signals(self.options.pop("on_signal", False)).wanted
        self.keep: Keep | Literal["all"] = "all"
        self.settings: dict[str, Any] = {}
        """The trainer's own, which are recorded under the `config` of the user."""
        self.own: dict[str, Any] = {}
        """Goes into the own entry of each checkpoint."""
        self.earlier_runs: list[str] = []
        """Those of the trainers that came before this one in a launched script."""
        # A mistake in the options shows now, and not at the first save.
        Checkpointer(self.store, run, enabled=False, **self.options).close()
        self._attempt = Attempt(self.store, run, self.options)
        self.parents = self._attempt.parents
        """The ids of the models that training began from."""
        self.logs = self._attempt.logs
        self._removals: Removals | None = None
        self._origin: Checkpoint | None = None
        self._has_dropped = False
        self.fallback: Literal["start", "run"] | None = "start"
        """Where training goes on if the next save is lost. After a resume from elsewhere, the run has no such place."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_removals": None}

    def span(self, state: Mapping[str, object]) -> None:
        """Every rank calls this with its sharded objects, by name. They may be given later, in a second call.

        From then on they are in each save, and a read with `to_train` restores them. Rank 0 may then save, read to
        train, reserve and wait only within `lead`. Every rank calls `close`, unless rank 0 does so within `lead`.
        """
        self._attempt.span(state)

    def lead(self, channel: Channel, work: Callable[[], str | None]) -> str | None:
        """Every rank calls this. Rank 0 does the `work`, and all get its result or its error."""
        return self._attempt.lead(channel, work)

    def load_shards(self, store: Store, checkpoint: Checkpoint, names: list[str] | None = None) -> None:
        """Within `lead`, loads the sharded objects, or those with these names. It is no resume."""
        self._attempt.load_shards(store.location, checkpoint.id, names)

    def owns(self, pointer: Pointer) -> bool:
        here = self.store.location
        return pointer.run == self.run and (
            pointer.store == here or os.path.realpath(here) == os.path.realpath(pointer.store)
        )

    def stranger(self, pointer: Pointer) -> str | None:
        """Whose checkpoint the pointer names, unless it is one that this run may go on from unasked."""
        if pointer.run != self.run:
            return f"of the run {pointer.run!r}"
        record = _record(self.store, pointer.id) if pointer.id else None
        if not (record or self.owns(pointer)):
            return f"of a run in the store {pointer.store}"
        if self.owns(pointer) and not pointer.id:
            with contextlib.suppress(Damaged, NotFound):
                record = pointer.find(self.store)
        if record and record.held and record not in self.checkpoints():
            return f"from before the run {self.run!r} started over"
        return None

    def went_back_from(self, pointer: Pointer) -> bool:
        """Whether an older checkpoint has been put ahead of the pointer's, as `rewind` does."""
        newer: list[Checkpoint] = []
        for checkpoint in self.checkpoints():
            if checkpoint.id == pointer.id:
                return any(one.created < checkpoint.created and (one.step or 0) <= (pointer.step or 0) for one in newer)
            newer.append(checkpoint)
        return False

    def best_rule(self) -> Keep | None:
        """The most recent `best` rule of the run. On a new machine only the mirror knows it."""
        rule = internal.best_rule(self.store, self.run)
        if not rule and not self.checkpoints() and (mirror := self._mirror()):
            rule = internal.best_rule(mirror, self.run)
        return rule

    def report(self, settings: object) -> None:
        """Takes the trainer's settings. Those that make no config are left out, since they must not stop training."""
        try:
            self.settings = json.loads(arguments.config(settings)) or {}
        except Exception as error:
            log.warning("the trainer's settings are not recorded: %s", error)

    def store_of(self, pointer: Pointer) -> Store:
        """The checkpoint may have been moved or pushed to this store since."""
        with contextlib.suppress(NotFound):
            if self.owns(pointer) or (pointer.id and self.store.get(pointer.id).held):
                return self.store
        return Store(pointer.store)

    def checkpoints(self) -> list[Checkpoint]:
        return internal.resumable(self.store, self.run)

    def fetch(self, ref: str) -> None:
        """Pulls what `ref` names in the mirror, unless this store has its record. A new machine starts with none."""
        mirror = self._mirror()
        if mirror and (there := _record(mirror, ref)) and there.held and not _record(self.store, there.id):
            self.store.pull(there, mirror)

    def fetch_for(self, pointer: Pointer) -> None:
        if self.owns(pointer) and not (pointer.id and _record(self.store, pointer.id)):
            self.fetch(pointer.id or f"{self.run}@latest")

    def came_from_elsewhere(self) -> None:
        self.close()
        self._origin, self.fallback = None, None

    def read(self, store: Store, checkpoint: Checkpoint, load: Callable[[Reader], T], *, to_train: bool = False) -> T:
        """`to_train` is for the process that saves. What it then saves descends from `checkpoint`."""
        is_in_run = store is self.store and checkpoint in self.checkpoints()
        if to_train:
            self.logs.forget_training()
        if to_train and is_in_run:
            loaded = self._open(anew=False).restore(checkpoint.id, load)
            self._attempt.take_logs()
        else:
            loaded = read(store, checkpoint, load)
            if to_train:
                self.close()
            if to_train and self._attempt.sharded:
                self.load_shards(store, checkpoint)
        if store is not self.store:
            if to_train:
                self.came_from_elsewhere()
            return loaded
        if to_train or not self._origin:
            self._origin, self.fallback = checkpoint, "run" if is_in_run else None
        return loaded

    def resume_latest(self, load: Callable[[Reader], T]) -> T | None:
        outcome = self._open(anew=False).resume(load)
        self.logs.forget_training()
        self._attempt.take_logs()
        if outcome is None:
            return None
        self._origin, self.fallback = outcome[0], "run"
        return outcome[1]

    def resume(self, pointer: Pointer, path: Path, load: Callable[[Store, Checkpoint], T | None]) -> T | None:
        """Loads the pointer's checkpoint, or else the newest before it for which `load` does not return `None`.

        Returns `None` if the very first save was lost, so that training has to begin again.
        """
        store, causes = self.store_of(pointer), []
        wanted = None
        try:
            wanted = pointer.find(store)
            if wanted is None and pointer.first:
                log.warning("training starts from the beginning, because its first save, %s, never finished", path)
                return None
            if wanted is None:
                causes.append("its save never finished")
        except Damaged as damage:
            causes.append(str(damage).partition("\n")[0])
        for checkpoint in itertools.chain([wanted] if wanted else [], _earlier(store, pointer, wanted)):
            try:
                loaded = load(store, checkpoint)
            except Damaged as damage:
                causes.append(str(damage).partition("\n")[0])
                continue
            if loaded is not None:
                if causes:
                    log.warning("resuming from %r instead of %s: %s", checkpoint, path, "; ".join(causes))
                return loaded
        raise Damaged(
            f"cannot resume from {path}, nor from an earlier checkpoint: {'; '.join(causes)}\n"
            f"hint: put the files of {store.location} back from a backup, or train without resuming"
        )

    def reserve(self, modules: Iterable[Any], optimizers: Iterable[Any], will_save: bool) -> None:
        """Begins to record the trainer's logs, and gets memory ready, so that the first save pauses no longer."""
        # Beginning anew hides the run's checkpoints from a resume, so that waits until there is something to save.
        if not self._attempt.is_open and self.checkpoints():
            return
        if not (will_save and self.options.get("background", True)):
            if not self._mirror():
                self._open_to_save()
        else:
            tensors = [tensor for one in optimizers for tensor in _state_of(one)]
            tensors += [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
            self._open_to_save().reserve(sum(getattr(tensor, "nbytes", 0) for tensor in tensors))

    def save(
        self, entries: dict[str, Any], step: int | None, name: str | None, metrics: arguments.Metrics, **own: Any
    ) -> tuple[Pointer, Pending]:
        """Starts a save. If its loss would leave nothing to go on from, it is durable on return.

        `own` goes into the checkpoint's own entry. There `finished=True` says that training has ended with it.
        """
        pointer = self.next_pointer(step)
        return pointer, self.save_as(pointer, entries, name, metrics, own)

    def next_pointer(self, step: int | None) -> Pointer:
        return Pointer(self.store.location, self.run, step or 0, first=self.fallback == "start")

    def save_as(
        self,
        pointer: Pointer,
        entries: dict[str, Any],
        name: str | None,
        metrics: arguments.Metrics,
        own: dict[str, Any],
    ) -> Pending:
        entries = entries | {OWN_ENTRY: {"token": pointer.token} | self.own | own}
        pending = self._open_to_save().save(pointer.step, name, arguments.metrics(metrics), entries)
        in_flight[pointer.token], self._has_dropped = pending, False
        if self.fallback is None:
            pending.result()
        return pending

    def saved(self, checkpoint: Checkpoint, can_resume: bool = True) -> None:
        self._origin, self.fallback = checkpoint, "run" if can_resume else self.fallback

    def wait(self) -> None:
        """Also waits for the mirror."""
        self._attempt.wait()

    def drop(self, checkpoint: str) -> None:
        """It also leaves the mirror, which on a new machine may be alone in holding it."""
        try:
            with contextlib.suppress(NotFound):
                self.store.remove(checkpoint)
                self._has_dropped = True
            if (mirror := self._mirror()) and (newest := self.checkpoints()[:1]):
                self._removals = self._removals or Removals(mirror, self.run)
                self._removals.add(checkpoint, newest[0])
        except Conflict as reason:
            log.info("%s", reason)
        except TensorkeepError as error:
            log.warning("could not delete an old checkpoint: %s", error)

    def close(self, error: BaseException | None = None) -> None:
        self._attempt.close(error)
        if self._removals and (not error or isinstance(error, Preempted)):
            self._removals.finish()
        # Until now, each save has freed what was dropped before it.
        if self._has_dropped and not error:
            self._has_dropped = False
            try:
                self.store.gc()
            except TensorkeepError as failure:
                log.warning("could not free the space of old checkpoints: %s", failure)

    def _mirror(self) -> Store | None:
        mirror = self.options.get("mirror")
        return mirror if isinstance(mirror, Store | None) else Store(mirror)

    def _open(self, anew: bool) -> Attempt:
        self._attempt.open(self.settings, self.keep, anew)
        return self._attempt

    def _open_to_save(self) -> Attempt:
        if self._attempt.is_open:
            return self._attempt
        known = self.checkpoints()
        anew = self._origin not in known
        if anew and known and not self.must_restart:
            log.warning("run %r starts over, because it was not resumed; its earlier checkpoints are kept", self.run)
        attempt, self.must_restart = self._open(anew), False
        if self._origin and self.store.get(self._origin).held:
            attempt.continue_from(self._origin.id)
        attempt.take_logs()
        return attempt


def is_adam(optimizer: Any) -> bool:
    """The size of its state is known before its first step."""
    kind = type(getattr(optimizer, "optimizer", optimizer))
    return kind.__module__.startswith("torch.optim") and kind.__name__ in ("Adam", "AdamW")


def _state_of(optimizer: Any) -> list[Any]:
    """The tensors in its state, or others of the size that they will have."""
    states = getattr(optimizer, "state", {}).values()
    if not states and is_adam(optimizer):
        return [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad] * 2
    return [tensor for state in states if isinstance(state, dict) for tensor in state.values()]


def _record(store: Store, ref: str) -> Checkpoint | None:
    try:
        return store.get(ref)
    except (NotFound, ValueError):
        return None


def read(store: Store, checkpoint: Checkpoint, load: Callable[[Reader], T]) -> T:
    loaded = load(internal.reader(store, checkpoint.id))
    lineage_link.note_load(store, checkpoint.id)
    return loaded


def exactly(pointer: Pointer, store: Store, path: object) -> tuple[Pointer, Checkpoint]:
    """What the file stands for, with no fallback. While a save replaces it, that is what it held before."""
    for one in filter(None, [pointer, pointer.before]):
        if checkpoint := one.find(store):
            return one, checkpoint
    raise NotFound(
        f"the save of {path} is still running in another process, or never finished\n"
        f"hint: `tensorkeep --store {store.location} ls {pointer.run}` lists the checkpoints that there are"
    )


def _earlier(store: Store, pointer: Pointer, wanted: Checkpoint | None) -> Iterator[Checkpoint]:
    known = internal.resumable(store, pointer.run)
    if wanted:
        known = known[known.index(wanted) + 1 :] if wanted in known else []
    yield from (one for one in known if (one.step or 0) <= (pointer.step or 0))
