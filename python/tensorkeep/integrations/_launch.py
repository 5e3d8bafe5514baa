"""The script's side of `tensorkeep run --resume`: it gives each training of the script a run of its own."""

import contextlib
import functools
import importlib
import json
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .. import arguments
from ..errors import Conflict
from ..store import Store
from ..tracking.hook import Call, Hook
from ..tracking.imports import ImportWatcher
from ..tracking.installer import Installer
from . import _fingerprint
from ._comparison import DATA, STAGES, Earlier, Training, compare, refusal

log = logging.getLogger("tensorkeep")

VARIABLE = "TENSORKEEP_RESUME"
"""A JSON object with the `store`, `run` and `mirror`, and a `directory` that all processes of this start share."""

LONGEST_UNSAVED = 600.0
"""In seconds. After that a trainer saves, whatever its own schedule is."""


@dataclass(frozen=True)
class Choice:
    run: str
    own: dict[str, Any]
    """For `Saver.own`, so that the next start knows this training again."""
    is_finished: bool
    """Whether its last checkpoint ended training, and its length has not grown since."""
    is_resuming: bool
    """Whether training goes on from the run's newest checkpoint, and not from one that the script names."""
    earlier_runs: list[str]
    """Those that this start has given to other trainings."""


class Launch:
    def __init__(self, store: str | Store, run: str, mirror: str | None, directory: str | Path) -> None:
        self.store, self.run, self.mirror = store if isinstance(store, Store) else Store(store), run, mirror
        self._directory = Path(directory)
        # When torchrun starts its workers again, they begin with the script's first trainer again.
        self._claims = self._directory / f"claims-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._locks: dict[str, IO[bytes]] = {}
        self._presence: dict[int, IO[bytes]] = {}
        self._stages: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        """For each module that has been trained, the length of each of those trainings, by run."""

    def note_attached(self) -> None:
        """The launcher then sends this process the signals to stop, which `torchrun` and its like would not."""
        self._tell("attached")
        if sys.platform != "win32" and os.getpid() not in self._presence:
            fcntl = importlib.import_module("fcntl")
            with contextlib.suppress(OSError):
                file = self._presence[os.getpid()] = (self._directory / f"process-{os.getpid()}").open("ab")
                # Unlike with `flock`, a forked child does not inherit this lock.
                fcntl.lockf(file, fcntl.LOCK_EX)

    def note_preempted(self) -> None:
        self._tell("preempted")

    def _tell(self, word: str) -> None:
        # A daemon may outlive the launcher and its directory.
        with contextlib.suppress(OSError):
            (self._directory / word).touch()

    def note_finished(self, run: str, model: Any, own: Mapping[str, Any]) -> None:
        """No later training of this start gets the run. Without this, only the end of the process frees it."""
        if lock := self._locks.pop(run, None):
            with lock:
                lock.write(b"finished")
            for module in _with_parameters(model):
                self._stages.setdefault(module, {})[run] = json.loads(own["training"])["length"]

    def choose(self, training: Training, is_resuming: bool = True, named_run: str | None = None) -> Choice:
        """Call it on rank 0 alone. With `is_resuming=False`, the script names its own checkpoint, and may differ.

        If that is the last one of `named_run`, and this training is that run's, it is a resume like any other.
        """
        stages = (self._stages.get(module, {}) for module in _with_parameters(training.model))
        settings = {**training.settings, **_fingerprint.settings_of_model(training.model)}
        identity = {
            "settings": json.loads(arguments.config(settings)),
            "length": {name: None if (limit or 0) < 0 else limit for name, limit in training.length.items()},
            "place": training.place,
            "model": _fingerprint.of_model(training.model),
            "data": _fingerprint.of_data(training.data),
            "stages": {run: length for one in stages for run, length in one.items()},
        }
        self._claims.mkdir(parents=True, exist_ok=True)
        with open(self._claims / "all", "ab") as turn:
            _lock(turn, wait=True)
            earlier_runs = [self._name(number) for number in self._claimed()]
            number, earlier = self._find(training, identity, is_resuming)
            run = self._name(number)
            if run not in self._locks:
                self._locks[run] = self._claim(number)
                _lock(self._locks[run], wait=True)
        if earlier and earlier.changes:
            if run == named_run:
                log.warning(
                    "run %r goes on from the checkpoint that the script names, with other settings%s",
                    run,
                    earlier.lines,
                )
            earlier = None
        is_resuming = is_resuming or bool(earlier and run == named_run)
        is_finished = bool(is_resuming and earlier and earlier.has_ended and not earlier.has_grown)
        if is_finished:
            log.warning(
                "run %r has finished%s, so its final state is restored, and nothing is trained\n"
                "hint: to train on, allow more steps or epochs; give a new experiment another --name",
                *(run, " in another output directory" if earlier and earlier.has_moved else ""),
            )
        return Choice(run, {"training": json.dumps(identity)}, is_finished, is_resuming, earlier_runs)

    def _name(self, number: int) -> str:
        return self.run if number == 1 else f"{self.run}.trainer-{number}"

    def _claim(self, number: int) -> IO[bytes]:
        return open(self._claims / str(number), "ab", buffering=0)

    def _is_claimed(self, number: int) -> bool:
        with self._claim(number) as claim:
            return claim.tell() > 0 or not _lock(claim, wait=False)

    def _claimed(self) -> set[int]:
        return set(filter(self._is_claimed, (int(path.name) for path in self._claims.iterdir() if path.name.isdigit())))

    def _find(self, training: Training, identity: dict[str, Any], is_resuming: bool) -> tuple[int, Earlier | None]:
        """A script may skip the folds that it has finished, so a training is known by what it is, not by its turn."""
        stores = [self.store, *([Store(self.mirror)] if self.mirror else [])]
        pattern = re.compile(rf"{re.escape(self.run)}\.trainer-(\d+)")
        numbers = {int(match[1]) for store in stores for run in store.runs() if (match := pattern.fullmatch(run.name))}
        claimed = self._claimed()
        # The script may have caught an error, and now try the same training again.
        failed = {number for number in claimed if self._name(number) in self._locks}
        free = (numbers | {1, max(numbers | claimed | {1}) + 1}) - claimed
        found = {number: compare(stores, self._name(number), training, identity) for number in free | failed}
        same = [(one.has_moved, number) for number, one in found.items() if one and not one.changes]
        # After an error, a training in another directory is a sweep's next trial.
        if same := [(has_moved, number) for has_moved, number in same if not (has_moved and number in failed)]:
            return min(same)[1], found[min(same)[1]]
        for number in sorted(free):
            # A run that this start has gone past is not the one that is meant.
            earlier, is_ahead = found[number], number > max(claimed, default=0)
            if earlier is None or (is_ahead and not is_resuming):
                return number, earlier
            may_be_skipped = earlier.has_ended and (earlier.has_moved or list(earlier.changes) == [DATA])
            may_be_skipped |= STAGES in earlier.changes
            if is_ahead and not may_be_skipped:
                raise refusal(self._name(number), earlier)
            if is_ahead:
                changed = ", ".join(earlier.changes)
                log.warning("run %r differs in %s, so it is not resumed", self._name(number), changed)
        raise Conflict(f"no name is free for a further trainer of {self.run!r}\nhint: give another --name")


