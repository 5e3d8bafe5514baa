"""Sentence Transformers. All its kinds of model save and load through one base class."""

import functools
import json
from pathlib import Path

from ..hook import Call, Hook, Use
from . import hub


def _loaded(call: Call, use: Use) -> None:
    hub.locate(call, use, ["modules.json", "config.json"], cache="cache_folder")
    _with_modules(use)


def _resumed(call: Call, use: Use) -> None:
    use.obj = call["self"].model
    _with_modules(use)


def _with_modules(use: Use) -> None:
    # A plain Transformers model has no such list.
    if (modules := Path(use.target, "modules.json")).is_file():
        hub.add_subfolders(use, (module["path"] for module in json.loads(modules.read_bytes())))


_MODEL = "sentence_transformers.base.model:BaseModel"
_TRAINER = "sentence_transformers.base.trainer:BaseTrainer"
_hook = functools.partial(Hook, framework="sentence-transformers", is_model=True)

HOOKS = [
    _hook(f"{_MODEL}.save", "save", "path"),
    # By now the constructor has completed a short hub id, and chosen the cache and the revision.
    _hook(f"{_MODEL}._load_modules", "load", "model_name_or_path", obj="self", refine=_loaded),
    # Not to be redirected: the optimizer and the step would still come from the directory that was named.
    _hook(f"{_TRAINER}._load_from_checkpoint", "load", lambda call: call["checkpoint_path"], refine=_resumed),
]
