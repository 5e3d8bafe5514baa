"""The plugin: what Lightning calls to save, load and remove."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import internal
from ...errors import Damaged, NotFound, TensorkeepError, Unsupported
from ...keep import Keep
from ...live import rng
from ...live.handles import Settings
from ...records import Checkpoint
from ...state.nodes import plain
from ...store import Location, Store
from .._pointer import OWN_ENTRY, Pointer
from .._saver import EVERYTHING, Saver, exactly, log
from . import _adapt, _callback
from ._files import Files, Save, read_pointer
from ._load import as_lightning_saved, decode, device_for, states_to_json

_SCRATCH = (".temp.ckpt", ".lr_find_", ".scale_batch_size_")
"""Files that Lightning writes only to read them back at once. They are no checkpoints of the run."""


class CheckpointIO:
    """Saves Lightning's checkpoints into a run, and leaves a small file that points there at each of their paths.

    Args:
        store: A directory or a `Store`.
        run: The run's name.
        rng: Whether a single process gets its random streams back when `fit` resumes.
        options: `background`, `mirror`, `config`, `labels`, `tags` and `allow_pickle`, as for a `Checkpointer`.
    """

    def __init__(self, store: Store | Location | None, run: str, *, rng: bool = True, **options: Any) -> None:
        for problem in _adapt.problems:
            raise Unsupported(problem)
        self.__setstate__((Saver(store, run, options), bool(rng)))

    def __getstate__(self) -> tuple[Saver, bool]:
        return self._saver, self._with_rng

    def __setstate__(self, state: tuple[Saver, bool]) -> None:
        self._saver, self._with_rng = state
        self.store, self._files = self._saver.store, Files(self._saver)
        self._trainer: Any = lambda: None
        self._last: tuple[object, Save] | None = None
        self._streams: dict[str, Any] | None = None
        self._plateau_scores: dict[int, float] = {}
        self._broken_off: int | None = None
        weakref.finalize(self, _settle_at_exit, self._files, os.getpid())

    def __repr__(self) -> str:
        return f"CheckpointIO({self.store.location!r}, {self._saver.run!r})"

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Copies the state, and saves it in the background."""
        if storage_options is not None:
            raise Unsupported("storage_options mean nothing to tensorkeep\nhint: leave them out")
        path, trainer = _local(path), self._trainer()
        if path.name.startswith(_SCRATCH):
            _stock_io().save_checkpoint(checkpoint, path)
            return
        if _broke_off_a_batch(trainer) and self._broken_off != trainer.global_step:
            self._broken_off = trainer.global_step
            log.warning(
                "%s is saved after an exception in the middle of a batch, and may hold a part of a step\n"
                "hint: for an exact resume, name an earlier checkpoint as ckpt_path",
                path,
            )
        occasion = None
        if _is_fitting(trainer):
            occasion = _callback.occasion(self._root.callbacks.ModelCheckpoint, trainer, checkpoint, path)
        if occasion and self._last and self._last[0] == occasion:
            # `save_last` follows at once on `save_top_k`. A second save would have to wait for the first.
            states = {one.state_key: one.state_dict() for one in trainer.checkpoint_callbacks}
            self._files.add(self._last[1], path, states_to_json(states) if "callbacks" in checkpoint else {})
        else:
            self._last = None
            self._files.settle(wait=True)
            self._last = occasion, self._start(checkpoint, path, trainer)
            self._files.add(self._last[1], path, {})
        if trainer and not _is_fitting(trainer):
            self.teardown()
        else:
            # Other ranks may read a file that the script saved, and SLURM ends the job after its own.
            is_awaited = (not occasion and _is_distributed()) or path.name.startswith("hpc_ckpt_")
            self._files.settle(wait=is_awaited)

    def load_checkpoint(self, path: Location, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """`path` is one of the plugin's files, an ordinary checkpoint file, or a ref.

        Only `fit` falls back past a damaged checkpoint: to test another model than the one asked for would mislead.
        """
        self._files.settle(wait=True)
        saver, trainer, file = self._saver, self._trainer(), Path(path).expanduser()
        resumes = _is_fitting(trainer) and not file.name.startswith(_SCRATCH)
        to_train = resumes and trainer.is_global_zero
        allow_pickle = bool(saver.options.get("allow_pickle")) or weights_only is False
        read = functools.partial(decode, device=device_for(map_location), allow_pickle=allow_pickle)
        pointer = read_pointer(file)

        def load(store: Store, checkpoint: Checkpoint) -> Any:
            loaded = saver.read(store, checkpoint, read, to_train=to_train)
            if resumes and self._with_rng and trainer.world_size == 1:
                self._streams = loaded.get(OWN_ENTRY, {}).get("rng")
            if resumes:
                self._plateau_scores = loaded.get(OWN_ENTRY, {}).get("plateau", {})
            token = loaded.get(OWN_ENTRY, {}).get("token")
            own = (one for one in (pointer, pointer and pointer.before) if one and one.token == token)
            return as_lightning_saved(loaded, next(own, None))

        def load_to_resume(store: Store, checkpoint: Checkpoint) -> Any:
            is_wanted = pointer and checkpoint.id == pointer.id
            tree = plain(internal.reader(store, checkpoint.id).tree())
            return load(store, checkpoint) if is_wanted or "optimizer_states" in tree else None

        if pointer and resumes:
            return saver.resume(pointer, file, load_to_resume)
        if pointer:
            store = saver.store_of(pointer)
            return load(store, exactly(pointer, store, path)[1])
        if not file.exists() and "://" not in str(path):
            try:
                checkpoint = self.store.get(str(path))
            except (NotFound, ValueError) as error:
                raise FileNotFoundError(f"{path} is neither a file nor a checkpoint: {error}") from None
            if resumes and str(path) in (checkpoint.run, f"{checkpoint.run}@latest"):
                latest = Pointer(self.store.location, checkpoint.run, checkpoint.step, id=checkpoint.id)
                return saver.resume(latest, file, load_to_resume)
            return load(self.store, checkpoint)
        if to_train:
            saver.came_from_elsewhere()
        options = {} if weights_only is None else {"weights_only": weights_only}
        return _stock_io().load_checkpoint(path, map_location=map_location or "cpu", **options)

    def remove_checkpoint(self, path: Location) -> None:
        """Removes the file and drops its checkpoint, once the save in flight is durable."""
        path = _local(path)
        if path.name.startswith(_SCRATCH):
            path.unlink(missing_ok=True)
        else:
            self._files.remove(path)

    def teardown(self) -> None:
        """Returns once every save is durable, or raises why one is not."""
        # Lightning calls this while it handles the error that ended `fit`, if one did.
        error, self._last = sys.exception(), None
        try:
            self._files.settle(wait=True)
        except BaseException as failure:
            self._saver.close(failure)
            raise
        self._saver.close(error)

    def _start(self, checkpoint: dict[str, Any], path: Path, trainer: Any) -> Save:
        monitors = {getattr(one, "monitor", None) for one in trainer.checkpoint_callbacks} if trainer else ()
        metrics = (
            {name: value for name, value in trainer.callback_metrics.items() if name in monitors} if trainer else {}
        )
        entries = {name: Settings(value) for name, value in checkpoint.items()}
        own: dict[str, Any] = {"rng": rng.capture()} if self._with_rng and trainer and trainer.world_size == 1 else {}
        own |= {"plateau": scores} if (scores := _callback.plateau_scores(trainer)) else {}
        pointer, pending = self._saver.save(entries, checkpoint.get("global_step"), path.name, metrics, **own)
        return Save(pointer, pending, can_resume="optimizer_states" in checkpoint)

    @contextlib.contextmanager
    def _running(self, trainer: Any, root: Any, module: Any, source: Any) -> Iterator[Any]:
        """Is around each `fit`, `validate`, `test` and `predict`, and gives the checkpoint to start from."""
        self._trainer, self._root = weakref.ref(trainer), root
        if source and "://" not in str(source):
            self._fetch(source)
        if not _is_fitting(trainer):
            yield source
            return
        self._saver.report({**getattr(trainer.datamodule, "hparams", {}), **getattr(module, "hparams", {})})
        ranked = [one for one in trainer.checkpoint_callbacks if getattr(one, "monitor", None)]
        if ranked:
            self._saver.keep = Keep(last=EVERYTHING, best=1, by=ranked[0].monitor, mode=ranked[0].mode)
        resumed = Path(source).expanduser().absolute() if source else None
        if resumed and self._is_lost_beginning(read_pointer(resumed)):
            log.warning("training begins again: its first save, %s, never finished", source)
            source = None
        callback = _callback.make(root, self, resumed, begins_again=not source)
        trainer.callbacks.append(callback)
        try:
            yield source
        finally:
            trainer.callbacks = [one for one in trainer.callbacks if one is not callback]

    def _within_run(self, found: str, to_train: bool) -> str | None:
        """What to load in place of the file that Lightning found by its name and time, whoever saved it."""
        saver, latest = self._saver, f"{self._saver.run}@latest"
        if to_train and saver.must_restart:
            return None
        pointer = None if "://" in str(found) else read_pointer(Path(found))
        if not pointer:
            return found
        saver.fetch_for(pointer)
        if not (whose := saver.stranger(pointer)):
            return latest if saver.went_back_from(pointer) else found
        saver.fetch(latest)
        # Testing untrained weights instead would mislead more.
        chosen = latest if saver.checkpoints() else None if to_train else found
        log.warning(
            "Lightning found %s, which is a checkpoint %s; run %r %s\n"
            "hint: give each run a directory of its own, or name a checkpoint by its path as ckpt_path",
            *(found, whose, saver.run, f"loads {chosen}" if chosen else "starts from the beginning"),
        )
        return chosen

    def _fetch(self, source: Location) -> None:
        file = Path(source).expanduser()
        if pointer := read_pointer(file):
            self._saver.fetch_for(pointer)
        elif not file.exists():
            self._saver.fetch(str(source))

    def _is_lost_beginning(self, pointer: Pointer | None) -> bool:
        try:
            return bool(pointer and pointer.first and not pointer.find(self._saver.store_of(pointer)))
        except Damaged:
            return False


def _is_fitting(trainer: Any) -> bool:
    return bool(trainer and trainer.state.fn == "fit" and trainer.state.status == "running")


def _broke_off_a_batch(trainer: Any) -> bool:
    if not (trainer and trainer.interrupted and trainer.state.fn == "fit"):
        return False
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(batches.started > batches.processed)


def _is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _local(path: Location) -> Path:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise Unsupported(
            f"cannot put a pointer file at {text}\nhint: give Lightning a local directory; the store may be remote"
        )
    return Path(text).expanduser().absolute()


def _stock_io() -> Any:
    root = sys.modules.get("lightning.pytorch") or sys.modules["pytorch_lightning"]
    return root.plugins.TorchCheckpointIO()


def _settle_at_exit(files: Files, pid: int) -> None:
    if os.getpid() == pid:
        try:
            files.settle(wait=True)
        except (TensorkeepError, OSError) as error:
            log.error("a background save failed: %s", error)
