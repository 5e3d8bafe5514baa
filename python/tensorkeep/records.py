"""What a store tells of its runs and checkpoints, and what saves and restores return."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias

from . import _engine
from .tables import Row

Status: TypeAlias = Literal["running", "finished", "failed", "preempted"]


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Row):
    """The record of a checkpoint at the time you asked for it. Two records of one checkpoint are equal."""

    id: str
    """Its id, which is the same in every store."""
    run: str
    """The name of its run."""
    step: int | None
    """The number of training steps that were finished."""
    name: str | None
    """The name that it was saved under."""
    kind: Literal["state", "files"]
    """Whether it holds tensors and values, or files that were imported or tracked."""
    created: datetime
    """When it was saved."""
    metrics: dict[str, float]
    """The metrics that it was saved or annotated with."""
    parents: list[str]
    """The ids of the checkpoints that it was made from."""
    framework: str | None
    """The library that it comes from, such as `"torch"`."""
    path: str | None
    """Where its files came from: a path, or a URL without login and query."""
    digest: str | None
    """A hash of its files. For a single file, this is that file's BLAKE3."""
    tags: list[str]
    """Its tags, including those that its run had when it was saved."""
    config: dict[str, Any]
    """The run's settings when it was saved."""
    labels: dict[str, int]
    """The names of the model's classes, each with its number."""
    size: int
    """The bytes of its tensors or files, before deduplication and compression."""
    added: int
    """The bytes that saving it added to the store."""
    held: bool
    """Whether its data is in the store. If not, only this record is."""
    note: str | None
    """The note that `Store.annotate` gave it."""
    pinned: bool
    """Whether a pin protects it from deletion."""
    versions: list[str]
    """The versions of models that point at it and are not archived, such as `"chat:3"`."""
    damaged: bool
    """Whether the last restore or `verify` that read it found damage."""
    has_nan: bool
    """Whether one of its tensors contains NaN."""

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Checkpoint) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        shown: dict[str, object] = {"id": self.id[:8], "run": self.run, "step": self.step, "name": self.name}
        shown |= {"metrics": self.metrics or None, "held": None if self.held else False}
        return f"Checkpoint({', '.join(f'{name}={value!r}' for name, value in shown.items() if value is not None)})"

    def _cells(self) -> dict[str, object]:
        own: dict[str, object] = {"id": self.id[:8], "run": self.run, "step": self.step, "name": self.name}
        own |= {"created": self.created, "size": _engine.display_size(self.size)}
        own |= {"metrics": self.metrics, "tags": self.tags}
        marks = {"pinned": self.pinned, "damaged": self.damaged, "NaN": self.has_nan, "not held": not self.held}
        return own | {"marks": [*self.versions, *(mark for mark, applies in marks.items() if applies)]}


@dataclass(frozen=True)
class ModelVersion(Row):
    """A numbered version of a model at the time you asked for it. Two records of one version are equal.

    You can use it as a ref. Its `str`, such as `chat:3`, is a ref too.
    """

    model: str
    """The model's name."""
    version: int
    """Its number, counted from 1."""
    status: Literal["registered", "published", "archived"] = field(compare=False)
    """`Store.publish` and `Store.archive` change this."""
    aliases: list[str] = field(compare=False)
    """The aliases that point at it."""
    created: datetime = field(compare=False, repr=False)
    """When it was registered."""
    checkpoint: Checkpoint
    """The checkpoint that it points at."""

    def __str__(self) -> str:
        return f"{self.model}:{self.version}"

    def _cells(self) -> dict[str, object]:
        return {"version": str(self), "aliases": self.aliases, "status": self.status} | self.checkpoint._cells()


@dataclass(frozen=True)
class Attempt:
    """One start of a run. A run that was resumed twice has three attempts."""

    id: str
    """Its id."""
    status: Status
    """`"running"`, `"finished"`, `"failed"` or `"preempted"`."""
    started: datetime
    """When it started."""
    ended: datetime | None
    """When it ended, if that was recorded."""
    command: list[str]
    """Its command line, without secrets."""
    host: str
    """The name of its machine."""
    git_commit: str | None
    """The commit that was checked out."""
    versions: dict[str, str]
    """The versions of Python and of the libraries in use."""
    git_dirty: bool | None = None
    """Whether files that git tracks had uncommitted changes. It is `None` if git did not answer within 2 seconds."""


