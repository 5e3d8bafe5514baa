"""The `checkpoint-N` directories. Each has the trainer's small files, and a pointer in place of the tensors."""

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from ... import internal
from ...errors import Damaged, NotFound
from ...records import Checkpoint
from .._pointer import Pointer, sync_directory, write_whole
from .._saver import Saver

POINTER = "tensorkeep-pointer.json"
NOTE = "WHERE_ARE_THE_WEIGHTS.txt"
SCRATCH = ".tensorkeep-scratch"
STATE_FILE = "trainer_state.json"


def is_pointer(path: str) -> bool:
    return SCRATCH in Path(path).parts or os.path.isfile(os.path.join(path, POINTER))


def read_pointer(directory: Path) -> Pointer | None:
    path = directory / POINTER
    return Pointer.from_json(path.read_bytes(), path) if path.is_file() else None


def pointer_files(pointer: Pointer, directory: Path | None) -> dict[str, bytes]:
    """The pointer, and a note for whoever finds no weights beside it."""
    ref = pointer.id or f"{pointer.run}@{pointer.step}"
    command = f"tensorkeep --store {shlex.quote(pointer.store)}"
    note = (
        "The weights of this checkpoint are in a tensorkeep store. This writes the whole folder:\n\n"
        f"    {command} export -- {shlex.quote(ref)} DIRECTORY\n\n"
        "This prints the path of a folder to serve the model from:\n\n"
        f"    {command} path -- {shlex.quote(ref)}\n\n"
        "In Python, from_pretrained reads this folder as it is after:\n\n"
        "    import tensorkeep.integrations.transformers\n"
    )
    return {NOTE: note.encode(errors="surrogateescape"), POINTER: pointer.to_json(directory).encode()}


def step_of(directory: str | os.PathLike[str] | None) -> int | None:
    match = re.fullmatch(r"checkpoint-(\d+)", Path(directory or "").name)
    return int(match[1]) if match else None


class Directories:
    def __init__(self, saver: Saver, output: str) -> None:
        self._saver, self.output = saver, Path(output).absolute()
        self.scratch = self.output / SCRATCH

    def of_step(self, step: int | None) -> Path:
        return self.output / f"checkpoint-{step}"

    def make_scratch(self) -> Path:
        self.scratch.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def all(self) -> list[Path]:
        """The highest step first."""
        found = (one for one in self.output.glob("checkpoint-*") if step_of(one) is not None and one.is_dir())
        return sorted(found, key=lambda one: step_of(one) or 0, reverse=True)

    def is_last(self, directory: Path) -> bool:
        return [one.resolve() for one in self.all()[:1]] == [directory.resolve()]

    def own(self) -> dict[Path, Pointer]:
        found: dict[Path, Pointer] = {}
        for directory in self.all():
            with contextlib.suppress(Damaged):
                pointer = read_pointer(directory)
                found |= {directory: pointer} if pointer and self._saver.owns(pointer) else {}
        return found

    def publish(self, staged: Path, step: int | None) -> None:
        """The directory appears whole, so that the trainer never takes a part of one for its last checkpoint."""
        self.remove(self.of_step(step))
        staged.rename(self.of_step(step))

    def remove(self, directory: Path) -> None:
        if directory.exists():
            aside = self.make_scratch()
            directory.rename(aside / "removed")
            shutil.rmtree(aside, ignore_errors=True)

    def sweep(self) -> None:
        """Makes each directory say how its save ended, and removes those whose checkpoint was lost or dropped."""
        held = {checkpoint.id for checkpoint in self._saver.checkpoints()}
        own = self.own()
        if own:
            # A new directory must outlast a power cut before an old one goes.
            sync_directory(self.output)
        for directory, pointer in own.items():
            if pointer.id in held:
                continue
            try:
                checkpoint = pointer.find(self._saver.store)
            except (Damaged, NotFound):
                continue  # Resuming from it has to say so.
            if not (checkpoint and checkpoint.held):
                self.remove(directory)
            elif not pointer.id:
                write_pointer(directory, dataclasses.replace(pointer, id=checkpoint.id), directory)

    def complete(self) -> None:
        """The output directory may be new, as on another machine. The trainer looks there for its best checkpoint."""
        saver = self._saver
        for checkpoint in (one for one in saver.checkpoints() if not self.of_step(one.step).exists()):
            staged = self.make_scratch() / "checkpoint"
            staged.mkdir()
            # Loading from a damaged checkpoint says so.
            with contextlib.suppress(Damaged, NotFound):
                if folder := internal.folder(saver.store, checkpoint.id, weights_only=False):
                    folder.write_without_weights(staged)
            pointer = Pointer(saver.store.location, saver.run, checkpoint.step, id=checkpoint.id)
            write_pointer(staged, pointer, self.of_step(checkpoint.step))
            self.publish(staged, checkpoint.step)


def write_pointer(into: Path, pointer: Pointer, directory: Path) -> None:
    files = pointer_files(pointer, directory)
    # Nothing depends on the note, so it is not worth a sync.
    (into / NOTE).write_bytes(files[NOTE])
    write_whole(into / POINTER, files[POINTER])


def surplus(checkpoints: list[Checkpoint], limit: int | None, best_step: int | None) -> list[Checkpoint]:
    """Of a run's checkpoints, newest first, those that the trainer would have overwritten or rotated out."""
    by_step = {one.step: one for one in reversed(checkpoints)}
    distinct = [one for one in checkpoints if by_step[one.step] == one]
    protected = {*distinct[:1], *(one for one in distinct if one.step == best_step)}
    others = sorted((one for one in distinct if one not in protected), key=lambda one: one.damaged)
    kept = {*protected, *(others[: max(limit - len(protected), 0)] if limit else others)}
    return [one for one in checkpoints if one not in kept]
