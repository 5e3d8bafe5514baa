"""Transformers: its models. The hooks for its `Trainer` are in `transformers_trainer`."""

import functools
import os
import sys
from typing import Any

from ...errors import NotFound
from ..hook import Call, Hook, Use

_SOURCE = "pretrained_model_name_or_path"
_ALWAYS_FETCHED = ("config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json")


def _written(call: Call) -> Any:
    is_main = call["is_main_process"] in (None, True)
    writes = getattr(call["self"], "should_save_on_this_rank", bool)(is_main)
    # Given a file, it logs an error and returns.
    return call["save_directory"] if writes and not os.path.isfile(call["save_directory"]) else None


def _loaded(call: Call, use: Use) -> None:
    if isinstance(use.obj, tuple):
        use.obj = use.obj[0]
    if use.target is None or os.path.isfile(use.target):
        return
    subfolder = call["subfolder"] or ""
    if os.path.isdir(use.target):
        use.target = os.path.join(use.target, subfolder) if subfolder else use.target
        return
    use.name = os.fspath(use.target)
    use.target = _in_hub_cache(call, use.name, subfolder)
    commit = use.target.rpartition(f"{os.sep}snapshots{os.sep}")[2].split(os.sep)[0]
    use.url = f"hf://{use.name}@{commit}/{subfolder}".rstrip("/")


def _in_hub_cache(call: Call, repository: str, subfolder: str) -> str:
    """Asks no server."""
    look_up = sys.modules["huggingface_hub"].try_to_load_from_cache
    revision = getattr(call["revision"], "resolved", call["revision"])
    for name in filter(None, [call["gguf_file"], *_ALWAYS_FETCHED, "pytorch_model.bin"]):
        found = look_up(repository, os.path.join(subfolder, name), cache_dir=call["cache_dir"], revision=revision)
        if isinstance(found, str):
            return os.path.dirname(found)
    raise NotFound(f"the files of {repository} are not in the hub's cache, so it is not recorded as an input")


_hook = functools.partial(Hook, framework="transformers", is_model=True)

HOOKS = [
    _hook("transformers.modeling_utils:PreTrainedModel.save_pretrained", "save", _written),
    _hook("transformers.modeling_utils:PreTrainedModel.from_pretrained", "load", _SOURCE, refine=_loaded),
    # This reads the config before it calls the above, and `inputs` must redirect that too.
    _hook("transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained", "load", _SOURCE, refine=_loaded),
]
