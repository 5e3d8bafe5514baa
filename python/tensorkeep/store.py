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
    """A directory or a bucket that holds runs and their checkpoints.

    The first write creates the store. Any number of threads and processes may use it at the same time.

    Many methods take a *ref*, which names a checkpoint. It is a `Checkpoint`, a `ModelVersion`, the first 8 or more
    digits of an id, or text in one of these forms: `RUN`, `RUN@latest`, `RUN@best`, `RUN@STEP`, `RUN/NAME`,
    `MODEL:NUMBER` or `MODEL:ALIAS`.

    A notebook shows checkpoints, runs and versions as tables. It does the same for the lists of them that a store
    returns.

    Args:
        location: A directory, or an `s3://`, `gs://` or `az://` URL. The default is `$TENSORKEEP_STORE`, or else
            `./.tensorkeep`.

    Example:
        store = tensorkeep.Store("checkpoints")
        assert store.get("gpt2").step == 300
        model.load_state_dict(store.load("gpt2@200")["model"])
    """

    def __init__(self, location: Location | None = None) -> None:
        self._engine = _engine.Store(location)

    @property
    def location(self) -> str:
        """The store's path or URL."""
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
        """Saves tensors and other values as the run's latest checkpoint, and returns when that is durable.

        Unlike a `Checkpointer`, it never drops older checkpoints.

        Args:
            obj: A tensor or another value, or any nesting of them in dicts and lists.
            run: The run's name.
            step: The training step to record.
            name: A name for the checkpoint, so that the ref `RUN/NAME` finds it.
            metrics: Numbers to record with the checkpoint.
            parents: The checkpoints that this one was made from.
            allow_pickle: Whether to pickle objects that tensorkeep cannot store in any other way.

        Example:
            saved = store.save({"mask": torch.ones(4)}, "pruned", parents=["gpt2@200"])
            assert saved.parents == [store.get("gpt2@200").id]
        """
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
        """Returns the values that were saved. A `Checkpointer`'s checkpoint is a dict of states by registered name.

        Args:
            ref: A ref, or a tensor file, a directory or a URL. An object of an unknown class in a file comes back as a
                `Placeholder`.
            keys: Glob patterns for the parts to load, such as `"model/*.weight"`. A `/` joins nested keys. Nothing else
                is read.
            device: Where to put torch tensors.
            allow_pickle: Whether to unpickle objects that were saved with `allow_pickle`.

        Example:
            part = store.load("gpt2", keys=["model/bias"])
            assert list(part["model"]) == ["bias"]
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
        """Copies a file, a model folder, a URL or a directory of checkpoints into a run.

        It returns the checkpoints, oldest first. Those that the run already has are returned too, but are not added
        again. Unrelated and damaged files are logged and skipped. The scalars in TensorBoard event files become the
        run's history.

        Example:
            torch.save(model.state_dict(), "model-500.pt")
            [imported] = store.import_path("model-500.pt", "old")
            assert imported.step == 500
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
        """Writes a checkpoint to an ordinary file or a model folder, and returns its path.

        Files that were imported or tracked come back byte for byte, unless the suffix asks for another format.

        Args:
            ref: The checkpoint or file to export.
            dest: Where to write it. The suffix chooses the format: `.safetensors`, `.pt` or `.npz`. With no such
                suffix, a Hugging Face model becomes a folder that `from_pretrained` loads.
            key: Export only the part with this key, such as `"model"`.
            weights_only: Leave out optimizers, schedulers and random number generators.
            overwrite: Replace a directory that an earlier export made.

        Example:
            model.load_state_dict(torch.load(store.export("gpt2", "weights.pt", key="model")))
        """
        dest, key = arguments.path("the destination", dest), arguments.optional_text("key", key)
        return self._engine.export(arguments.source(ref), dest, (key, bool(weights_only), bool(overwrite)))

    def path(self, ref: Source, *, key: str | None = None, weights_only: bool = True) -> Path:
        """Returns the path of a read-only export, for a program that needs files, such as a model server.

        The checkpoint is exported into the cache directory the first time. The copy stays until you run `tensorkeep
        path --clear`. `key` and `weights_only` are as for `export`.

        Example:
            assert store.path("gpt2").exists()
        """
        options = arguments.optional_text("key", key), bool(weights_only), False
        return self._engine.path(arguments.source(ref), options)

    def push(self, ref: Ref, to: "Store | Location") -> Checkpoint:
        """Copies a checkpoint to another store, and returns its record there.

        Only the data that the other store lacks is sent, so an interrupted push continues where it stopped. The
        checkpoint keeps its id and its position in its run. Its pin, its versions, its newer annotations and the
        records of its ancestors are copied with it. An alias that already exists there is moved only if `ref` names
        that alias.

        Example:
            assert store.push("gpt2@200", "backup") == store.get("gpt2@200")
        """
        return checkpoint_from(json.loads(self._engine.push(_ref_in(self._engine, ref), _opened(to))))

    def pull(self, ref: Ref, source: "Store | Location") -> Checkpoint:
        """Copies a checkpoint from the store `source` into this one, in the same way as `push`.

        Example:
            assert tensorkeep.Store("laptop").pull("gpt2@200", store).step == 200
        """
        other = _opened(source)
        return checkpoint_from(json.loads(self._engine.pull(_ref_in(other, ref), other)))

    def get(self, ref: Ref) -> Checkpoint:
        """Returns the record of a checkpoint, even if the checkpoint was dropped.

        Example:
            assert store.get("gpt2@200").metrics == {"loss": 0.4}
        """
        return checkpoint_from(json.loads(self._engine.get(arguments.ref(ref))))

    def checkpoints(
        self, run: str | None = None, *, tags: Iterable[str] = (), framework: str | None = None, dropped: bool = False
    ) -> list[Checkpoint]:
        """Lists checkpoints, newest first. The list is empty if the store does not exist yet.

        Args:
            run: List only this run's checkpoints.
            tags: List only those that have all of these tags.
            framework: List only those of this framework, such as `"torch"`.
            dropped: Also list dropped checkpoints, whose data is deleted and whose record remains.

        Example:
            assert [one.step for one in store.checkpoints("gpt2")] == [300, 200, 100]
        """
        run, framework = arguments.optional_text("run", run), arguments.optional_text("framework", framework)
        found = self._engine.checkpoints(run, arguments.texts("tags", tags), framework, bool(dropped))
        return Table(map(checkpoint_from, json.loads(found)))

    def runs(self) -> list[Run]:
        """Lists the runs, sorted by name.

        Example:
            assert [run.name for run in store.runs()] == ["gpt2"]
        """
        return Table(map(run_from, json.loads(self._engine.runs())))

    def run(self, name: str) -> Run:
        """Returns the record of one run.

        Example:
            assert len(store.run("gpt2").outputs) == 3
        """
        return run_from(json.loads(self._engine.run(arguments.text("the run's name", name))))

    def history(
        self,
        runs: str | Run | Iterable[str | Run],
        names: str | Iterable[str] | None = None,
        *,
        abandoned: bool = False,
    ) -> dict[str, list[Any]]:
        """Returns the metrics that runs have logged, as a dict of columns that `pandas.DataFrame` accepts.

        The columns are `run`, `name`, `step`, `value` and `time`, and the rows are sorted in that order. A time is in
        seconds since 1970.

        Args:
            runs: One run or several.
            names: One metric or several. The default is all of them.
            abandoned: Also return the values from steps that a resume, a rewind or a restart has undone.

        Example:
            curve = store.history("gpt2", "loss")
            assert curve["step"] == [100, 200, 300] and curve["value"] == [0.9, 0.4, 0.6]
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
        """Yields the run's checkpoints, oldest first, and then each new one as it is saved.

        It ends when the run has finished or failed. It keeps waiting if the run does not exist yet, or if its process
        was killed. If no checkpoint arrives within `timeout`, it raises `TimeoutError`.

        Example:
            with tensorkeep.Checkpointer(store, "demo", state={"model": model}) as ckpt:
                ckpt.save(1)  # usually in another process
            for checkpoint in store.watch("demo", timeout="2h"):
                store.annotate(checkpoint, metrics={"accuracy": 0.93})
        """
        found = self._engine.watch(arguments.text("the run's name", run), arguments.timeout(timeout))
        return map(checkpoint_from, map(json.loads, found))

    def prune(self, run: str, keep: Keep, *, dry_run: bool = False) -> list[Checkpoint]:
        """Drops the checkpoints that `keep` does not keep, and returns them, oldest first.

        `keep` is also stored as the run's rules. With `dry_run=True` nothing changes.

        Example:
            dropped = store.prune("gpt2", tensorkeep.Keep(best=1, by="loss", mode="min"))
            assert [one.step for one in dropped] == [100]
        """
        rules = rules_of(keep) if isinstance(keep, Keep) else None
        if rules is None:
            raise Invalid(f"keep is {arguments.shown(keep)}\nhint: give a rule such as Keep(last=2)")
        dropped = self._engine.prune(arguments.text("the run's name", run), rules, bool(dry_run))
        return Table(map(checkpoint_from, json.loads(dropped)))

    def remove_run(self, run: str) -> None:
        """Drops all of a run's checkpoints, and removes the run from the listings.

        It refuses if a process is working on the run, or if one of its checkpoints is pinned or registered.

        Example:
            store.remove_run("gpt2")
            assert store.runs() == []
        """
        self._engine.remove_run(arguments.text("the run's name", run))

    def annotate_run(self, run: str, *, tags: Iterable[str] | None = None, note: str | None = None) -> Run:
        """Replaces a run's tags or note. Its existing checkpoints keep their own.

        Example:
            assert store.annotate_run("gpt2", tags=["baseline"]).tags == ["baseline"]
        """
        tags, note = None if tags is None else arguments.texts("tags", tags), arguments.optional_text("note", note)
        return run_from(json.loads(self._engine.annotate_run(arguments.text("the run's name", run), tags, note)))

    def register(self, ref: Ref, model: str) -> ModelVersion:
        """Makes a checkpoint the next version of `model`. Neither `Keep` nor `remove` can then drop it.

        Example:
            assert str(store.register("gpt2@200", "chat")) == "chat:1"
        """
        model = arguments.text("the model's name", model)
        return version_from(json.loads(self._engine.register(arguments.ref(ref), model)))

    def alias(self, version: str | ModelVersion, alias: str) -> ModelVersion:
        """Points an alias at a version. If another version of the model has that alias, the alias is moved.

        Example:
            store.alias(store.register("gpt2@200", "chat"), "prod")
            assert store.get("chat:prod").step == 200
        """
        alias = arguments.text("the alias", alias)
        return version_from(json.loads(self._engine.alias(arguments.version(version), alias)))

    def unalias(self, ref: str) -> ModelVersion:
        """Removes an alias, and returns the version that had it.

        Example:
            store.alias(store.register("gpt2", "chat"), "prod")
            assert store.unalias("chat:prod").aliases == []
        """
        return version_from(json.loads(self._engine.unalias(arguments.version(ref))))

    def publish(self, version: str | ModelVersion) -> ModelVersion:
        """Freezes a version, so that its checkpoint's tags, metrics and note cannot change. Its aliases can.

        Example:
            assert store.publish(store.register("gpt2", "chat")).status == "published"
        """
        return version_from(json.loads(self._engine.publish(arguments.version(version))))

    def archive(self, version: str | ModelVersion) -> ModelVersion:
        """Hides a version from the listings, removes its aliases, and stops protecting its checkpoint.

        Example:
            store.archive(store.register("gpt2", "chat"))
            assert store.versions("chat") == []
        """
        return version_from(json.loads(self._engine.archive(arguments.version(version))))

    def unarchive(self, version: str | ModelVersion) -> ModelVersion:
        """Gives an archived version its former status, but not its aliases. Its checkpoint must not be dropped.

        Example:
            store.archive(store.register("gpt2", "chat"))
            assert store.unarchive("chat:1").status == "registered"
        """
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
        """Lists model versions, sorted by model and then newest first.

        Args:
            model: List only this model's versions.
            archived: Also list archived versions.
            tags: List only those that have all of these tags.
            metrics: List only those that meet all of these conditions, such as `"accuracy>0.9"`.
            status: List only those with this status, or with one of several.

        Example:
            store.register("gpt2@100", "chat")
            store.register("gpt2@200", "chat")
            assert [one.version for one in store.versions("chat", metrics="loss<0.5")] == [2]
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
        """Replaces a checkpoint's tags or note, or adds to its metrics.

        Example:
            assert store.annotate("gpt2@200", metrics={"bleu": 31.2}).metrics == {"loss": 0.4, "bleu": 31.2}
        """
        tags, note = None if tags is None else arguments.texts("tags", tags), arguments.optional_text("note", note)
        changed = self._engine.annotate(arguments.ref(ref), tags, arguments.metrics(metrics), note)
        return checkpoint_from(json.loads(changed))

    def pin(self, ref: Ref, pinned: bool = True) -> Checkpoint:
        """Protects a checkpoint from `Keep` and `remove`. `pinned=False` removes the pin.

        Example:
            assert store.pin("gpt2@100").pinned
        """
        return checkpoint_from(json.loads(self._engine.pin(arguments.ref(ref), bool(pinned))))

    def rewind(self, ref: Ref) -> Checkpoint:
        """Makes an earlier checkpoint the latest of its run, so that training resumes from it.

        Example:
            store.rewind("gpt2@200")
            assert store.get("gpt2").step == 200
        """
        return checkpoint_from(json.loads(self._engine.rewind(arguments.ref(ref))))

    def remove(self, ref: Ref) -> None:
        """Drops a checkpoint. Its record stays, so lineage still resolves.

        The space is freed by `gc`, or by the next save of a `Checkpointer`.

        Example:
            store.remove("gpt2@100")
            assert len(store.checkpoints("gpt2")) == 2
        """
        self._engine.remove(arguments.ref(ref))

    def gc(self) -> int:
        """Deletes the data that no checkpoint needs, and returns the number of bytes freed.

        You can call it while other processes save and load.

        Example:
            store.remove_run("gpt2")
            assert store.gc() > 0
        """
        return self._engine.gc()

    def compact(self) -> int:
        """Stores older checkpoints as lossless differences where that is smaller, and returns the bytes saved.

        You can call it while other processes save and load. If it is interrupted, the work so far is kept.

        Example:
            print(f"saved {store.compact()} bytes")
        """
        return self._engine.compact()

    def verify(self) -> Report:
        """Reads everything in the store, and checks it for damage.

        Example:
            assert store.verify().ok
        """
        return report_from(json.loads(self._engine.verify()))

    def repair(self, source: "Store | Location | None" = None, *, dry_run: bool = False) -> Repaired:
        """Repairs a damaged store as far as possible. It deletes nothing.

        Args:
            source: Another store to take intact copies from, such as a mirror or a backup.
            dry_run: Report what would be done, and change nothing.

        Example:
            assert store.repair(dry_run=True).lost == []
        """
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
