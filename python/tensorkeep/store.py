"""Checkpoints as values."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias

from . import _engine, arguments, lineage_link
from .arguments import Metrics, Ref, Source
from .errors import Invalid
from .keep import Keep, rules_of
from .records import (
    Checkpoint,
    ModelVersion,
    Repaired,
    Report,
    Run,
    checkpoint_from,
    repaired_from,
    report_from,
    run_from,
    version_from,
)
from .tables import Table

Location: TypeAlias = str | os.PathLike[str]


class Store:
    """A directory or a bucket's URL: by default `$TENSORKEEP_STORE`, or else `./.tensorkeep`.

    The first write makes it.

    A ref is `RUN`, `RUN@latest`, `RUN@best`, `RUN@STEP`, `RUN/NAME`, `MODEL:NUMBER`, `MODEL:ALIAS`, 8 or more digits
    of an id, a `Checkpoint` or a `ModelVersion`.
    Any number of threads and processes may use one store at once.
    """

    def __init__(self, location: Location | None = None) -> None:
        self._engine = _engine.Store(location)

    @property
    def location(self) -> str:
        """Where it is."""
        return self._engine.location()

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.location,)

    def save(
        self,
        obj: object,
        run: str,
        *,
        step: int | None = None,
        name: str | None = None,
        metrics: Metrics | None = None,
        parents: Iterable[Ref] = (),
        allow_pickle: bool = False,
    ) -> Checkpoint:
        """Saves a tree of tensors and values as the run's latest, and returns once that is durable. Drops nothing."""
        from .state.encode import Encoder  # Tracking opens a store and needs none of this.

        run, name = arguments.text("the run's name", run), arguments.optional_text("name", name)
        step, numbers = arguments.optional_count("step", step), arguments.metrics(metrics)
        ids = [self.get(parent).id for parent in ([parents] if isinstance(parents, Ref) else parents)]
        ids += lineage_link.parents_in(self)
        encoder = Encoder(allow_pickle)
        state = encoder.finish(encoder.encode(obj, ""))
        details = (step, name, numbers, list(dict.fromkeys(ids)), encoder.framework)
        return checkpoint_from(json.loads(self._engine.save(run, state, encoder.lend, details)))

    def load(
        self, ref: Source, *, keys: Iterable[str] | None = None, device: Any = "cpu", allow_pickle: bool = False
    ) -> Any:
        """The tree that was saved, with torch tensors on `device`. A tensor file, a directory or a URL loads too.

        `keys` are globs over `/`-joined paths: the tree comes back pruned to them, and only they are read.
        """
        from .state.decode import Decoder

        reader = self._engine.reader(arguments.source(lineage_link.overridden(self, ref)))
        decoder = Decoder(reader, device, allow_pickle)
        build = decoder.plan(reader.tree(None if keys is None else arguments.texts("keys", keys)), "")
        decoder.read()
        loaded = build()
        if checkpoint := reader.checkpoint_id():
            lineage_link.note_load(self, checkpoint, loaded)
        else:
            lineage_link.note_file(reader.label(), reader.library(), loaded)
        return loaded

    def import_path(
        self, source: Location, run: str, *, name: str | None = None, step: int | None = None
    ) -> list[Checkpoint]:
        """Copies in a file, a model directory, a URL or a directory of checkpoints. Oldest first.

        What the run already holds is returned, and not added again. Stray and damaged files are logged and skipped.
        The scalars in TensorBoard event files become the run's history.
        """
        run, name = arguments.text("the run's name", run), arguments.optional_text("name", name)
        found = self._engine.import_path(arguments.source(source), run, name, arguments.optional_count("step", step))
        return [checkpoint_from(fields) for fields in json.loads(found)]

    def export(
        self,
        ref: Source,
        dest: Location,
        *,
        key: str | None = None,
        weights_only: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Writes state, or its part at the path `key`, as the suffix of `dest` says: `.safetensors`, `.pt` or `.npz`.

        Files come out byte for byte, unless the suffix names another tensor format. With no such suffix, a Hugging
        Face model becomes a folder that `from_pretrained` loads. `weights_only` leaves out optimizers, schedulers and
        random streams. `overwrite` replaces a directory that an earlier export made.
        """
        dest, key = arguments.path("the destination", dest), arguments.optional_text("key", key)
        return self._engine.export(arguments.source(ref), dest, (key, bool(weights_only), bool(overwrite)))

    def path(self, ref: Source, *, key: str | None = None, weights_only: bool = True) -> Path:
        """A read-only export in the cache directory, which is made once and stays until `tensorkeep path --clear`."""
        options = arguments.optional_text("key", key), bool(weights_only), False
        return self._engine.path(arguments.source(ref), options)

    def push(self, ref: Ref, to: "Store | Location") -> Checkpoint:
        """Copies a checkpoint to another store, with its id, its place in its run and the records of its ancestors.

        Its pin, versions and newer annotations go with it; an alias that exists there moves only if `ref` names it.
        Only what is missing there travels, and an interrupted push continues. Returns the checkpoint as `to` has it.
        """
        return checkpoint_from(json.loads(self._engine.push(_ref_in(self._engine, ref), _opened(to))))

    def pull(self, ref: Ref, source: "Store | Location") -> Checkpoint:
        """Like `push`, the other way. `ref` names a checkpoint of `source`."""
        other = _opened(source)
        return checkpoint_from(json.loads(self._engine.pull(_ref_in(other, ref), other)))

    def get(self, ref: Ref) -> Checkpoint:
        """The record of a checkpoint, also of one that was dropped."""
        return checkpoint_from(json.loads(self._engine.get(arguments.ref(ref))))

    def checkpoints(
        self, run: str | None = None, *, tags: Iterable[str] = (), framework: str | None = None, dropped: bool = False
    ) -> list[Checkpoint]:
        """Newest first. Each has all of `tags`. `dropped` adds those of which only the record is left."""
        run, framework = arguments.optional_text("run", run), arguments.optional_text("framework", framework)
        found = self._engine.checkpoints(run, arguments.texts("tags", tags), framework, bool(dropped))
        return Table(map(checkpoint_from, json.loads(found)))

    def runs(self) -> list[Run]:
        """All runs, by name."""
        return Table(map(run_from, json.loads(self._engine.runs())))

    def run(self, name: str) -> Run:
        """One run."""
        return run_from(json.loads(self._engine.run(arguments.text("the run's name", name))))

    def history(
        self,
        runs: str | Run | Iterable[str | Run],
        names: str | Iterable[str] | None = None,
        *,
        abandoned: bool = False,
    ) -> dict[str, list[Any]]:
        """The points that runs have logged, as the columns `run`, `name`, `step`, `value` and `time`, in that order.

        They are those of the line that leads to each run's present state. `abandoned` adds what a resume, a rewind
        or a restart has left behind. A `time` is in seconds since 1970. `pandas.DataFrame` takes the result.
        """
        given = runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
        wanted = arguments.texts("runs", [run.name if isinstance(run, Run) else run for run in given])
        found = self._engine.history(
            wanted, None if names is None else arguments.texts("names", names), bool(abandoned)
        )
        columns: dict[str, list[Any]] = {"run": [], "name": [], "step": [], "value": [], "time": []}
        for run, name, steps, values, times in found:
            parts: tuple[list[Any], ...] = [run] * len(steps), [name] * len(steps), steps, values, times
            for column, part in zip(columns.values(), parts, strict=True):
                column.extend(part)
        return columns

    def watch(self, run: str, *, timeout: float | str | timedelta | None = None) -> Iterator[Checkpoint]:
        """Yields each held checkpoint once, oldest first, and then new ones, until the run has finished or failed.

        It waits for a run that does not exist yet, and through kills. `timeout` is the longest wait for the next
        checkpoint, and raises `TimeoutError`.
        """
        found = self._engine.watch(arguments.text("the run's name", run), arguments.timeout(timeout))
        return map(checkpoint_from, map(json.loads, found))

    def prune(self, run: str, keep: Keep, *, dry_run: bool = False) -> list[Checkpoint]:
        """Drops what `keep` does not keep, makes it the run's rule, and returns what it dropped, oldest first."""
        rules = rules_of(keep) if isinstance(keep, Keep) else None
        if rules is None:
            raise Invalid(f"keep is {arguments.shown(keep)}\nhint: give a rule such as Keep(last=2)")
        dropped = self._engine.prune(arguments.text("the run's name", run), rules, bool(dry_run))
        return Table(map(checkpoint_from, json.loads(dropped)))

    def remove_run(self, run: str) -> None:
        """Drops all its checkpoints and takes it out of the listings, unless it is alive or one is protected."""
        self._engine.remove_run(arguments.text("the run's name", run))

    def annotate_run(self, run: str, *, tags: Iterable[str] | None = None, note: str | None = None) -> Run:
        """Replaces a run's tags or note. The checkpoints that it has keep their own."""
        tags, note = None if tags is None else arguments.texts("tags", tags), arguments.optional_text("note", note)
        return run_from(json.loads(self._engine.annotate_run(arguments.text("the run's name", run), tags, note)))

    def register(self, ref: Ref, model: str) -> ModelVersion:
        """Makes a checkpoint the next version of `model`, which exempts it from `Keep` and `remove`."""
        model = arguments.text("the model's name", model)
        return version_from(json.loads(self._engine.register(arguments.ref(ref), model)))

    def alias(self, version: str | ModelVersion, alias: str) -> ModelVersion:
        """Makes `MODEL:alias` name this version, in place of any other of its model."""
        alias = arguments.text("the alias", alias)
        return version_from(json.loads(self._engine.alias(arguments.version(version), alias)))

    def unalias(self, ref: str) -> ModelVersion:
        """Removes an alias, given as `"chat:prod"`, and returns the version that had it."""
        return version_from(json.loads(self._engine.unalias(arguments.version(ref))))

    def publish(self, version: str | ModelVersion) -> ModelVersion:
        """Freezes a version: its checkpoint can no longer be annotated. Its aliases may still move."""
        return version_from(json.loads(self._engine.publish(arguments.version(version))))

    def archive(self, version: str | ModelVersion) -> ModelVersion:
        """Takes a version out of the listings, removes its aliases, and stops protecting its checkpoint."""
        return version_from(json.loads(self._engine.archive(arguments.version(version))))

    def unarchive(self, version: str | ModelVersion) -> ModelVersion:
        """Undoes an archive, if the checkpoint is still held. The version gets its status back, but not its aliases."""
        return version_from(json.loads(self._engine.unarchive(arguments.version(version))))

    def versions(
        self,
        model: str | None = None,
        *,
        archived: bool = False,
        tags: Iterable[str] = (),
        metrics: str | Iterable[str] | Metrics = (),
        status: str | Iterable[str] | None = None,
    ) -> list[ModelVersion]:
        """The versions of one model or of all: by model, and then newest first. `archived` adds those that are.

        Each has all of `tags`, meets all conditions in `metrics`, such as `"accuracy>0.9"`, and has that `status`.
        """
        model, statuses = (
            arguments.optional_text("the model's name", model),
            arguments.texts("status", () if status is None else status),
        )
        found = self._engine.versions(
            model, bool(archived), arguments.texts("tags", tags), arguments.conditions(metrics), statuses
        )
        return Table(map(version_from, json.loads(found)))

    def annotate(
        self, ref: Ref, *, tags: Iterable[str] | None = None, metrics: Metrics | None = None, note: str | None = None
    ) -> Checkpoint:
        """Replaces a checkpoint's tags or note, or adds to its metrics."""
        tags, note = None if tags is None else arguments.texts("tags", tags), arguments.optional_text("note", note)
        changed = self._engine.annotate(arguments.ref(ref), tags, arguments.metrics(metrics), note)
        return checkpoint_from(json.loads(changed))

    def pin(self, ref: Ref, pinned: bool = True) -> Checkpoint:
        """Exempts a checkpoint from `Keep` and `remove`, or ends that."""
        return checkpoint_from(json.loads(self._engine.pin(arguments.ref(ref), bool(pinned))))

    def rewind(self, ref: Ref) -> Checkpoint:
        """Makes a checkpoint its run's latest, so that the run resumes from it."""
        return checkpoint_from(json.loads(self._engine.rewind(arguments.ref(ref))))

    def remove(self, ref: Ref) -> None:
        """Drops a checkpoint. Its record stays; `gc`, or a `Checkpointer`'s next save, frees its space."""
        self._engine.remove(arguments.ref(ref))

    def gc(self) -> int:
        """Frees the space that no checkpoint needs, and returns how many bytes. Safe while others save and load."""
        return self._engine.gc()

    def compact(self) -> int:
        """Stores older checkpoints as lossless differences where that is smaller, and returns the bytes saved.

        It is safe while others save and load, and an interruption keeps what is done.
        """
        return self._engine.compact()

    def verify(self) -> Report:
        """Reads and checks everything."""
        return report_from(json.loads(self._engine.verify()))

    def repair(self, source: "Store | Location | None" = None, *, dry_run: bool = False) -> Repaired:
        """Makes a damaged store whole as far as possible, with copies from the store `source`. Deletes nothing."""
        return repaired_from(
            json.loads(self._engine.repair(None if source is None else _opened(source), bool(dry_run)))
        )


def location_of(store: Store | Location) -> str:
    """For a second store, which has no default."""
    return store.location if isinstance(store, Store) else arguments.path("the other store", store)


def _ref_in(source: _engine.Store, ref: Ref) -> str:
    """A `ModelVersion` goes by its number where that names its checkpoint, so that a clash of numbers is an error."""
    if isinstance(ref, ModelVersion) and str(ref) in json.loads(source.get(ref.checkpoint.id))["versions"]:
        return str(ref)
    return arguments.ref(ref)


def _opened(store: Store | Location) -> _engine.Store:
    return store._engine if isinstance(store, Store) else _engine.Store(location_of(store))
