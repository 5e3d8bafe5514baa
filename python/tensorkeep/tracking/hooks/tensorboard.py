"""The scalars of TensorBoard's `SummaryWriter`, in torch and in tensorboardX."""

import os
import weakref
from typing import Any

from ... import lineage_link
from ..hook import Call, Hook, Logged

_first_directories: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()
"""For each tracked run, the directory in which each tag was first written."""


def _name(writer: Any, tag: str) -> str:
    """Scripts draw two curves in one plot by writing one tag into two directories."""
    directory = os.path.normpath(getattr(writer, "log_dir", None) or getattr(writer, "logdir", None) or ".")
    first = _first_directories.setdefault(lineage_link.tracked, {}).setdefault(tag, directory)
    return tag if directory == first else f"{os.path.basename(directory)}/{tag}"


def _step(call: Call) -> int | None:
    return None if call["global_step"] is None else int(call["global_step"])


def _scalar(call: Call) -> Logged:
    return {_name(call["self"], call["tag"]): call["scalar_value"]}, _step(call)


def _scalars(call: Call) -> Logged:
    values = call["tag_scalar_dict"].items()
    return {_name(call["self"], f"{call['main_tag']}/{tag}"): value for tag, value in values}, _step(call)


HOOKS = [
    Hook(f"{module}:SummaryWriter.{method}", "log", logged=logged)
    for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer")
    for method, logged in (("add_scalar", _scalar), ("add_scalars", _scalars))
]
