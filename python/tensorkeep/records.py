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
    """The record of a checkpoint, as it was when asked for. Two records of one checkpoint are equal."""

    id: str
    run: str
    step: int | None
    name: str | None
    kind: Literal["state", "files"]
    created: datetime
    metrics: dict[str, float]
    parents: list[str]
    """The ids of the checkpoints that it was made from."""
    framework: str | None
    path: str | None
    """Where its files came from: a path, or a URL without login and query."""
    digest: str | None
    """Identifies its files by their content. For one file it is its BLAKE3."""
    tags: list[str]
    config: dict[str, Any]
    labels: dict[str, int]
    size: int
    """The raw bytes of its tensors or files."""
    added: int
    """The bytes that saving it added to the store."""
    held: bool
    """Whether its content is present."""
    note: str | None
    pinned: bool
    versions: list[str]
    """The versions of models that point at it and are not archived, such as `"chat:3"`."""
    damaged: bool
    """Whether the last restore or `verify` that read it found damage."""
    has_nan: bool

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
    """A numbered version of a model, as it was when asked for. Two records of one version are equal.

    It serves as a ref, and so does its `str`, such as `chat:3`.
    """

    model: str
    version: int
    status: Literal["registered", "published", "archived"] = field(compare=False)
    aliases: list[str] = field(compare=False)
    created: datetime = field(compare=False, repr=False)
    """When it was registered."""
    checkpoint: Checkpoint

    def __str__(self) -> str:
        return f"{self.model}:{self.version}"

    def _cells(self) -> dict[str, object]:
        return {"version": str(self), "aliases": self.aliases, "status": self.status} | self.checkpoint._cells()


@dataclass(frozen=True)
class Attempt:
    """One start of a run."""

    id: str
    status: Status
    started: datetime
    ended: datetime | None
    command: list[str]
    host: str
    git_commit: str | None
    versions: dict[str, str]
    git_dirty: bool | None = None
    """Whether files that git tracks had uncommitted changes, if that is known."""


@dataclass(frozen=True)
class Run(Row):
    """A named line of work, as it was when asked for."""

    name: str
    status: Status
    """A process that was killed outright leaves this at `"running"`, and `alive` tells."""
    created: datetime = field(repr=False)
    updated: datetime = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    labels: dict[str, int] = field(repr=False)
    tags: list[str]
    attempts: list[Attempt] = field(repr=False)
    inputs: list[Checkpoint] = field(repr=False)
    """The checkpoints of other runs that it was made from, oldest first."""
    outputs: list[Checkpoint] = field(repr=False)
    """Its held checkpoints, and the saves that were tracked with `copy=False`, oldest first."""
    alive: bool = field(default=False, repr=False)
    """Whether a process is working on it. A death on another machine shows within two minutes."""
    note: str | None = field(default=None, repr=False)

    def _cells(self) -> dict[str, object]:
        status = "lost" if self.status == "running" and not self.alive else self.status
        own = {"run": self.name, "status": status, "updated": self.updated, "checkpoints": len(self.outputs)}
        return own | {"step": self.outputs[-1].step if self.outputs else None, "tags": self.tags}


@dataclass(frozen=True)
class Report:
    """What `Store.verify` found."""

    ok: bool
    checked: int
    damaged: list[Checkpoint]
    tensors: dict[str, list[str]]
    """By the id of a damaged checkpoint, the paths of its tensors or files that cannot be read."""
    problems: list[str]
    notes: list[str]
    """Damage that costs nothing, since no checkpoint needs those bytes."""


@dataclass(frozen=True)
class Repaired:
    """What `Store.repair` did, or in a dry run would do."""

    ok: bool
    """Whether every held checkpoint can be read afterwards."""
    fixed: list[str]
    lost: list[str]
    healed: list[Checkpoint]
    recovered: list[Checkpoint]
    """Content that no log entry named. It is in a new run such as `recovered`, unless the mirror had its record."""
    pinned: list[Checkpoint]
    """Pinned by the repair, since a lost log entry may have exempted them from `Keep`."""
    damaged: list[Checkpoint]


@dataclass(frozen=True)
class Restored:
    """What `Checkpointer.restore` did."""

    checkpoint: Checkpoint
    step: int
    extras: dict[Any, Any] = field(repr=False)
    """The saved entries that no registered object took."""
    skipped: list[Checkpoint]
    """The damaged checkpoints that were passed over, newest first."""
    missing: list[str]
    """The paths of what was not restored, being absent from the checkpoint or of another shape there."""
    unexpected: list[str]
    """The paths of what was saved, but has no place in the registered objects."""


class Pending:
    """A save that may still be in flight."""

    def __init__(self, save: _engine.Pending | None) -> None:
        self._save = save

    def __repr__(self) -> str:
        return f"Pending(done={self.done()})"

    def done(self) -> bool:
        """Whether the save has ended, well or badly."""
        return self._save is None or self._save.done()

    def result(self, timeout: float | None = None) -> Checkpoint:
        """Waits until the checkpoint is durable. With `enabled=False` there is none, and this returns `None`."""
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
