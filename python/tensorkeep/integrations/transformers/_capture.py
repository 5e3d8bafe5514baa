"""Takes the tensors that the trainer is about to write, and leaves its small files to be written as ever."""

import contextlib
import copy
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...live.handles import Settings
from ...tracking import patch


@contextlib.contextmanager
def tensor_files(directory: Path, with_copy: bool) -> Iterator[dict[str, Any]]:
    """What would have gone into the weights' and the optimizer's files in `directory`, by their names there."""
    taken: dict[str, Any] = {}

    def take(path: object, value: Any) -> bool:
        if not (isinstance(path, str | os.PathLike) and Path(path).is_relative_to(directory)):
            return False
        taken[Path(path).relative_to(directory).as_posix()] = copy.deepcopy(value) if with_copy else value
        return True

    def take_weights(tensors: Any, filename: Any, metadata: Any = None, **others: Any) -> bool:
        # An export writes this metadata and no other.
        return metadata == {"format": "pt"} and not others and take(filename, dict(tensors))

    def take_optimizer(obj: Any, f: Any, *_: Any, **__: Any) -> bool:
        return isinstance(f, str | os.PathLike) and Path(f).name == "optimizer.pt" and take(f, obj)

    def unless(takes: Callable[..., bool]) -> patch.Around:
        return lambda write, args, kwargs: None if takes(*args, **kwargs) else write(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for module, name, takes in ("safetensors.torch", "save_file", take_weights), ("torch", "save", take_optimizer):
            stack.callback(patch.wrap(*patch.find(importlib.import_module(module), name), unless(takes)))
        yield taken


@contextlib.contextmanager
def without_tokens(settings: Any) -> Iterator[None]:
    """The trainer pickles its arguments into each checkpoint, and a store is shared more widely than a token."""
    tokens = {name: token for name in ("hub_token", "push_to_hub_token") if (token := getattr(settings, name, None))}
    vars(settings).update(dict.fromkeys(tokens))
    try:
        yield
    finally:
        vars(settings).update(tokens)


def small_files(directory: Path) -> dict[str, bytes]:
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def entries(tensors: dict[str, Any], small: dict[str, bytes]) -> dict[str, Any]:
    """A state that exports to the directory: `files` has each file's bytes, or the name of its entry."""
    names = {file: file.rpartition(".")[0].replace("/", ".") for file in tensors}
    return {names[file]: Settings(value) for file, value in tensors.items()} | {"files": names | small}
