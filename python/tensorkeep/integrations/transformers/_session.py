"""What happens around the trainer's own saving and loading. Rank 0 uses the store, and tells the others."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from ...errors import Mismatch, Preempted, TensorkeepError
from ...keep import Keep
from ...records import Checkpoint, Pending
from .._launch import LONGEST_UNSAVED, Launch
from .._pointer import Pointer
from .._requests import Requests
from .._saver import EVERYTHING, Saver, exactly, is_adam, log
from . import _capture, _placeholders, _sharded, _support
from ._base import base_of
from ._directories import POINTER, SCRATCH, STATE_FILE, Directories, read_pointer, step_of, surplus, write_pointer
from ._loss import RunningLoss
from ._next_batch import NextBatch, warn_of_workers
from ._ranks import Channel, gather
from ._schedule import Schedule
from ._sources import Sources

_INTERIM = "interim"
"""The name of a checkpoint that the trainer did not ask for. It stays only until there is a newer one."""


@dataclasses.dataclass(frozen=True)
class Launched:
    launch: Launch
    is_finished: bool
    takes_directories: bool
    """Whether the script asked to resume from its output directory, which counts while the run has no checkpoint."""


class Session:
    def __init__(self, saver: Saver, keep: Keep | Literal["all"] | None, launched: Launched | None = None) -> None:
        self._saver, self._given, self._launched = saver, keep, launched
        self._keep = keep
        """The rules that take the place of the trainer's own rotation."""
        self._last_saved: Checkpoint | None = None
        self._pending: Pending | None = None
        self._placeholders = _placeholders.Placeholders()
        self._schedule: Schedule | None = None
        """There is one while the trainer trains."""
        self._resumed_files: Path | None = None
        self._resumed_step: int | None = None
        self._before_clean_up: dict[Path, Pointer] = {}
        self._resumed_loss: str | None = None
        self._has_reserved = self._is_unasked = False
        self.next_batch, self.loss = NextBatch(), RunningLoss()
        self.staging: str | None = None
        """Where the trainer writes while it saves."""

    @contextlib.contextmanager
    def training(self, trainer: Any, source: Any) -> Iterator[str | None]:
        """Gives the directory to resume from."""
        requests = Requests(self._saver.on_signal, LONGEST_UNSAVED if self._launched else None)
        self._schedule = Schedule(requests, saves_at_end=bool(self._launched))
        self._has_reserved, self._last_saved, self._before_clean_up = False, None, {}
        self.next_batch, self.loss = NextBatch(), RunningLoss()
        with contextlib.ExitStack() as stack:
            stack.callback(requests.close)
            stack.enter_context(self.next_batch.watched())
            stack.enter_context(self._placeholders.filled())
            if _sharded.kind_of(trainer):
                self._saver.span({})
                stack.enter_context(_sharded.deepspeed_skipping(lambda path: self.has_shards_for(trainer, path)))
            try:
                files = self._for_all_ranks(trainer, lambda: self._prepare(trainer, source))
                self._resumed_step = self._schedule.saved_step = _step_in(files)
                if files:
                    self.next_batch.load(trainer, files)
                yield files
                self._finish(trainer, files, requests)
            except BaseException as error:
                try:
                    self._settle(trainer, wait=True)
                except (TensorkeepError, OSError) as failure:
                    log.error("a background save failed: %s", failure)
                finally:
                    self._end(trainer, error)
                raise
            self._end(trainer, None)

    def _finish(self, trainer: Any, files: str | None, requests: Requests) -> None:
        # What the script does next, such as making the next fold's model, draws what it would after training.
        if trainer.state.global_step == self._resumed_step:
            trainer._load_rng_state(files)
        self._lead(trainer, lambda: self._drop_cleaned_up(trainer))
        trainer.accelerator.wait_for_everyone()
        requests.settle()
        if requests.signal:
            self._stop(trainer, requests.signal)

    def has_nothing_to_train(self, max_steps: int) -> bool:
        if self._launched and (self._resumed_step or 0) > max_steps:
            raise Mismatch(
                f"run {self._saver.run!r} is at step {self._resumed_step}, and this training ends at {max_steps}\n"
                "hint: give a new experiment another --name, or put the number of steps back"
            )
        has_ended = self._launched is not None and self._launched.is_finished
        return self._resumed_step is not None and (has_ended or self._resumed_step >= max_steps)

    def protected(self, loader: Any) -> Any:
        """A scheduler signals every process of a job, and a worker that dies of that ends training unsaved."""
        inner = getattr(loader, "base_dataloader", loader)
        has_workers = bool(getattr(inner, "num_workers", 0))
        if self._schedule and self._saver.on_signal and has_workers:
            from ...batches import workers

            inner.worker_init_fn = workers.surviving(inner.worker_init_fn)
        return loader

    def began(self, trainer: Any) -> None:
        self._placeholders.forget()
        warn_of_workers(trainer)
        _support.warn_of_unsaved(trainer)
        if _sharded.kind_of(trainer):
            self._saver.span(_sharded.live_state(trainer))
        elif is_adam(trainer.optimizer):
            self._reserve(trainer)
        if self._resumed_step is None:
            return
        if self._launched:
            _restore_callbacks(trainer)
        found = self._lead(trainer, lambda: json.dumps([self._best_so_far(trainer), self._resumed_loss]))
        trainer.state.best_model_checkpoint, loss = json.loads(found or "")
        if loss:
            self.loss.restore(trainer, loss)

    def step_ended(self, trainer: Any) -> None:
        self._settle(trainer, wait=False)
        if self._schedule:
            self._schedule.is_after_step = True
        self._reserve(trainer)

    def _reserve(self, trainer: Any) -> None:
        if not self._has_reserved:
            self._has_reserved, will_save = True, bool(trainer.args.save_strategy != "no" or self._launched)
            modules = [] if hasattr(trainer.model, "peft_config") else [trainer.model]
            self._lead(trainer, lambda: self._saver.reserve(modules, [trainer.optimizer], will_save))

    def logged(self, trainer: Any, logs: dict[str, Any]) -> None:
        if trainer.args.process_index == 0:
            self._saver.logs.add(logs, trainer.state.global_step, is_training=self._schedule is not None)

    def epoch_ended(self) -> None:
        if self._schedule:
            self._schedule.is_after_step = False

    @contextlib.contextmanager
    def chance_to_save(self, trainer: Any) -> Iterator[None]:
        """Around the trainer's own logging, evaluation and saving."""
        if (schedule := self._schedule) is None:
            yield
            return
        schedule.before(trainer)
        yield
        schedule.after(trainer)
        if schedule.needs_save(trainer):
            self._is_unasked = True
            try:
                trainer._save_checkpoint(trainer.model_wrapped, None)
            finally:
                self._is_unasked = False
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        if schedule.must_stop(trainer):
            self._stop(trainer, schedule.requests.signal)

    def _stop(self, trainer: Any, signal: int) -> None:
        """No rank leaves before the save is safe, since a launcher kills them all once one exits."""

        def wait() -> None:
            self._settle(trainer, wait=True)
            self._saver.wait()
            log.warning("signal %d: run %r stops at step %d", signal, self._saver.run, trainer.state.global_step)

        self._lead(trainer, wait)
        if self._launched:
            self._launched.launch.note_preempted()
        raise Preempted(128 + signal)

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
            self.next_batch.save(trainer, staged)
            # The other ranks have written only their random streams.
            others = gather(trainer, {} if trainer.args.process_index == 0 else _capture.small_files(staged))
            loss = self.loss.dump(trainer) if self._schedule else None
            best = self._lead(trainer, lambda: self._save(trainer, staged, tensors, others, loss))
        finally:
            self.staging, state.best_model_checkpoint = None, best
            shutil.rmtree(scratch, ignore_errors=True)
        if self._schedule:
            self._schedule.note_save(state.global_step)
        else:
            self._settle(trainer, wait=True)
            self._saver.close()

    def will_clean_up(self, trainer: Any) -> None:
        """At its end and with `save_total_limit=1`, the trainer deletes every directory but the best."""
        if self._schedule and trainer.args.process_index == 0:
            self._settle(trainer, wait=True)
            self._before_clean_up = self._directories(trainer).own()

    def _drop_cleaned_up(self, trainer: Any) -> None:
        self._settle(trainer, wait=True)
        gone = {pointer.id for directory, pointer in self._before_clean_up.items() if not directory.exists()}
        # A launched script needs its last checkpoint to know that it has finished.
        for checkpoint in self._saver.checkpoints()[bool(self._launched) :] if self._keep is None else ():
            if checkpoint.id in gone:
                self._saver.drop(checkpoint.id)

    def has_shards_for(self, trainer: Any, directory: Any) -> bool:
        """Whether the ranks load this directory from the store, in place of the trainer."""
        is_ours = isinstance(directory, str) and SCRATCH in Path(directory).parts
        return bool(is_ours and _sharded.kind_of(trainer) and Path(directory, POINTER).exists())

    def load_shards(self, trainer: Any, directory: str, names: list[str] | None) -> None:
        def load() -> None:
            if pointer := read_pointer(Path(directory)):
                store = self._saver.store_of(pointer)
                self._saver.load_shards(store, store.get(pointer.id or ""), names)

        self._saver.span(_sharded.live_state(trainer))
        self._lead(trainer, load)

    @contextlib.contextmanager
    def best_as_files(self, trainer: Any) -> Iterator[None]:
        best, sources = trainer.state.best_model_checkpoint, Sources(self._saver, trainer, self._placeholders)

        def export() -> str:
            self._settle(trainer, wait=True)
            # Another run may have written over the directory since.
            if checkpoint := self._in_run(step_of(best)):
                return str(sources.export(self._saver.store, checkpoint, to_train=False))
            if not (pointer := read_pointer(Path(best))):
                return str(best)
            store = self._saver.store_of(pointer)
            return str(sources.export(store, exactly(pointer, store, best)[1], to_train=False))

        trainer.state.best_model_checkpoint = self._for_all_ranks(trainer, export)
        try:
            yield
        finally:
            trainer.state.best_model_checkpoint = best

    def _lead(self, trainer: Any, work: Callable[[], str | None]) -> str | None:
        """Rank 0 does the work. If that fails, the others fail too, rather than wait for it."""
        return work() if trainer.args.world_size == 1 else self._saver.lead(Channel(trainer), work)

    def _for_all_ranks(self, trainer: Any, prepare: Callable[[], str | None]) -> str | None:
        """`prepare` gives a directory to load from, and this makes sure that every rank can."""
        files = self._lead(trainer, prepare)
        if files and SCRATCH in Path(files).parts and not _sharded.kind_of(trainer):
            is_readable = trainer.args.process_index == 0 or _placeholders.is_readable(Path(files))
            if not all(gather(trainer, is_readable)):
                sources = Sources(self._saver, trainer, self._placeholders)
                self._lead(trainer, lambda: sources.write_in_full(Path(files)))
        return files

    def _directories(self, trainer: Any) -> Directories:
        return Directories(self._saver, trainer.args.output_dir)

    def _in_run(self, step: int | None) -> Checkpoint | None:
        """The newest checkpoint at that step, if this training descends from the run's checkpoints."""
        known = self._saver.checkpoints() if step is not None and self._saver.fallback == "run" else []
        return next((one for one in known if one.step == step), None)

    def _best_so_far(self, trainer: Any) -> str | None:
        """The path of the best checkpoint. A directory of that name may be another run's, and the best step unsaved."""
        best_step, earlier = trainer.state.best_global_step, trainer.state.best_model_checkpoint
        has_moved = step_of(earlier) == best_step and earlier and not os.path.exists(earlier)
        saved = self._in_run(best_step)
        is_there = has_moved or (saved and saved.name != _INTERIM)
        if best_step and is_there and self._directories(trainer).of_step(best_step).exists():
            return os.path.join(trainer.args.output_dir, f"checkpoint-{best_step}")
        return str(earlier) if earlier else None

    def _save(
        self, trainer: Any, staged: Path, tensors: dict[str, Any], others: list[dict[str, bytes]], loss: str | None
    ) -> str | None:
        """Returns the path of the best checkpoint."""
        state, directories, step = trainer.state, self._directories(trainer), trainer.state.global_step
        is_finished = self._schedule.is_finished(trainer) if self._schedule else trainer.control.should_training_stop
        is_interim = self._is_unasked and not trainer.control.should_training_stop
        # A save that the script did not ask for must not change the model that it ends with.
        is_best = bool(step) and state.best_global_step == step and not self._is_unasked
        if is_best:
            state.best_model_checkpoint = os.path.join(trainer.args.output_dir, f"checkpoint-{step}")
        elif state.best_global_step != step:
            state.best_model_checkpoint = self._best_so_far(trainer)
        state.save_to_json(str(staged / STATE_FILE))
        small = {name: data for files in others for name, data in files.items()} | _capture.small_files(staged)
        name = "best" if is_best else _INTERIM if is_interim else None
        entries, own = _capture.entries(tensors, small), {"finished": is_finished, "loss": loss}
        if kind := _sharded.kind_of(trainer):
            entries["files"] |= _sharded.tensor_files(trainer)
            own["sharded"] = kind
            _sharded.save_config(trainer, staged)
        # A sync is quick only until the save has begun to write.
        pointer = self._saver.next_pointer(step)
        write_pointer(staged, pointer, directories.of_step(step))
        self._pending = self._saver.save_as(pointer, entries, name, _metrics(trainer, self._saver.keep), own)
        if directories.of_step(step).exists():
            self._pending.result()
        directories.publish(staged, step)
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
        for checkpoint in (one for one in saver.checkpoints()[1:] if one.name == _INTERIM):
            saver.drop(checkpoint.id)
        if self._keep is None:
            limit = max(trainer.args.save_total_limit or 0, 0)
            for checkpoint in surplus(saver.checkpoints(), limit, step_of(trainer.state.best_model_checkpoint)):
                saver.drop(checkpoint.id)
        elif before and before.step == saved.step and before in saver.checkpoints():
            # The trainer may save its last step twice.
            saver.drop(before.id)
        self._directories(trainer).sweep()

    def _end(self, trainer: Any, error: BaseException | None) -> None:
        self._schedule = self._resumed_files = self._resumed_step = None
        if trainer.args.process_index == 0:
            self._directories(trainer).clear_scratch()
        self._saver.logs.end_training(is_finished=error is None)
        self._saver.close(error)

    def _prepare(self, trainer: Any, source: Any) -> str | None:
        directories = self._directories(trainer)
        directories.clear_scratch()
        resumes = bool(source) and not (source is True and self._saver.must_restart)
        self._keep = self._given or (self._inherited(trainer.args) if resumes else None)
        self._saver.keep = self._keep or _keep_for(trainer.args)
        self._saver.report(trainer.args.to_dict())
        sources = Sources(self._saver, trainer, self._placeholders)
        if not resumes:
            files = None
        elif source is True:
            files = sources.latest(in_run_only=self._launched is not None and not self._launched.takes_directories)
        else:
            files = sources.named(source)
        self._resumed_loss = sources.own.get("loss") if files else None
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
                "run %r kept its best by %s (%s), and the trainer ranks by %s (%s), so the old best may be dropped\n"
                "hint: pass the same keep as before, or pin what should stay",
                *(self._saver.run, earlier.by, earlier.mode, own.by, own.mode),
            )
            return None
        return dataclasses.replace(earlier, last=own.last)


def _step_in(directory: str | None) -> int | None:
    file = Path(directory or "", STATE_FILE)
    return int(json.loads(file.read_bytes())["global_step"]) if directory and file.is_file() else None


def _restore_callbacks(trainer: Any) -> None:
    """By default the trainer saves their state, such as the patience of early stopping, and does not load it."""
    for callback in trainer.callback_handler.callbacks:
        saved = trainer.state.stateful_callbacks.get(type(callback).__name__)
        for name, value in saved.get("attributes", {}).items() if isinstance(saved, dict) else ():
            setattr(callback, name, value)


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
