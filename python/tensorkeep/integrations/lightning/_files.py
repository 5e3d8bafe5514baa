"""The files at Lightning's paths. A checkpoint stays in the store as long as one of its files does."""

import dataclasses
import io
import os
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import Damaged, TensorkeepError
from ...records import Pending
from .._pointer import Pointer, damaged, write_whole
from .._saver import Saver

# A torch file, so that `torch.load` calls `load_pointer`, or else names it as what it does not allow.
_PICKLE = "tensorkeep-pointer/data.pkl"
_CALL, _END = b"\x80\x02ctensorkeep.integrations.lightning\nload_pointer\nX", b"\x85R."
_FIRST_NAME_AT = 30

TO_RESUME = "resume"
"""The name of a checkpoint that has no file. It stays until there is a newer one to resume from."""


def is_pointer(path: str | Path) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(_FIRST_NAME_AT + len(_PICKLE))[_FIRST_NAME_AT:] == _PICKLE.encode()


def read_pointer(path: Path) -> Pointer | None:
    if not is_pointer(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            text = archive.read(_PICKLE)[len(_CALL) + 4 :].removesuffix(_END)
    except (zipfile.BadZipFile, KeyError) as error:
        raise damaged(path, error) from error
    return Pointer.from_json(text, path)


def write_pointer(path: Path, pointer: Pointer) -> None:
    text, buffer = pointer.to_json(path.parent).encode(), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_PICKLE, _CALL + len(text).to_bytes(4, "little") + text + _END)
        archive.writestr("tensorkeep-pointer/version", "3\n")
    write_whole(path, buffer.getvalue())


@dataclass
class Save:
    pointer: Pointer
    pending: Pending
    can_resume: bool
    is_exact: bool = False
    files: dict[Path, Pointer] = field(default_factory=dict)
    doomed: list[Path] = field(default_factory=list)
    """What Lightning has removed since. It goes once this save is durable."""


class Files:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._unsettled: Save | None = None

    @property
    def is_saving(self) -> bool:
        return self._unsettled is not None and not self._unsettled.pending.done()

    def begin(self, save: Save) -> None:
        self._unsettled = save

    def add(self, save: Save, path: Path, callbacks: dict[str, Any]) -> None:
        """Puts a file for `save` at `path`. What was there stays within reach until the save is durable."""
        self._unsettled = save
        path.parent.mkdir(parents=True, exist_ok=True)
        before = self.own_pointer(path)
        if before:
            before = self._recover(path, before)
        elif path.is_file() and not path.is_symlink():
            save.pending.result()
        save.files[path] = dataclasses.replace(save.pointer, before=before, callbacks=callbacks)
        save.doomed = [one for one in save.doomed if one != path]
        # The new file comes last, so that each file knows of all that exist.
        for one, pointer in save.files.items():
            twins = [os.path.relpath(twin, one.parent) for twin in save.files]
            save.files[one] = dataclasses.replace(pointer, twins=twins)
            write_pointer(one, save.files[one])

    def remove(self, path: Path) -> None:
        if self._unsettled:
            self._unsettled.doomed.append(path)
            return
        pointer = self.own_pointer(path)
        pointer = pointer and self._recover(path, pointer)
        path.unlink(missing_ok=True)
        self._release(path, pointer)

    def settle(self, wait: bool) -> None:
        """Does what had to wait for the last save, or raises why that failed. After a failure nothing is removed."""
        save = self._unsettled
        if not save or not (wait or save.pending.done()):
            return
        try:
            checkpoint = save.pending.result()
        except (TensorkeepError, MemoryError):
            self._unsettled = None
            raise
        self._unsettled = None
        self._saver.saved(checkpoint, save.can_resume)
        replaced = {path: pointer.before for path, pointer in save.files.items()}
        for path, pointer in save.files.items():
            save.files[path] = dataclasses.replace(pointer, id=checkpoint.id, before=None)
            # The script may have moved it since.
            if (found := self.own_pointer(path)) and found.token == pointer.token:
                write_pointer(path, save.files[path])
        for path, before in replaced.items():
            self._release(path, before)
        for path in save.doomed:
            self.remove(path)
        save.doomed = []
        for older in self._saver.checkpoints() if save.is_exact else ():
            if older.name == TO_RESUME and older != checkpoint:
                self._saver.drop(older.id)

    def tidy(self, directories: Iterable[Path], resumed: Path, keeps_resumed: bool) -> None:
        """Finishes what a killed process left. The file that was resumed from stays, or `"last"` would find nothing."""
        for path in (path for directory in directories if directory.is_dir() for path in sorted(directory.iterdir())):
            pointer = self.own_pointer(path)
            if not pointer or pointer.id or self._recover(path, pointer) or (keeps_resumed and path == resumed):
                continue
            if keeps_resumed and resumed.is_symlink() and resumed.resolve() == path.resolve():
                write_pointer(resumed, pointer)
            path.unlink()

    def _recover(self, path: Path, pointer: Pointer) -> Pointer | None:
        """Makes the file say how its save ended. `None` if that was lost, and there was nothing before."""
        if pointer.id:
            return pointer
        try:
            checkpoint = pointer.find(self._saver.store)
        except Damaged:
            checkpoint = None
        now = dataclasses.replace(pointer, id=checkpoint.id, before=None) if checkpoint else pointer.before
        if now:
            write_pointer(path, now)
        if checkpoint:
            self._release(path, pointer.before)
        return now

    def _release(self, path: Path, pointer: Pointer | None) -> None:
        if pointer and pointer.id:
            twins = (self.own_pointer(path.parent / name) for name in pointer.twins)
            needed = (one.token for twin in twins if twin for one in (twin, twin.before) if one)
            # What the run saved before it began anew stays, even if a file of the same name takes its place.
            if pointer.token not in needed and not self._saver.stranger(pointer):
                self._saver.drop(pointer.id)

    def own_pointer(self, path: Path) -> Pointer | None:
        try:
            pointer = None if path.is_symlink() else read_pointer(path)
        except Damaged:
            return None
        return pointer if pointer and self._saver.owns(pointer) else None
