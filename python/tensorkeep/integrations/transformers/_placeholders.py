"""The directory that a trainer loads from. Its tensor files are empty, and their bytes come from the store."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import internal
from ..._engine import Folder, Reader
from ...errors import TensorkeepError
from ...records import Checkpoint
from ...state.decode import Decoder
from ...store import Store
from ...tracking import patch
from .._pointer import Pointer
from ._directories import POINTER, SCRATCH, read_pointer, write_pointer

_LOADING = (
    "train",
    "_inner_training_loop",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_best_model",
)
_KNOWN_LIBRARIES = ("transformers", "trl", "sentence_transformers")


def can_serve(trainer: Any) -> bool:
    """A subclass may read the files in any way. After running out of memory, a trainer reads them again much later."""
    owners = (owner for owner in type(trainer).__mro__ for name in _LOADING if name in vars(owner))
    # The classes that `attach` adds pose as the trainer's own.
    libraries = {owner.__module__.partition(".")[0] for owner in owners if "_is_tensorkeeps" not in vars(owner)}
    return libraries <= set(_KNOWN_LIBRARIES) and not trainer.args.auto_find_batch_size


def _decode(reader: Reader) -> Any:
    decoder = Decoder(reader, "cpu", allow_pickle=False)
    build = decoder.plan(reader.tree(), "")
    decoder.read()
    return build()


def _open(directory: Path) -> Folder | None:
    pointer = read_pointer(directory)
    return internal.folder(Store(pointer.store), pointer.id, weights_only=False) if pointer and pointer.id else None


def is_readable(directory: Path) -> bool:
    """On several machines, only rank 0 may see the store."""
    try:
        return not (directory / POINTER).exists() or _open(directory) is not None
    except TensorkeepError:
        return False


class Placeholders:
    def __init__(self) -> None:
        self._read: dict[Path, Any] = {}

    def write(self, store: Store, checkpoint: Checkpoint, folder: Folder, directory: Path) -> list[str]:
        """Returns the names of the empty files."""
        directory.mkdir(parents=True)
        folder.write_without_weights(directory)
        names = [name for name in folder.names() if not (directory / name).exists()]
        for file in (directory / name for name in names):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        write_pointer(directory, Pointer(store.location, checkpoint.run, checkpoint.step, id=checkpoint.id), directory)
        return names

    def read_ahead(self, folder: Folder, directory: Path, names: list[str]) -> None:
        """Damage shows now, while an earlier checkpoint can still be taken instead."""
        self._read = {directory / name: _decode(folder.reader(name)) for name in names}

    def forget(self) -> None:
        self._read = {}

    @contextlib.contextmanager
    def filled(self) -> Iterator[None]:
        """While this lasts, torch and safetensors load a placeholder as they would the real file."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.forget)
            for module, name in ("safetensors.torch", "load_file"), ("torch", "load"):
                stack.callback(patch.wrap(*patch.find(importlib.import_module(module), name), self._load))
            yield

    def _load(self, load: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[0] if args else kwargs.get("filename", kwargs.get("f"))
        file = Path(given) if isinstance(given, str | os.PathLike) else Path()
        if SCRATCH not in file.parts or not file.is_file() or file.stat().st_size:
            return load(*args, **kwargs)
        if file in self._read:
            return self._read.pop(file)
        directory = next((parent for parent in file.parents if (parent / POINTER).is_file()), None)
        if directory is None or (folder := _open(directory)) is None:
            return load(*args, **kwargs)
        return _decode(folder.reader(file.relative_to(directory).as_posix()))
