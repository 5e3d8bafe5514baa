"""`fit` under `tensorkeep run --resume`, for a script that knows nothing of tensorkeep."""

import contextlib
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from ... import internal
from ..._engine import Reader
from ...errors import Damaged, Mismatch, NotFound, Unsupported
from ...live import settings
from ...live.handles import is_a
from ...records import Checkpoint
from ...state.nodes import plain
from .._comparison import Training
from .._launch import LONGEST_UNSAVED, Choice, Launch
from .._pointer import OWN_ENTRY
from .._saver import Saver, log
from . import _adapt, _kept, _ranks
from ._files import is_pointer
from ._load import trusted
from ._loop import Phase, Resume
from ._patches import Patches
from ._plugin import CheckpointIO, owner_of

_SETTINGS = (
    *("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "overfit_batches"),
    *("limit_train_batches", "world_size"),
)
_RECENT = 16
"""So many removals are noted in each checkpoint, since the mirror may be behind."""
_OF_THE_COMMAND_LINE = ("seed_everything", "optimizer", "lr_scheduler", "model", "data")
_INCIDENTAL = re.compile(
    r"(^|[._])(num_workers|pin_memory|(out|output|log|save|root|cache|ckpt|checkpoint)_(dir|path))$"
)


def fit(launch: Launch, trainer: Any, call_fit: Callable[[object], Any], ckpt_path: object) -> Any:
    strategy = trainer.strategy
    if isinstance(strategy._checkpoint_io, _Launched):
        strategy._checkpoint_io = strategy._checkpoint_io.theirs
    if isinstance(strategy._checkpoint_io, CheckpointIO):
        launch.note_attached()
        return call_fit(ckpt_path)
    if is_trial(trainer):
        return call_fit(ckpt_path)
    if cause := why_unsupported(trainer):
        log.warning("this training is not saved, and cannot be resumed: %s", cause)
        return call_fit(ckpt_path)
    names_own = (ckpt_path or trainer._checkpoint_connector._user_managed) and ckpt_path != "last"
    strategy._checkpoint_io = _Launched(launch, strategy.checkpoint_io, is_resuming=not names_own)
    return call_fit(ckpt_path)


def is_trial(trainer: Any) -> bool:
    """The callbacks with which a `Tuner` calls `fit` end it early."""
    return bool(trainer.fast_dev_run) or any(getattr(one, "_early_exit", False) for one in trainer.callbacks)


def why_unsupported(trainer: Any) -> str | None:
    if _ranks.would_bypass(trainer.strategy):
        return f"{type(trainer.strategy).__name__} writes its own checkpoints\nhint: use DDP, FSDP or DeepSpeed"
    return next(iter(_adapt.problems), None)


class _Launched(CheckpointIO):
    """It learns its run only within `fit`, since Lightning may not have started the other ranks before."""

    _longest_unsaved = LONGEST_UNSAVED
    _inexact_saves = 0
    _was_stopping = _is_interrupted = False

    def __init__(self, launch: Launch, theirs: Any, is_resuming: bool) -> None:
        self._launch, self.theirs, self._is_resuming = launch, theirs, is_resuming
        self._source: str | None = None
        self._named: dict[str, Any] = {}
        self._replaced: list[list[str]] = []
        on_signal = threading.current_thread() is threading.main_thread()
        super().__setstate__((self._saver_of(launch.run), True, on_signal))

    def __getstate__(self) -> Any:
        launch = self._launch
        arguments = launch.store, launch.run, launch.mirror, launch._directory
        return arguments, self.theirs, self._is_resuming, super().__getstate__()

    def __setstate__(self, state: Any) -> None:
        self._launch, self.theirs, self._is_resuming = Launch(*state[0]), state[1], state[2]
        self._source, self._named, self._replaced = None, {}, []
        super().__setstate__(state[3])

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other file is for the script's own plugin, which may keep it anywhere."""
        if is_pointer(path) or (not Path(path).exists() and self._is_in_store(str(path))):
            return super().load_checkpoint(path, *args, **kwargs)
        return self.theirs.load_checkpoint(path, *args, **kwargs)

    def _is_in_store(self, ref: str) -> bool:
        try:
            return "://" not in ref and bool(self.store.get(ref))
        except (NotFound, ValueError):
            return False

    def teardown(self) -> None:
        self.theirs.teardown()
        super().teardown()

    def _saver_of(self, run: str) -> Saver:
        # Lightning would pickle whatever the script gives it.
        return Saver(self._launch.store, run, {"mirror": self._launch.mirror, "allow_pickle": True})

    def _stock_io(self) -> Any:
        return self.theirs

    def _takes(self, trainer: Any, path: object) -> bool:
        """A file that the script saves by itself stays a whole file, which it may copy or upload."""
        is_ordinary = type(self.theirs).__name__ in ("TorchCheckpointIO", "AsyncCheckpointIO")
        return bool(is_ordinary and self._loop and "://" not in str(path) and owner_of(trainer, path) is not None)

    @contextlib.contextmanager
    def _fitting(self, trainer: Any, module: Any, source: Any, patches: Patches) -> Iterator[Any]:
        def choose_run(stock: Callable[[], None]) -> None:
            stock()
            self._choose(trainer, module)

        def load(stock: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
            stock(self._source or path, *args, **kwargs)

        # With `ddp_spawn`, the process that called `fit` does not train, and must not get the signals.
        self._launch.note_attached()
        with super()._fitting(trainer, module, source, patches) as source:
            assert self._loop
            patches.around(trainer.strategy, "setup_environment", choose_run)
            patches.around(trainer._checkpoint_connector, "_restore_modules_and_callbacks", load)
            patches.around(trainer._checkpoint_connector, "restore_training_state", self._check_optimizers)
            self._loop.at_end = lambda: self._save_own(trainer, "final", finished=not self._is_interrupted)
            yield source
        self._launch.note_finished(self._saver.run, module, self._saver.own)

    def _choose(self, trainer: Any, module: Any) -> None:
        def on_rank_0() -> tuple[Choice, str | None]:
            choice = self._launch.choose(_describe(trainer, module, self._root), self._is_resuming)
            return choice, _fetch_newest(self._saver_of(choice.run)) if self._is_resuming else None

        self._choice, self._source = _ranks.lead(self._saver, trainer, on_rank_0)
        self._use(self._saver_of(self._choice.run))
        self._saver.own |= self._choice.own
        self._report(trainer, module)
        trusted.add((self.store.location, self._saver.run))
        for callback in trainer.callbacks if self._source else ():
            # `LightningCLI` refuses to write its config again.
            if is_a(callback, f"{self._root.__name__}.cli", "SaveConfigCallback"):
                callback.overwrite = True

    def _check_optimizers(self, stock: Callable[[], None]) -> None:
        """Most scripts write their learning rate into `configure_optimizers`, where no hyperparameter shows it."""
        trainer, before = self._trainer(), self._loaded_own.get("optimizers") if self._source else None
        # A finder among the callbacks chooses another rate for the weights that it finds.
        is_tuned = any(isinstance(one, self._root.callbacks.LearningRateFinder) for one in trainer.callbacks)
        if self._loop and self._loop.is_real() and not is_tuned:
            now = self._saver.own["optimizers"] = json.dumps([settings.of(one) for one in trainer.optimizers])
            pairs = zip(json.loads(before or now), json.loads(now), strict=False)
            lines = [
                f"\n  the optimizer's {name} was {old[name]}, and is {value}"
                for old, new in pairs
                for name, value in new.items()
                if old.get(name, value) != value
            ]
            if lines:
                raise Mismatch(
                    f"run {self._saver.run!r} was trained with other settings, so it is not resumed{''.join(lines)}\n"
                    "hint: give a new experiment another --name, or put the settings back"
                )
        stock()

    def _within_run(self, found: str, to_train: bool) -> str | None:
        """A pointer that Lightning finds may be another training's. The run's own is chosen later."""
        if not to_train:
            return found
        return None if "://" not in str(found) and is_pointer(found) else found

    def _saved_at_signal(self) -> str | None:
        return None

    def _can_resume_from(self, reader: Reader) -> bool:
        return _is_exact(reader)

    def _falls_back_from(self, ref: str, checkpoint: Checkpoint) -> bool:
        return ref == self._source or super()._falls_back_from(ref, checkpoint)

    def _rest(self, trainer: Any, phase: Phase) -> None:
        """A stop for a metric ends training for good. One at the end of a batch, as for a time limit, interrupts it."""
        if trainer.should_stop and not self._was_stopping and phase == "trained":
            # Lightning's own timer counts the time of all starts.
            timers = (one.time_remaining() for one in trainer.callbacks if isinstance(one, self._root.callbacks.Timer))
            self._is_interrupted = all(left is None or left > 0 for left in timers)
        self._was_stopping = trainer.should_stop
        super()._rest(trainer, phase)

    def _is_due(self, trainer: Any, phase: Phase) -> bool:
        is_unsaved = phase == "ended" and self._saved_step != trainer.global_step and not trainer.fit_loop.done
        return is_unsaved or super()._is_due(trainer, phase)

    def _save_to_requeue(self, trainer: Any, save_file: Callable[[], None]) -> None:
        self._save_own(trainer)

    def _stopped(self) -> None:
        self._launch.note_preempted()

    def _more_own(self, trainer: Any, path: Path | None) -> dict[str, Any]:
        before, self._named = self._named, _kept.describe(trainer, self._saver, path)
        self._replaced = [*self._replaced, *_kept.replaced(trainer, self._saver, before, self._named)][-_RECENT:]
        return {"files": self._named, "replaced": self._replaced, "interrupted": self._is_interrupted}

    def _to_resume(self, trainer: Any, checkpoint: dict[str, Any], own: dict[str, Any]) -> Resume | None:
        resume = super()._to_resume(trainer, checkpoint, own)
        if not (resume and self._source):
            return resume

        def bring_back() -> dict[str, str]:
            moved = _kept.bring_back(trainer, self._saver, self._files, checkpoint, own)
            self._named = {moved[name]: one for name, one in own.get("files", {}).items() if name in moved}
            self._replaced = own.get("replaced", [])
            return moved

        _kept.rename(trainer, checkpoint, _ranks.lead(self._saver, trainer, bring_back))
        lengths = [json.loads(one.get("training", "{}")).get("length") for one in (own, self._choice.own)]
        resume.is_finished = self._choice.is_finished and bool(own.get("finished"))
        resume.should_stop = resume.place["should_stop"] and lengths[0] == lengths[1] and not own.get("interrupted")
        self._was_stopping = resume.should_stop
        resume.finish_saves = lambda phase: _kept.finish_saves(trainer, resume.place, phase)
        return resume

    def _note_place(self, place: dict[str, Any]) -> None:
        self._inexact_saves = self._inexact_saves + 1 if place["missed_hook"] else 0

    def _owes_save(self) -> bool:
        """No resume starts from a save that missed a hook. Another follows once that costs no wait, or is long due."""
        return self._inexact_saves > 1 or (self._inexact_saves == 1 and not self._files.is_saving)


def _is_exact(reader: Reader) -> bool:
    """Checkpoints of earlier versions do not say."""
    tree = plain(reader.tree())
    return bool(plain(tree.get(OWN_ENTRY, {})).get("is_exact", "lr_schedulers" in tree))


def _fetch_newest(saver: Saver) -> str | None:
    """The id of the newest checkpoint that training can go on from exactly, which this store then has."""
    stores = [saver.store, *filter(None, [saver._mirror()])]
    heads = [(found, store) for store in stores if (found := internal.resumable(store, saver.run))]
    heads.sort(key=lambda head: head[0][0].created, reverse=True)
    for checkpoint, store in ((checkpoint, store) for found, store in heads for checkpoint in found):
        # The resume itself falls back past damage, and says so.
        with contextlib.suppress(Damaged):
            reader = internal.reader(store, checkpoint.id)
            tree = plain(reader.tree())
            if not (type(tree) is dict and OWN_ENTRY in tree and "loops" in tree):
                raise Unsupported(
                    f"{checkpoint!r} was not saved by a Lightning trainer\nhint: give this training another --name"
                )
            if not _is_exact(reader):
                continue
        saver.fetch(checkpoint.id)
        return checkpoint.id
    return None


def _describe(trainer: Any, module: Any, root: Any) -> Training:
    found = {name: getattr(trainer, name) for name in _SETTINGS} | {"the module's class": type(module).__name__}
    found |= _flat("data.", getattr(trainer.datamodule, "hparams", {})) | _flat("model.", module.hparams)
    for callback in trainer.callbacks:
        if is_a(callback, f"{root.__name__}.cli", "SaveConfigCallback"):
            config = callback.config.as_dict()
            found |= _flat("", {name: config[name] for name in _OF_THE_COMMAND_LINE if name in config})
    source = trainer.fit_loop._data_source
    loader = None if source.is_module() else source.instance
    found["the batch size"] = getattr(loader, "batch_size", None)
    timers = (one._duration for one in trainer.callbacks if isinstance(one, root.callbacks.Timer))
    length = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps, "max_time": next(timers, None)}
    # A script often passes its length to the module too.
    is_length = re.compile("epochs|steps|iter").search
    limits = [name for name, value in found.items() if is_length(name) and value in length.values() and value]
    free = ["world_size", *limits, *filter(_INCIDENTAL.search, found)]
    sizes = [name for name, value in found.items() if re.search("batch.size$", name) and type(value) is int]

    def may_differ(before: Mapping[str, Any]) -> list[str]:
        def whole_batches(one: Mapping[str, Any]) -> list[int]:
            return [(one.get(name) or 0) * one.get("accumulate_grad_batches", 1) * one["world_size"] for name in sizes]

        has_other_ranks = before.get("world_size", trainer.world_size) != trainer.world_size
        is_same_batch = has_other_ranks and sizes and whole_batches(before) == whole_batches(found)
        return [*free, *sizes, "accumulate_grad_batches"] if is_same_batch else free

    directories = (str(one.dirpath) for one in trainer.checkpoint_callbacks if getattr(one, "dirpath", None))
    place = next(directories, str(trainer.default_root_dir))
    return Training(_flat("", found), length, place, module, loader, may_differ)


def _flat(prefix: str, values: Any) -> dict[str, Any]:
    """The plain values among them. What an object shows of itself may differ from one start to the next."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        is_record = is_a(value, "argparse", "Namespace") or hasattr(type(value), "__dataclass_fields__")
        value = getattr(value, "__dict__", value) if is_record else value
        if isinstance(value, Mapping):
            with contextlib.suppress(Exception):
                found |= _flat(f"{prefix}{name}.", value)
        elif isinstance(value, PurePath):
            found[f"{prefix}{name}"] = str(value)
        else:
            with contextlib.suppress(TypeError, ValueError):
                found[f"{prefix}{name}"] = json.loads(json.dumps(value, allow_nan=False))
    return found
