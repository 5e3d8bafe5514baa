"""What happens around the trainer's own saving and loading. Rank 0 uses the store, and tells the others."""

import contextlib
import dataclasses
import functools
import importlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from ... import internal
from ..._engine import Reader
from ...errors import NotFound, TensorkeepError, Unsupported
from ...keep import Keep
from ...records import Checkpoint, Pending
from ...store import Store
from .._pointer import Pointer
from .._saver import EVERYTHING, Saver, exactly, log
from . import _capture
from ._base import base_of
from ._directories import NOTE, POINTER, Directories, read_pointer, step_of, surplus

_STATE_FILE = "trainer_state.json"


class Session:
    def __init__(self, saver: Saver, keep: Keep | Literal["all"] | None) -> None:
        self._saver, self._given = saver, keep
        self._keep = keep
        """The rules that take the place of the trainer's own rotation."""
        self._last_saved: Checkpoint | None = None
        self._pending: Pending | None = None
        self._resumed_files: Path | None = None
        self._is_training = self._has_reserved = False
        self.staging: str | None = None
        """Where the trainer writes while it saves."""

    @contextlib.contextmanager
    def training(self, trainer: Any, source: Any) -> Iterator[str | None]:
        """Gives the directory of real files to resume from."""
        self._is_training, self._has_reserved, self._last_saved = True, False, None
        try:
            yield _from_first_rank(trainer, lambda: self._prepare(trainer, source))
        except BaseException as error:
            try:
                self._settle(trainer, wait=True)
            except (TensorkeepError, OSError) as failure:
                log.error("a background save failed: %s", failure)
            finally:
                self._end(trainer, error)
            raise
        trainer.accelerator.wait_for_everyone()
        self._end(trainer, None)

    def step_ended(self, trainer: Any) -> None:
        self._settle(trainer, wait=False)
        if not self._has_reserved and trainer.args.process_index == 0 and trainer.args.save_strategy != "no":
            self._has_reserved = True
            is_adapter = hasattr(trainer.model, "peft_config")
            self._saver.reserve([] if is_adapter else [trainer.model], [trainer.optimizer])

    @contextlib.contextmanager
    def saving(self, trainer: Any, copy: bool) -> Iterator[None]:
        """The trainer saves as ever, but into a scratch directory, where it finds nothing to rotate out."""
        self._settle(trainer, wait=True)
        scratch, state = self._directories(trainer).make_scratch(), trainer.state
        staged, best = scratch / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        self.staging = str(scratch)
        try:
            with _capture.tensor_files(staged, copy) as tensors, _capture.without_tokens(trainer.args):
                yield
            state.best_model_checkpoint = best
            # The other ranks have written only their random streams.
            own = {} if trainer.args.process_index == 0 else _capture.small_files(staged)
            others = _utils().gather_object([own]) if trainer.args.world_size > 1 else []
            best = _from_first_rank(trainer, lambda: self._save(trainer, staged, tensors, others))
        finally:
            self.staging, state.best_model_checkpoint = None, best
            shutil.rmtree(scratch, ignore_errors=True)
        if not self._is_training:
            self._settle(trainer, wait=True)
            self._saver.close()

    @contextlib.contextmanager
    def finishing(self, trainer: Any) -> Iterator[None]:
        """With `save_total_limit=1`, the trainer now deletes every directory but the best."""
        self._settle(trainer, wait=True)
        before = self._directories(trainer).own() if trainer.args.process_index == 0 else {}
        yield
        for directory, pointer in before.items():
            is_gone = pointer.id and not directory.exists() and self._keep is None
            for checkpoint in self._saver.checkpoints() if is_gone else ():
                if checkpoint.id == pointer.id:
                    self._saver.drop(checkpoint.id)

    @contextlib.contextmanager
    def best_as_files(self, trainer: Any) -> Iterator[None]:
        best = trainer.state.best_model_checkpoint

        def export() -> str:
            self._settle(trainer, wait=True)
            # Another run may have written over the directory since.
            if checkpoint := self._in_run(step_of(best)):
                return str(self._export(trainer, self._saver.store, checkpoint, to_train=False))
            if not (pointer := read_pointer(Path(best))):
                return str(best)
            store = self._saver.store_of(pointer)
            return str(self._export(trainer, store, exactly(pointer, store, best)[1], to_train=False))

        trainer.state.best_model_checkpoint = _from_first_rank(trainer, export)
        try:
            yield
        finally:
            trainer.state.best_model_checkpoint = best

    def _directories(self, trainer: Any) -> Directories:
        return Directories(self._saver, trainer.args.output_dir)

    def _in_run(self, step: int | None) -> Checkpoint | None:
        """The newest checkpoint at that step, if this training descends from the run's checkpoints."""
        known = self._saver.checkpoints() if step is not None and self._saver.fallback == "run" else []
        return next((one for one in known if one.step == step), None)

    def _save(self, trainer: Any, staged: Path, tensors: dict[str, Any], others: list[dict[str, bytes]]) -> str | None:
        """Returns the path of the best checkpoint."""
        state, directories = trainer.state, self._directories(trainer)
        step, best_step = state.global_step, state.best_global_step
        # A directory of that name is not enough, since it may be another run's and the best step unsaved.
        earlier = state.best_model_checkpoint
        has_moved = step_of(earlier) == best_step and earlier and not os.path.exists(earlier)
        is_there = (has_moved or self._in_run(best_step)) and directories.of_step(best_step).exists()
        if best_step and (best_step == step or is_there):
            state.best_model_checkpoint = os.path.join(trainer.args.output_dir, f"checkpoint-{best_step}")
        state.save_to_json(str(staged / _STATE_FILE))
        small = {name: data for files in others for name, data in files.items()} | _capture.small_files(staged)
        name = "best" if best_step == step else None
        metrics = _metrics(trainer, self._saver.keep)
        pointer, self._pending = self._saver.save(_capture.entries(tensors, small), step, name, metrics)
        if directories.of_step(step).exists():
            self._pending.result()
        directories.publish(staged, pointer)
        # After running out of memory, `auto_find_batch_size` reads them again.
        if self._resumed_files and not trainer.args.auto_find_batch_size:
            shutil.rmtree(self._resumed_files, ignore_errors=True)
        self._settle(trainer, wait=False)
        best: str | None = state.best_model_checkpoint
        return best

    def _settle(self, trainer: Any, wait: bool) -> None:
        """Rotates once the last save is durable, or raises why it is not."""
        pending, saver = self._pending, self._saver
        if not pending or not (wait or pending.done()):
            return
        try:
            saved = pending.result()
        except (TensorkeepError, MemoryError):
            self._pending = None
            raise
        self._pending = None
        saver.saved(saved)
        before, self._last_saved = self._last_saved, saved
        if self._keep is None:
            limit = max(trainer.args.save_total_limit or 0, 0)
            for checkpoint in surplus(saver.checkpoints(), limit, step_of(trainer.state.best_model_checkpoint)):
                saver.drop(checkpoint.id)
        elif before and before.step == saved.step and before in saver.checkpoints():
            # The trainer may save its last step twice.
            saver.drop(before.id)
        self._directories(trainer).sweep()

    def _end(self, trainer: Any, error: BaseException | None) -> None:
        self._is_training, self._resumed_files = False, None
        if trainer.args.process_index == 0:
            self._directories(trainer).clear_scratch()
            self._saver.close(error)

    def _prepare(self, trainer: Any, source: Any) -> str | None:
        directories = self._directories(trainer)
        directories.clear_scratch()
        resumes = bool(source) and not (source is True and self._saver.must_restart)
        self._keep = self._given or (self._inherited(trainer.args) if resumes else None)
        self._saver.keep = self._keep or _keep_for(trainer.args)
        self._saver.report(trainer.args.to_dict())
        files = None if not resumes else self._latest(trainer) if source is True else self._named(trainer, source)
        # A checkpoint that training resumes from knows its own base.
        is_from_store = files and files.is_relative_to(directories.scratch)
        self._saver.parents[:] = [] if is_from_store else base_of(trainer.model, self._saver)
        if resumes and self._saver.fallback == "run":
            directories.sweep()
            directories.complete()
        if is_from_store:
            self._resumed_files = files
        return str(files) if files else None

    def _inherited(self, settings: Any) -> Keep | None:
        """The trainer's rules with the run's earlier `best`, if they would not keep that by themselves."""
        own, earlier = _keep_for(settings), self._saver.best_rule()
        if not earlier or dataclasses.replace(earlier, last=own.last) == own:
            return None
        if own.by and (earlier.by, earlier.mode) != (own.by, own.mode):
            log.warning(
                "run %r kept its best by %s (%s), and the trainer ranks by %s (%s), so the former may be dropped\n"
                "hint: pass the same keep as before, or pin what should stay",
                *(self._saver.run, earlier.by, earlier.mode, own.by, own.mode),
            )
            return None
        return dataclasses.replace(earlier, last=own.last)

    def _latest(self, trainer: Any) -> Path | None:
        saver, directories = self._saver, self._directories(trainer)
        if files := saver.resume_latest(lambda reader: self._write_out(trainer, saver.store, reader)):
            return files
        directories.sweep()
        last, passed = None, ""
        for directory in directories.all():
            pointer = read_pointer(directory)
            if not (pointer and (whose := saver.stranger(pointer))):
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
        return self._named(trainer, last) if last else None

    def _named(self, trainer: Any, source: Any) -> Path | None:
        saver = self._saver
        if isinstance(source, str | os.PathLike) and os.path.exists(source):
            if pointer := read_pointer(Path(source)):
                saver.fetch_for(pointer)
                if self._is_overtaken(trainer, Path(source), pointer):
                    return self._latest(trainer)
                self._warn_if_only_last(trainer, Path(source), pointer)
                return saver.resume(pointer, Path(source), lambda store, one: self._export(trainer, store, one, True))
            saver.came_from_elsewhere()
            return Path(source)
        ref = os.fspath(source) if isinstance(source, os.PathLike) else source
        saver.fetch(ref)
        try:
            checkpoint = saver.store.get(ref)
        except (NotFound, ValueError) as error:
            raise NotFound(f"{source} is neither a directory nor a checkpoint: {error}") from None
        return self._export(trainer, saver.store, checkpoint, to_train=True)

    def _is_overtaken(self, trainer: Any, directory: Path, pointer: Pointer) -> bool:
        """A kill may come after a save has dropped the last directory's checkpoint, and before its own appears."""
        saver = self._saver
        if not (saver.owns(pointer) and pointer.id and self._directories(trainer).is_last(directory)):
            return False
        newer = [one for one in saver.checkpoints()[:1] if (one.step or 0) > (pointer.step or 0)]
        if not newer or saver.store.get(pointer.id).held:
            return False
        log.warning("resuming from %r instead of %s, whose checkpoint it has replaced", newer[0], directory)
        return True

    def _warn_if_only_last(self, trainer: Any, directory: Path, pointer: Pointer) -> None:
        """Many scripts pass what `get_last_checkpoint` finds, which goes by the highest number alone."""
        saver = self._saver
        if not self._directories(trainer).is_last(directory):
            return
        whose = saver.stranger(pointer) or (saver.went_back_from(pointer) and "that the run was rewound from")
        if whose:
            log.warning(
                "run %r resumes from %s, which is a checkpoint %s\n"
                "hint: if get_last_checkpoint chose it, pass resume_from_checkpoint=True instead",
                *(saver.run, directory, whose),
            )

    def _export(self, trainer: Any, store: Store, checkpoint: Checkpoint, to_train: bool) -> Path:
        write_out = functools.partial(self._write_out, trainer, store)
        return self._saver.read(store, checkpoint, write_out, to_train=to_train)

    def _write_out(self, trainer: Any, store: Store, reader: Reader) -> Path:
        """Every byte is checked before the trainer loads any, and it loads them in its own way."""
        directories, checkpoint = self._directories(trainer), store.get(str(reader.checkpoint_id()))
        directory = directories.of_step(checkpoint.step)
        files = directories.scratch / os.urandom(8).hex() / directory.name
        try:
            internal.write_out(store, checkpoint, files)
        except ValueError as error:
            hint = "use a run of its own for the Trainer"
            raise Unsupported(f"{checkpoint!r} was not saved by a Trainer\nhint: {hint}") from error
        # Callbacks and subclasses may have added files of their own since the save.
        if (pointer := directories.own().get(directory)) and pointer.id in (None, checkpoint.id):
            for added in directory.iterdir():
                if added.name not in (POINTER, NOTE) and not (files / added.name).exists():
                    (files / added.name).symlink_to(added)
        return files


