"""What a trainer finds where it expects a checkpoint: a small file that names one in a store."""

import dataclasses
import errno
import json
import os
import secrets
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from .. import internal
from .._engine import Reader
from ..errors import Damaged, NotFound, TensorkeepError, Unsupported
from ..records import Checkpoint, Pending
from ..state.decode import Decoder
from ..state.nodes import plain
from ..store import Store

VERSION = 1
OWN_ENTRY = "tensorkeep"
"""The entry of a checkpoint that holds its pointer's token."""
_PLAIN_NOTES = ("loss", "training", "finished", "sharded")

in_flight: "weakref.WeakValueDictionary[str, Pending]" = weakref.WeakValueDictionary()
"""The saves of this process, by token."""


@dataclass(frozen=True)
class Pointer:
    """It is written as a save begins, when the checkpoint has no id yet, and again once that is durable."""

    store: str
    run: str
    step: int | None
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    id: str | None = None
    first: bool = False
    """Whether all that came before is the start of training."""
    relative_store: str | None = None
    """From the file's directory, so that both can be moved together."""
    before: "Pointer | None" = None
    """What the file held before, until this checkpoint is durable."""
    twins: list[str] = field(default_factory=list)
    """All files that were written for this checkpoint, from the file's directory."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The states of Lightning's `ModelCheckpoint`s, where they differ from those in the checkpoint."""

    def to_json(self, directory: Path | None) -> str:
        is_local = os.path.isabs(self.store)
        relative = os.path.relpath(self.store, directory.resolve()) if directory and is_local else None
        return json.dumps({"version": VERSION} | dataclasses.asdict(self) | {"relative_store": relative}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, path: Path | None) -> Self:
        name = path or "the pointer"
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            pointer = cls._from_fields(fields) if version == VERSION else None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(name, error) from error
        if pointer is None:
            raise Unsupported(f"{name} is of version {version!r}\nhint: upgrade tensorkeep")
        if path and pointer.relative_store:
            nearby = os.path.normpath(path.resolve().parent / pointer.relative_store)
            if os.path.isfile(os.path.join(nearby, "tensorkeep.json")):
                before = pointer.before and dataclasses.replace(pointer.before, store=nearby)
                return dataclasses.replace(pointer, store=nearby, before=before)
        return pointer

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        fields["before"] = fields["before"] and cls._from_fields(fields["before"])
        pointer = cls(**fields)
        if not all(isinstance(text, str) for text in (pointer.store, pointer.run, pointer.id or "", *pointer.twins)):
            raise TypeError("a name in it is not text")
        return pointer

    def find(self, store: Store) -> Checkpoint | None:
        """Its checkpoint's record, or `None` if the save has not finished. This process's own save is waited for."""
        if self.id:
            return store.get(self.id)
        if pending := in_flight.get(self.token):
            try:
                return pending.result()
            except TensorkeepError:
                pass  # The storage may have failed after the commit, or this is a forked process.
        unreadable = None
        for checkpoint in (one for one in store.checkpoints(self.run) if one.step == self.step):
            try:
                tree = plain(internal.reader(store, checkpoint.id).tree([f"{OWN_ENTRY}/token"]))
            except NotFound:
                continue
            except Damaged:
                unreadable = unreadable or checkpoint
                continue
            if plain(tree[OWN_ENTRY])["token"] == self.token:
                return checkpoint
        if unreadable:
            raise Damaged(f"{unreadable!r} is damaged\nhint: `tensorkeep verify` lists the intact checkpoints")
        return None


def own_entry(reader: Reader) -> dict[str, Any]:
    """What an integration has noted in a checkpoint. It is empty if none saved it."""
    try:
        node = plain(reader.tree([OWN_ENTRY]))[OWN_ENTRY]
    except NotFound:
        return {}
    decoder = Decoder(reader, "cpu", allow_pickle=False)
    builds = {name: decoder.plan(value, name) for name, value in plain(node).items() if name in _PLAIN_NOTES}
    decoder.read()
    return {name: build() for name, build in builds.items()}


def damaged(file: object, cause: Exception) -> Damaged:
    return Damaged(f'{file} is damaged: {cause}\nhint: name the checkpoint by a ref instead, such as "RUN@latest"')


def write_whole(path: Path, data: bytes) -> None:
    """The file has its old or its new bytes at any instant, and the new ones are durable on return."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    if os.name == "nt":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
