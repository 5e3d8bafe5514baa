"""TensorFlow: SavedModels, and checkpoints, which are several files with one prefix."""

import functools
import glob
import os
import re
import sys
from typing import Any

from ..hook import Call, Hook, Use
from .paths import refuse_remote

_IN_SAVED_MODEL = ("saved_model.", "fingerprint.pb", "keras_metadata.pb", "variables", "assets", "debug")


def as_saved_model(call: Call, use: Use) -> None:
    """Picks the entries by name, since a SavedModel is no good without its subfolders. Leaves other formats alone."""
    refuse_remote(call, use)
    directory = os.fsdecode(use.target).removeprefix("file://")
    names = os.listdir(directory) if os.path.isdir(directory) else []
    if any(name.startswith("saved_model.") for name in names):
        use.files = sorted(name for name in names if name.startswith(_IN_SAVED_MODEL))


def _as_checkpoint(call: Call, use: Use) -> None:
    refuse_remote(call, use)
    prefix = os.path.abspath(os.fsdecode(use.target).removeprefix("file://"))
    if not os.path.isfile(index := f"{prefix}.index"):
        # `restore` also reads a SavedModel, and the single file of the oldest format.
        as_saved_model(call, use)
        return
    use.target, use.name = os.path.split(prefix)
    shards = glob.glob(f"{glob.escape(use.name)}.data-?????-of-?????", root_dir=use.target)
    # Under the path of their directory, all its checkpoints would count as versions of one file.
    use.url, use.files = index, [os.path.basename(index), *sorted(shards)]


def _prefix(call: Call) -> Any:
    """An asynchronous write is seen again, in the thread that carries it out."""
    return None if getattr(call["options"], "experimental_enable_async_checkpoint", False) else call["file_prefix"]


def _written(call: Call, use: Use) -> None:
    # Within a `tf.function` the result is a tensor, and nothing has been written yet.
    use.target = call.result if use.target is not None and isinstance(call.result, str) else None
    if use.target is not None:
        # `save` and a manager end the prefix with the checkpoint's number.
        number = re.search(r"-(\d{1,18})$", use.target)
        use.step = int(number[1]) if number else None
        _as_checkpoint(call, use)


def _read(call: Call, use: Use) -> None:
    # A manager with no checkpoint yet gives `None`, which restores nothing.
    if use.target is not None:
        _as_checkpoint(call, use)


def _read_instead(call: Call, directory: str) -> None:
    indexes = glob.glob(os.path.join(glob.escape(directory), "*.index"))
    call["save_path"] = indexes[0].removesuffix(".index") if len(indexes) == 1 else directory


def _announce_deletion(call: Call) -> None:
    """A manager deletes old checkpoints in native code, so the event that Python would raise is raised here."""
    if call["filespec"].endswith(".index"):
        sys.audit("os.remove", call["filespec"], -1)


_CHECKPOINT = "tensorflow.python.checkpoint.checkpoint:Checkpoint"
_hook = functools.partial(Hook, framework="tensorflow", is_model=True)

HOOKS = [
    _hook("tensorflow.python.saved_model.save:save", "save", "export_dir", refine=as_saved_model),
    _hook("tensorflow.python.saved_model.load:load", "load", "export_dir", refine=as_saved_model),
    # `write`, `save` and `CheckpointManager.save` all end here.
    _hook(f"{_CHECKPOINT}._write", "save", _prefix, refine=_written),
    *(
        _hook(f"{_CHECKPOINT}.{name}", "load", "save_path", obj="self", refine=_read, redirect=_read_instead)
        for name in ("read", "restore")
    ),
    Hook("tensorflow.python.checkpoint.checkpoint_management:_delete_file_if_exists", "note", note=_announce_deletion),
]
