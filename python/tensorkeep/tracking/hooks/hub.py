"""What the libraries of the Hugging Face hub share: a source is a local directory, or the id of a repository."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from ...errors import NotFound
from ..hook import Call, Use


def written(call: Call) -> Any:
    """The directory of a `save_pretrained`, if this process fills it."""
    # Given a file, some only log an error and return.
    writes = call["is_main_process"] in (None, True) and not os.path.isfile(call["save_directory"])
    return call["save_directory"] if writes else None


def locate(call: Call, use: Use, landmarks: Iterable[str], cache: str = "cache_dir") -> None:
    """Points `use` at the directory that a load read. In the hub's cache, that is where one of the `landmarks` is."""
    if use.target is None or os.path.isfile(use.target):
        return
    subfolder = call["subfolder"] or ""
    if os.path.isdir(use.target):
        use.target = os.path.join(use.target, subfolder) if subfolder else use.target
        return
    use.name = os.fspath(use.target)
    files = [os.path.join(subfolder, name) for name in landmarks]
    use.target = _in_cache(use.name, files, call[cache], call["revision"])
    commit = use.target.rpartition(f"{os.sep}snapshots{os.sep}")[2].split(os.sep)[0]
    use.url = f"hf://{use.name}@{commit}/{subfolder}".rstrip("/")


def _in_cache(repository: str, files: list[str], cache: Any, revision: Any) -> str:
    """Asks no server."""
    look_up = sys.modules["huggingface_hub"].try_to_load_from_cache
    for file in files:
        found = look_up(repository, file, cache_dir=cache, revision=getattr(revision, "resolved", revision))
        if isinstance(found, str):
            return os.path.dirname(found)
    raise NotFound(f"the files of {repository} are not in the hub's cache, so it is not recorded as an input")


def add_subfolders(use: Use, subfolders: Iterable[str]) -> None:
    """Makes a load count these besides the top-level files. Others may hold checkpoints or logs."""
    wanted = {name.partition("/")[0] for name in subfolders}
    with os.scandir(use.target) as entries:
        use.files = sorted(entry.name for entry in entries if entry.is_file() or entry.name in wanted)