def _utils() -> Any:
    return importlib.import_module("accelerate.utils")


class _Channel:
    """Takes rank 0's message to the trainer's other processes."""

    def __init__(self, trainer: Any) -> None:
        self.rank: int = trainer.args.process_index

    def broadcast(self, message: bytes) -> bytes:
        return bytes(_utils().broadcast_object_list([message])[0])

    def abort(self) -> None:
        """The group is the trainer's, and ends with its process."""


def _from_first_rank(trainer: Any, work: Callable[[], str | None]) -> str | None:
    """Rank 0 does the work. If that fails, the others fail too, rather than wait for it."""
    return work() if trainer.args.world_size == 1 else internal.from_leader(_Channel(trainer), work)


def _ranked_by(settings: Any) -> str | None:
    metric: str | None = settings.metric_for_best_model
    return metric and "eval_" + metric.removeprefix("eval_")


def _keep_for(settings: Any) -> Keep:
    """This gives the run its `@best`, and thins out a mirror. `_settle` applies the trainer's stricter rule."""
    last, by = max(settings.save_total_limit or 0, 0) or EVERYTHING, _ranked_by(settings)
    return Keep(last, best=1, by=by, mode="max" if settings.greater_is_better else "min") if by else Keep(last)


def _metrics(trainer: Any, keep: Keep | Literal["all"]) -> dict[str, float]:
    wanted = "loss", "eval_loss", _ranked_by(trainer.args), keep.by if isinstance(keep, Keep) else None
    state = trainer.state
    now = (entry for entry in state.log_history if entry.get("step") == state.global_step)
    return {name: value for entry in now for name, value in entry.items() if name in wanted}