@dataclass(frozen=True)
class Run(Row):
    """The record of a run at the time you asked for it. A run is one named training job, with all its resumes."""

    name: str
    """Its name."""
    status: Status
    """That of its attempt. It stays `"running"` if the process was killed outright, so check `alive` too."""
    created: datetime = field(repr=False)
    """When it was created."""
    updated: datetime = field(repr=False)
    """When it last changed."""
    config: dict[str, Any] = field(repr=False)
    """Its settings."""
    labels: dict[str, int] = field(repr=False)
    """The names of the model's classes, each with its number."""
    tags: list[str]
    """Its tags."""
    attempts: list[Attempt] = field(repr=False)
    """Each time that it was started."""
    inputs: list[Checkpoint] = field(repr=False)
    """The checkpoints of other runs that it was made from, oldest first."""
    outputs: list[Checkpoint] = field(repr=False)
    """Its checkpoints that are not dropped, and the saves that were tracked with `copy=False`, oldest first."""
    alive: bool = field(default=False, repr=False)
    """Whether a process is working on it. If one dies on another machine, this shows it within two minutes."""
    note: str | None = field(default=None, repr=False)
    """The note that `Store.annotate_run` gave it."""

    def _cells(self) -> dict[str, object]:
        status = "lost" if self.status == "running" and not self.alive else self.status
        own = {"run": self.name, "status": status, "updated": self.updated, "checkpoints": len(self.outputs)}
        return own | {"step": self.outputs[-1].step if self.outputs else None, "tags": self.tags}


@dataclass(frozen=True)
class Report:
    """What `Store.verify` found."""

    ok: bool
    """Whether the store is undamaged."""
    checked: int
    """The number of checkpoints that were checked."""
    damaged: list[Checkpoint]
    """The damaged checkpoints."""
    tensors: dict[str, list[str]]
    """For the id of each damaged checkpoint, the paths of its tensors or files that cannot be read."""
    problems: list[str]
    """A description of each problem."""
    notes: list[str]
    """Descriptions of harmless damage, in data that no checkpoint needs."""


@dataclass(frozen=True)
class Repaired:
    """What `Store.repair` did, or in a dry run would do."""

    ok: bool
    """Whether every checkpoint that is not dropped can be read afterwards."""
    fixed: list[str]
    """A description of each repair."""
    lost: list[str]
    """A description of each thing that could not be recovered."""
    healed: list[Checkpoint]
    """The checkpoints that were damaged, and are now intact."""
    recovered: list[Checkpoint]
    """Checkpoints that the log had lost. They are in a new run such as `recovered`, unless the mirror knew theirs."""
    pinned: list[Checkpoint]
    """The checkpoints that the repair pinned, because a lost log entry may have protected them from `Keep`."""
    damaged: list[Checkpoint]
    """The checkpoints that are still damaged."""


@dataclass(frozen=True)
class Restored:
    """What `Checkpointer.restore` did."""

    checkpoint: Checkpoint
    """The checkpoint that was loaded."""
    step: int
    """The number of finished steps from which training continues."""
    extras: dict[Any, Any] = field(repr=False)
    """The saved entries that no registered object took."""
    skipped: list[Checkpoint]
    """The damaged checkpoints that were skipped, newest first."""
    missing: list[str]
    """The paths of what was not restored, because the checkpoint lacks it or has another shape for it."""
    unexpected: list[str]
    """The paths of what was saved, but has no place in the registered objects."""


class Pending:
    """A save that may still be running in the background.

    Example:
        with tensorkeep.Checkpointer(store, "demo", state={"model": model}) as ckpt:
            pending = ckpt.save(1)
            assert pending.result().step == 1 and pending.done()
    """

    def __init__(self, save: _engine.Pending | None) -> None:
        self._save = save

    def __repr__(self) -> str:
        return f"Pending(done={self.done()})"

    def done(self) -> bool:
        """Returns whether the save has ended, with or without success."""
        return self._save is None or self._save.done()

    def result(self, timeout: float | None = None) -> Checkpoint:
        """Waits until the checkpoint is durable, and returns its record.

        It raises the save's error if that failed, and `TimeoutError` after `timeout` seconds. With `enabled=False`
        there is no checkpoint, and it returns `None`.
        """
        if self._save is None:
            return None  # type: ignore[return-value]  # An optional type would burden every ordinary caller.
        fields = json.loads(self._save.result(timeout))
        if fields is None:
            raise TimeoutError(f"the save is still running after {timeout} s\nhint: call result() again to wait")
        return checkpoint_from(fields)


def checkpoint_from(fields: dict[str, Any]) -> Checkpoint:
    fields["metrics"] = {name: float(value) for name, value in fields["metrics"].items()}
    return Checkpoint(**_with_times(fields, "created"))


def version_from(fields: dict[str, Any]) -> ModelVersion:
    fields["checkpoint"] = checkpoint_from(fields["checkpoint"])
    return ModelVersion(**_with_times(fields, "created"))


def run_from(fields: dict[str, Any]) -> Run:
    parts: dict[str, Any] = {name: [checkpoint_from(one) for one in fields[name]] for name in ("inputs", "outputs")}
    parts["attempts"] = [Attempt(**_with_times(one, "started", "ended")) for one in fields["attempts"]]
    return Run(**_with_times(fields, "created", "updated") | parts)


def report_from(fields: dict[str, Any]) -> Report:
    fields["damaged"] = [checkpoint_from(one) for one in fields["damaged"]]
    return Report(**fields)


def repaired_from(fields: dict[str, Any]) -> Repaired:
    for name in ("healed", "recovered", "pinned", "damaged"):
        fields[name] = [checkpoint_from(one) for one in fields[name]]
    return Repaired(**fields)


def _with_times(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return fields | {name: fields[name] and datetime.fromisoformat(fields[name]) for name in names}
