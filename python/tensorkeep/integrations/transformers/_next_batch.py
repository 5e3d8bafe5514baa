"""Resumes exactly when a dataset or a collator draws random numbers, as masking for a language model does.

A prepared loader is one batch ahead. So that batch drew its numbers before the save, and must draw them again.
"""

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...tracking import patch
from .._saver import log

_Streams = tuple[Any, Any, Any]


def _capture() -> _Streams:
    name, key, *rest = sys.modules["numpy"].random.get_state()
    return random.getstate(), (name, key.tobytes(), *rest), sys.modules["torch"].get_rng_state().numpy().tobytes()


def _restore(streams: _Streams) -> None:
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    python, (name, key, *rest), of_torch = streams
    random.setstate(python)
    numpy.random.set_state((name, numpy.frombuffer(key, "uint32"), *rest))
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))


def _file(directory: str | Path, trainer: Any) -> Path:
    return Path(directory, f"rng_state_next_batch_{trainer.args.process_index}.pth")


def warn_of_workers(trainer: Any) -> None:
    """Only `drill` can tell whether any other collator or dataset draws in its workers."""
    collator = trainer.data_collator
    if getattr(collator, "mlm", False) and (trainer.args.dataloader_num_workers or getattr(collator, "seed", None)):
        log.warning(
            "after a resume within an epoch, the masked tokens will differ from those of an uninterrupted run\n"
            "hint: for an exact resume, set dataloader_num_workers=0, and give the collator no seed of its own"
        )


class NextBatch:
    def __init__(self) -> None:
        self._is_for_training = False
        self._drew_from: _Streams | None = None
        """The streams before the last batch was made, if that drew from them."""
        self._replay: tuple[_Streams, Callable[[], None]] | None = None
        self.has_loaded_streams = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        fetch = importlib.import_module("torch.utils.data._utils.fetch")
        undo = patch.wrap(*patch.find(fetch, "_MapDatasetFetcher.fetch"), self._fetch)
        try:
            yield
        finally:
            undo()

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        self._is_for_training = True
        try:
            yield
        finally:
            self._is_for_training = False

    def _fetch(self, fetch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_for_training or sys.modules["torch"].utils.data.get_worker_info():
            return fetch(*args, **kwargs)
        replay, self._replay = self._replay, None
        if replay:
            _restore(replay[0])
        before = _capture()
        batch = fetch(*args, **kwargs)
        self._drew_from = None if before == _capture() else before
        if replay:
            replay[1]()
            self.has_loaded_streams = True
        return batch

    def save(self, trainer: Any, directory: Path) -> None:
        if self._drew_from and trainer.state.epoch % 1 and not trainer.args.save_only_model:
            directory.mkdir(exist_ok=True)
            sys.modules["torch"].save(self._drew_from, _file(directory, trainer))

    def load(self, trainer: Any, directory: str) -> None:
        if (file := _file(directory, trainer)).is_file() and not trainer.args.ignore_data_skip:
            streams = sys.modules["torch"].load(file, weights_only=True)
            self._replay = streams, lambda: trainer._load_rng_state(directory)
