"""The plugin: what Lightning calls to save, load and remove."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ... import internal
from ..._engine import Reader
from ...errors import Damaged, NotFound, Preempted, TensorkeepError, Unsupported
from ...keep import Keep
from ...live import rng
from ...live.handles import Settings
from ...records import Checkpoint
from ...signals import Signals
from ...state.nodes import plain
from ...store import Location, Store
from .._pointer import OWN_ENTRY, Pointer
from .._requests import Requests
from .._saver import EVERYTHING, Saver, exactly, log
from . import _adapt, _callback, _kept, _logs, _ranks, _signals
from ._files import TO_RESUME, Files, Save, is_pointer, read_pointer
from ._load import as_lightning_saved, decode, device_for, states_to_json
from ._loop import Loop, Phase, Resume
from ._patches import Patches

_SCRATCH = (".temp.ckpt", ".lr_find_", ".scale_batch_size_")
"""Files that Lightning writes only to read them back at once. They are no checkpoints of the run."""


class CheckpointIO:
    """A Lightning plugin that saves checkpoints into a run. At each checkpoint's path it leaves a small pointer file.

    Args:
        store: A directory, a bucket's URL or a `Store`.
        run: The run's name.
        rng: Whether each rank gets its random number generators back when `fit` resumes.
        options: `on_signal`, `background`, `snapshot`, `mirror`, `restart`, `config`, `labels`, `tags` and
            `allow_pickle`, as for a `Checkpointer`. After a signal, it is `fit` that saves and raises `Preempted`.

    Example:
        from lightning.pytorch import Trainer
        from lightning.pytorch.demos.boring_classes import BoringModel
        from tensorkeep.integrations.lightning import CheckpointIO

        trainer = Trainer(max_epochs=1, logger=False, plugins=[CheckpointIO("checkpoints", "demo")])
        trainer.fit(BoringModel(), ckpt_path="last")
        assert store.get("demo").step == trainer.global_step
    """

    _longest_unsaved: float | None = None

    def __init__(
        self,
        store: Store | Location | None,
        run: str,
        *,
        rng: bool = True,
        **options: Any,
    ) -> None:
        for problem in _adapt.problems:
            raise Unsupported(problem)
        on_signal = options.pop("on_signal", False)
        on_signal = list(on_signal) if isinstance(on_signal, Iterable) else on_signal
        # A mistake shows now, and not once training has begun.
        Signals(on_signal)
        self.__setstate__((Saver(store, run, options), bool(rng), on_signal))

    def __getstate__(self) -> Any:
        return self._saver, self._with_rng, self._on_signal

    def __setstate__(self, state: Any) -> None:
        self._use(state[0])
        self._with_rng: bool = state[1]
        self._on_signal: bool | list[int] = state[2]
        self._trainer: Any = lambda: None
        self._last: tuple[object, Save] | None = None
        self._loop: Loop | None = None
        self._requests: Requests | None = None
        self._place: dict[str, Any] | None = None
        """Where the loop stands, during a save."""
        self._loaded_own: dict[str, Any] = {}
        self._saved_step: int | None = None
        self._broken_off: int | None = None

    def _use(self, saver: Saver) -> None:
        self._saver, self.store, self._files = saver, saver.store, Files(saver)
        weakref.finalize(self, _settle_at_exit, self._files, os.getpid())

    def __repr__(self) -> str:
        return f"CheckpointIO({self.store.location!r}, {self._saver.run!r})"

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Copies the state, and saves it in the background."""
        trainer = self._trainer()
        if not self._takes(trainer, path):
            self._stock_io().save_checkpoint(checkpoint, path, storage_options=storage_options)
            return
        if storage_options is not None:
            raise Unsupported("tensorkeep does not support storage_options\nhint: leave them out")
        path = _local(path)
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
            self._last = occasion, self._start(trainer, checkpoint, path, path.name)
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
        trainer = self._trainer()
        checkpoint, own = self._load(trainer, path, map_location, weights_only)
        self._note_loaded(trainer, path, checkpoint, own)
        return checkpoint

    def remove_checkpoint(self, path: Location) -> None:
        """Removes the file and drops its checkpoint, once the save in flight is durable."""
        if "://" in str(path).removeprefix("file://") or _is_scratch(path) or os.path.isdir(path):
            self._stock_io().remove_checkpoint(path)
        elif self._takes(None, path) or is_pointer(Path(path)):
            self._files.remove(_local(path))
        else:
            self._stock_io().remove_checkpoint(path)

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

    def _stock_io(self) -> Any:
        root = sys.modules.get("lightning.pytorch") or sys.modules["pytorch_lightning"]
        return root.plugins.TorchCheckpointIO()

    def _takes(self, trainer: Any, path: object) -> bool:
        return not _is_scratch(path)

    @contextlib.contextmanager
    def _saving(self, trainer: Any, path: object) -> Iterator[None]:
        """Is around `Trainer.save_checkpoint`, which every rank calls. Lightning calls the plugin on rank 0 alone."""

        def save(stock: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
            with self._at_place(trainer, checkpoint, path):
                if not _ranks.is_sharded(trainer.strategy):
                    stock(checkpoint, filepath, storage_options=storage_options)
                else:
                    self._lead(trainer, lambda: self.save_checkpoint(checkpoint, filepath, storage_options))

        with Patches() as patches:
            if self._takes(trainer, path):
                _leave_out_shards(trainer, patches)
                patches.around(trainer.strategy, "save_checkpoint", save)
            yield

    @contextlib.contextmanager
    def _at_place(self, trainer: Any, checkpoint: dict[str, Any], path: object) -> Iterator[None]:
        can_resume, place = "lr_schedulers" in checkpoint, None
        # After an exception, or in Lightning's handler of a signal, each rank may be somewhere else.
        is_in_handler = os.path.basename(str(path)).startswith("hpc_ckpt_") and not self._signal()
        if self._loop and can_resume and _is_fitting(trainer) and not is_in_handler:
            place = self._loop.capture(owner := owner_of(trainer, path))
        if place:
            last = owner is not None and getattr(trainer.checkpoint_callbacks[owner], "last_model_path", None)
            place["is_last"] = last == str(path)
            self._note_place(place)
            _logs.add_before_save(trainer, self._saver.logs, place["phase"])
        if place and not place["missed_hook"]:
            self._saved_step = trainer.global_step
            if self._requests:
                self._requests.saved()
        if _ranks.is_sharded(trainer.strategy):
            if checkpoint.pop(_ranks.WEIGHTS, None):
                raise Unsupported(
                    "on_save_checkpoint has changed the state_dict, which under a sharded strategy cannot be saved\n"
                    "hint: put your own values under another key of the checkpoint"
                )
            checkpoint.pop(_ranks.OPTIMIZERS, None)
            self._saver.span(_ranks.sharded_state(trainer))
        with Patches() as patches:
            patches.set(self, "_place", place)
            yield

    def _note_place(self, place: dict[str, Any]) -> None:
        if self._loop:
            self._loop.warn_of_missed_hook(place)

    def _lead(self, trainer: Any, work: Callable[[], Any]) -> Any:
        return _ranks.lead(self._saver, trainer, work)

    def _reserve(self, trainer: Any) -> None:
        will_save = bool(trainer.checkpoint_callbacks or self._longest_unsaved)
        if _ranks.is_sharded(trainer.strategy):
            self._saver.span(_ranks.sharded_state(trainer))
        self._lead(trainer, lambda: self._saver.reserve([trainer.lightning_module], trainer.optimizers, will_save))

    def _save_own(self, trainer: Any, name: str = TO_RESUME, **own: Any) -> None:
        """A save that Lightning has not asked for, and that has no file."""

        def start() -> None:
            self._last = None
            self._files.settle(wait=True)
            self._files.begin(self._start(trainer, checkpoint, None, name, **own))

        with Patches() as patches:
            _leave_out_shards(trainer, patches)
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        with self._at_place(trainer, checkpoint, None):
            self._lead(trainer, start)

    def _start(self, trainer: Any, checkpoint: dict[str, Any], path: Path | None, name: str, **own: Any) -> Save:
        monitors = {getattr(one, "monitor", None) for one in trainer.checkpoint_callbacks} if trainer and path else ()
        metrics = {key: one for key, one in trainer.callback_metrics.items() if key in monitors} if monitors else {}
        if metrics:
            self._saver.logs.note_stale_scores()
        entries = {key: Settings(value) for key, value in checkpoint.items()}
        place, can_resume = self._place, "lr_schedulers" in checkpoint
        own |= {"is_exact": bool(place and not place["missed_hook"])} | self._more_own(trainer, path)
        if place:
            own["place"] = Settings(place)
        elif self._with_rng and trainer and trainer.world_size == 1:
            own["rng"] = rng.capture()
        pointer, pending = self._saver.save(entries, checkpoint.get("global_step"), name, metrics, **own)
        return Save(pointer, pending, can_resume, own["is_exact"])

    def _more_own(self, trainer: Any, path: Path | None) -> dict[str, Any]:
        return {}

    def _load(
        self, trainer: Any, path: Location, map_location: Any, weights_only: bool | None
    ) -> tuple[Any, dict[str, Any]]:
        """The checkpoint, and its own entry. Shards go straight into the model and the optimizers."""
        self._files.settle(wait=True)
        saver, file = self._saver, Path(path).expanduser()
        resumes = _is_fitting(trainer) and not _is_scratch(file)
        to_train = resumes and trainer.is_global_zero
        allow_pickle = bool(saver.options.get("allow_pickle")) or weights_only is False
        shards = (_ranks.WEIGHTS, _ranks.OPTIMIZERS) if trainer and _ranks.is_sharded(trainer.strategy) else ()
        read = functools.partial(decode, device=device_for(map_location), allow_pickle=allow_pickle, without=shards)
        pointer = read_pointer(file)

        def load(store: Store, checkpoint: Checkpoint) -> tuple[Any, dict[str, Any]]:
            loaded = saver.read(store, checkpoint, read, to_train=to_train)
            if shards and not to_train:
                saver.load_shards(store, checkpoint, [_ranks.WEIGHTS])
            own = loaded.get(OWN_ENTRY, {}) | {"id": checkpoint.id, "store": store.location}
            its_own = (one for one in (pointer, pointer and pointer.before) if one and one.token == own.get("token"))
            return as_lightning_saved(loaded, next(its_own, None)), own

        def load_to_resume(store: Store, checkpoint: Checkpoint) -> tuple[Any, dict[str, Any]] | None:
            is_wanted = pointer and checkpoint.id == pointer.id
            can_resume = is_wanted or self._can_resume_from(internal.reader(store, checkpoint.id))
            return load(store, checkpoint) if can_resume else None

        if pointer and resumes:
            return saver.resume(pointer, file, load_to_resume) or (None, {})
        if pointer:
            store = saver.store_of(pointer)
            return load(store, exactly(pointer, store, path)[1])
        if _is_ref(path):
            try:
                checkpoint = self.store.get(str(path))
            except (NotFound, ValueError) as error:
                raise FileNotFoundError(f"{path} is neither a file nor a checkpoint: {error}") from None
            if resumes and self._falls_back_from(str(path), checkpoint):
                latest = Pointer(self.store.location, checkpoint.run, checkpoint.step, id=checkpoint.id)
                return saver.resume(latest, file, load_to_resume) or (None, {})
            return load(self.store, checkpoint)
        if to_train:
            saver.came_from_elsewhere()
        options = {} if weights_only is None else {"weights_only": weights_only}
        return self._stock_io().load_checkpoint(path, map_location=map_location or "cpu", **options), {}

    def _can_resume_from(self, reader: Reader) -> bool:
        return "lr_schedulers" in plain(reader.tree())

    def _falls_back_from(self, ref: str, checkpoint: Checkpoint) -> bool:
        return ref in (checkpoint.run, f"{checkpoint.run}@latest")

    def _load_sharded(self, stock: Any, path: Location, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the strategy's `load_checkpoint`, which every rank calls."""
        trainer = self._trainer()
        if not trainer.strategy.broadcast(is_pointer(Path(path).expanduser()) or _is_ref(path)):
            if _is_fitting(trainer) and not _is_scratch(path):
                self._saver.came_from_elsewhere()
            return stock(path, *args, **kwargs)
        if getattr(trainer.strategy, "load_full_weights", False):
            raise Unsupported(
                f"DeepSpeedStrategy(load_full_weights=True) cannot load {path}\nhint: leave that option out"
            )
        self._saver.span(_ranks.sharded_state(trainer))
        checkpoint, own = self._lead(trainer, lambda: self._load(trainer, path, "cpu", kwargs.get("weights_only")))
        self._note_loaded(trainer, path, checkpoint, own)
        return checkpoint

    def _note_loaded(self, trainer: Any, path: Location, checkpoint: Any, own: dict[str, Any]) -> None:
        if not (self._loop and _is_fitting(trainer)) or self._loop.is_running or _is_scratch(path):
            return
        # The script may load other checkpoints for purposes of its own.
        if str(path) == str(trainer.ckpt_path):
            self._loaded_own = {name: value for name, value in own.items() if name != "place"}
            self._loop.resume = self._to_resume(trainer, checkpoint, own)

    def _to_resume(self, trainer: Any, checkpoint: dict[str, Any], own: dict[str, Any]) -> Resume | None:
        if "place" not in own:
            if own and self._with_rng and trainer.world_size > 1 and trainer.is_global_zero:
                log.warning(
                    "the resume is not exact: the checkpoint does not hold the ranks' random streams\n"
                    "hint: resume from one that was saved during fit"
                )
            return None
        self._saved_step, resume = checkpoint["global_step"], Resume(checkpoint, own["place"])
        if _ranks.is_sharded(trainer.strategy):
            store = Store(own["store"])
            resume.load_weights = lambda: self._lead(
                trainer, lambda: self._saver.load_shards(store, store.get(own["id"]))
            )
        return resume

    @contextlib.contextmanager
    def _running(self, trainer: Any, root: Any, module: Any, source: Any) -> Iterator[Any]:
        """Is around each `fit`, `validate`, `test` and `predict`, and gives the checkpoint to start from."""
        self._trainer, self._root = weakref.ref(trainer), root
        if source and "://" not in str(source):
            self._fetch(source)
        with Patches() as patches:
            _logs.listen(trainer, lambda: self._saver.logs, patches)
            patches.push(lambda kind, *_: self._saver.logs.end_training(is_finished=kind is None))
            if _ranks.is_sharded(trainer.strategy):
                patches.around(trainer.strategy, "load_checkpoint", self._load_sharded)
                # Not all of these strategies tear their plugin down.
                patches.callback(self.teardown)
            if _is_fitting(trainer):
                source = patches.enter_context(self._fitting(trainer, module, source, patches.enter_context(Patches())))
            yield source

    @contextlib.contextmanager
    def _fitting(self, trainer: Any, module: Any, source: Any, patches: Patches) -> Iterator[Any]:
        def listen(stock: Callable[[], None]) -> None:
            requests = _signals.listen(trainer, stock, self._on_signal, self._longest_unsaved)
            patches.callback(requests.close)
            patches.set(self, "_requests", requests)

        self._report(trainer, module)
        resumed = Path(source).expanduser().absolute() if source else None
        if resumed and self._is_lost_beginning(read_pointer(resumed)):
            log.warning("training starts from the beginning, because its first save, %s, never finished", source)
            source = None
        callback = _callback.make(self._root, self, resumed, begins_again=not source)
        loop, self._loaded_own, self._saved_step = (
            Loop(trainer, self._root, callback, patches, self._with_rng),
            {},
            None,
        )
        patches.set(self, "_loop", loop)
        if self._on_signal:
            _signals.protect_workers(trainer, patches)
        if self._on_signal or self._longest_unsaved:
            patches.around(trainer._signal_connector, "register_signal_handlers", listen)
            loop.at_rest = functools.partial(self._rest, trainer)
        trainer.callbacks.append(callback)
        try:
            yield source
        finally:
            trainer.callbacks = [one for one in trainer.callbacks if one is not callback]

    def _report(self, trainer: Any, module: Any) -> None:
        self._saver.report({**getattr(trainer.datamodule, "hparams", {}), **getattr(module, "hparams", {})})
        ranked = [one for one in trainer.checkpoint_callbacks if getattr(one, "monitor", None)]
        if ranked:
            self._saver.keep = Keep(last=EVERYTHING, best=1, by=ranked[0].monitor, mode=ranked[0].mode)

    def _signal(self) -> int:
        return self._requests.signal if self._requests else 0

    def _rest(self, trainer: Any, phase: Phase) -> None:
        if not self._requests:
            return
        if phase == "trained":
            self._requests.poll(self._owes_save())
        else:
            self._requests.settle()
        if not self._signal() and self._is_due(trainer, phase):
            self._save_own(trainer)
        if self._signal():
            self._stop(trainer, self._signal())

    def _owes_save(self) -> bool:
        return False

    def _is_due(self, trainer: Any, phase: Phase) -> bool:
        return bool(self._requests and self._requests.is_overdue)

    def _stop(self, trainer: Any, number: int) -> None:
        preempted = Preempted(128 + number)

        def close() -> None:
            self._files.settle(wait=True)
            self._saver.wait()
            self._saver.close(preempted)
            self._stopped()
            _signals.release_children(trainer)
            log.warning("signal %d: run %r stops at step %d", number, self._saver.run, trainer.global_step)

        def save_to_requeue(stock: Callable[[Any], None], path: Any) -> None:
            self._save_to_requeue(trainer, lambda: stock(path))
            self._lead(trainer, close)

        if number == _signals.requeue_signal(trainer):
            with Patches() as patches:
                patches.around(trainer, "save_checkpoint", save_to_requeue)
                trainer._signal_connector._slurm_sigusr_handler_fn(number, None)
        else:
            self._save_own(trainer)
            self._lead(trainer, close)
        raise preempted

    def _save_to_requeue(self, trainer: Any, save_file: Callable[[], None]) -> None:
        """Lightning looks for that file when the job starts again."""
        save_file()

    def _stopped(self) -> None:
        pass

    def _saved_at_signal(self) -> str | None:
        """The run's latest, if no file of Lightning's leads there."""
        saver, latest = self._saver, f"{self._saver.run}@latest"
        if not self._on_signal or saver.must_restart:
            return None
        saver.fetch(latest)
        return latest if [one.name for one in saver.checkpoints()[:1]] == [TO_RESUME] else None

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


def _is_scratch(path: object) -> bool:
    return os.path.basename(str(path)).startswith(_SCRATCH)


def _is_ref(path: Location) -> bool:
    return not Path(path).expanduser().exists() and "://" not in str(path)


def owner_of(trainer: Any, path: object) -> int | None:
    """The position of the checkpoint callback that keeps this file."""
    callbacks = trainer.checkpoint_callbacks if trainer else ()
    return next((index for index, one in enumerate(callbacks) if str(path) in _kept.names_of(one)), None)


def _leave_out_shards(trainer: Any, patches: Patches) -> None:
    """Lightning would gather them for the checkpoint."""
    if _ranks.is_sharded(trainer.strategy):
        for name in ("lightning_module_state_dict", "optimizer_state"):
            patches.around(trainer.strategy, name, lambda *_: {})


def _settle_at_exit(files: Files, pid: int) -> None:
    if os.getpid() == pid:
        try:
            files.settle(wait=True)
        except (TensorkeepError, OSError) as error:
            log.error("a background save failed: %s", error)
