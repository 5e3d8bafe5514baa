"""Rank 0 finds the checkpoint that a `Trainer` asks for, and makes a directory of it for the trainer to load."""

import functools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from ... import internal
from ..._engine import Reader
from ...errors import Damaged, Mismatch, NotFound, Unsupported
from ...records import Checkpoint
from ...store import Store
from .._pointer import Pointer, own_entry
from .._saver import Saver, log
from . import _sharded
from ._directories import NOTE, POINTER, STATE_FILE, Directories, read_pointer
from ._placeholders import Placeholders, can_serve


class Sources:
    def __init__(self, saver: Saver, trainer: Any, placeholders: Placeholders) -> None:
        self._saver, self._trainer, self._placeholders = saver, trainer, placeholders
        self._directories = Directories(saver, trainer.args.output_dir)
        self.own: dict[str, Any] = {}
        """The own entry of the checkpoint that was written out last."""

    def latest(self, in_run_only: bool = False) -> Path | None:
        """With `in_run_only`, the directories in `output_dir` may be of another experiment, and are left."""
        saver, directories = self._saver, self._directories
        if files := saver.resume_latest(lambda reader: self._write_out(saver.store, True, reader)):
            return files
        directories.sweep()
        if in_run_only:
            if others := list(filter(self._is_of_another_job, directories.all())):
                log.warning(
                    "training starts from the beginning, and its saves may replace %s and the directories beside it\n"
                    "hint: to go on from there, pass it as resume_from_checkpoint; to keep it, use another output_dir",
                    others[0],
                )
            return None
        last, passed = None, ""
        for directory in directories.all():
            pointer = read_pointer(directory)
            if not (pointer and (whose := saver.stranger(pointer))) or self._is_earlier_trainer(pointer):
                last = directory
                break
            passed = passed or (
                f"; {directory} is a checkpoint {whose}\nhint: to go on from that, give its path as "
                "resume_from_checkpoint; otherwise use an output_dir for each run, since saves replace its directories"
            )
            # Stock directories further back are from before the restart too.
            if saver.owns(pointer):
                break
        if passed or not last:
            start = last or "the beginning"
            log.warning("training starts from %s: run %r has no checkpoint to resume from%s", start, saver.run, passed)
        return self.named(last) if last else None

    def named(self, source: Any) -> Path | None:
        saver = self._saver
        if isinstance(source, str | os.PathLike) and os.path.exists(source):
            if pointer := read_pointer(Path(source)):
                saver.fetch_for(pointer)
                if self._is_overtaken(Path(source), pointer):
                    return self.latest()
                self._warn_if_only_last(Path(source), pointer)
                return saver.resume(pointer, Path(source), lambda store, one: self.export(store, one, True))
            saver.came_from_elsewhere()
            return Path(source)
        ref = os.fspath(source) if isinstance(source, os.PathLike) else source
        saver.fetch(ref)
        try:
            checkpoint = saver.store.get(ref)
        except (NotFound, ValueError) as error:
            raise NotFound(f"{source} is neither a directory nor a checkpoint: {error}") from None
        return self.export(saver.store, checkpoint, to_train=True)

    def _is_of_another_job(self, directory: Path) -> bool:
        try:
            pointer = read_pointer(directory)
        except Damaged:
            return True
        return not pointer or bool(self._saver.stranger(pointer) and not self._is_earlier_trainer(pointer))

    def _is_earlier_trainer(self, pointer: Pointer) -> bool:
        """A launched script may train in stages, each of which resumes from the one before."""
        return pointer.run in self._saver.earlier_runs

    def _is_overtaken(self, directory: Path, pointer: Pointer) -> bool:
        """A kill may come after a save has dropped the last directory's checkpoint, and before its own appears."""
        saver = self._saver
        if not (saver.owns(pointer) and pointer.id and self._directories.is_last(directory)):
            return False
        newer = [one for one in saver.checkpoints()[:1] if (one.step or 0) > (pointer.step or 0)]
        if not newer or saver.store.get(pointer.id).held:
            return False
        log.warning("resuming from %r instead of %s, whose checkpoint it has replaced", newer[0], directory)
        return True

    def _warn_if_only_last(self, directory: Path, pointer: Pointer) -> None:
        """Many scripts pass what `get_last_checkpoint` finds, which goes by the highest number alone."""
        saver = self._saver
        if not self._directories.is_last(directory):
            return
        whose = saver.stranger(pointer) or (saver.went_back_from(pointer) and "that the run was rewound from")
        if whose and not self._is_earlier_trainer(pointer):
            log.warning(
                "run %r resumes from %s, which is a checkpoint %s\n"
                "hint: if get_last_checkpoint chose it, pass resume_from_checkpoint=True instead",
                *(saver.run, directory, whose),
            )

    def export(self, store: Store, checkpoint: Checkpoint, to_train: bool) -> Path:
        write_out = functools.partial(self._write_out, store, to_train)
        return self._saver.read(store, checkpoint, write_out, to_train=to_train)

    def _write_out(self, store: Store, to_train: bool, reader: Reader) -> Path:
        """Every byte is checked before the trainer loads any, and it loads them in its own way."""
        checkpoint, is_sharded = store.get(str(reader.checkpoint_id())), bool(_sharded.kind_of(self._trainer))
        directory = self._directories.of_step(checkpoint.step)
        files = self._directories.scratch / os.urandom(8).hex() / directory.name
        folder = internal.folder(store, checkpoint.id, weights_only=False)
        if folder is None or (checkpoint.kind == "state" and STATE_FILE not in folder.names()):
            raise Unsupported(f"{checkpoint!r} was not saved by a Trainer\nhint: use a run of its own for the Trainer")
        if to_train and checkpoint.kind == "state":
            _check_ranks(self._trainer, checkpoint, reader, folder.names())
        if checkpoint.kind == "state" and (is_sharded or can_serve(self._trainer)):
            names = self._placeholders.write(store, checkpoint, folder, files)
            needed = [name for name in names if to_train or name != "optimizer.pt"]
            self._placeholders.read_ahead(folder, files, [] if is_sharded else needed)
        else:
            internal.write_out(store, checkpoint, files)
        self._link_added(checkpoint, files)
        self.own = own_entry(reader) if checkpoint.kind == "state" else {}
        return files

    def write_in_full(self, files: Path) -> None:
        """Replaces the placeholders, for ranks that cannot read the store."""
        if pointer := read_pointer(files):
            store = self._saver.store_of(pointer)
            checkpoint = store.get(pointer.id or "")
            shutil.rmtree(files)
            self._placeholders.forget()
            internal.write_out(store, checkpoint, files)
            self._link_added(checkpoint, files)

    def _link_added(self, checkpoint: Checkpoint, files: Path) -> None:
        """Callbacks and subclasses may have added files of their own since the save."""
        directory = self._directories.of_step(checkpoint.step)
        if (pointer := self._directories.own().get(directory)) and pointer.id in (None, checkpoint.id):
            for added in directory.iterdir():
                if added.name not in (POINTER, NOTE) and not (files / added.name).exists():
                    (files / added.name).symlink_to(added)


def _check_ranks(trainer: Any, checkpoint: Checkpoint, reader: Reader, files: list[str]) -> None:
    """Without its optimizer's file, the trainer would go on with a new one, and say nothing."""
    kind, ranks = own_entry(reader).get("sharded"), trainer.args.world_size
    if kind in ("FSDP1", "DeepSpeed") and (kind, reader.ranks()) != (_sharded.kind_of(trainer), ranks):
        raise Mismatch(
            f"{checkpoint!r} was saved under {kind}, whose optimizer fits only {kind} on {reader.ranks()} ranks\n"
            "hint: start the job as before; or export the weights, and begin a new run from them"
        )
    before = sum(bool(re.fullmatch(r"rng_state(_\d+)?\.pth", name)) for name in files)
    if before not in (0, ranks):
        log.warning(
            "%r was saved by %d ranks and is resumed by %d, so the batches and random numbers will differ",
            *(checkpoint, before, ranks),
        )