def _with_parameters(model: Any) -> list[Any]:
    """A module that is a dataclass may have no hash."""
    modules = model.modules() if model is not None else ()
    return [one for one in modules if one._parameters and isinstance(one, Hashable)]


def _lock(file: IO[bytes], wait: bool) -> bool:
    """It ends with the file or its process. Windows has none, so there only finished trainings hold their runs."""
    if sys.platform == "win32":
        return True
    fcntl = importlib.import_module("fcntl")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


@functools.cache
def current() -> Launch:
    return Launch(**json.loads(os.environ[VARIABLE]))


_TRANSFORMERS = "transformers", "train", "resume_from_checkpoint"
_LIGHTNING = "lightning", "fit", "ckpt_path"
_TRAINERS = {
    "transformers.trainer:Trainer.train": _TRANSFORMERS,
    "lightning.pytorch.trainer.trainer:Trainer.fit": _LIGHTNING,
    "pytorch_lightning.trainer.trainer:Trainer.fit": _LIGHTNING,
}
"""For each method: its integration, the function of that which stands in for it, and its checkpoint's parameter."""


def _train(hook: Hook, original: Callable[..., Any], call: Call) -> Any:
    integration, function, source = _TRAINERS[hook.function]

    def stock(checkpoint: object) -> Any:
        call[source] = checkpoint
        return original(*call.args, **call.kwargs)

    launched = importlib.import_module(f".{integration}._launched", __package__)
    return getattr(launched, function)(current(), call["self"], stock, call[source])


_INTEGRATIONS = {"transformers": "transformers", "lightning.pytorch": "lightning", "pytorch_lightning": "lightning"}


def _import_integration(name: str) -> None:
    importlib.import_module(f".{name}", __package__)


def install() -> Installer:
    """Imports no library."""
    installer = Installer(_train)
    installer.add(Hook(function, "quiet") for function in _TRAINERS)
    # Before it trains, a script may load its model from one of its checkpoints.
    watcher = ImportWatcher(lambda name: _import_integration(_INTEGRATIONS[name]))
    watcher.names |= _INTEGRATIONS.keys()
    watcher.start()
    return installer
