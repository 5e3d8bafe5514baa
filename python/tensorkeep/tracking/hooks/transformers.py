"""Transformers: its models. The hooks for its `Trainer` are in `transformers_trainer`."""

import functools
import os
from typing import Any

from ..hook import Call, Hook, Use
from . import hub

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
    hub.locate(call, use, filter(None, [call["gguf_file"], *_ALWAYS_FETCHED, "pytorch_model.bin"]))


_hook = functools.partial(Hook, framework="transformers", is_model=True)

HOOKS = [
    _hook("transformers.modeling_utils:PreTrainedModel.save_pretrained", "save", _written),
    _hook("transformers.modeling_utils:PreTrainedModel.from_pretrained", "load", _SOURCE, refine=_loaded),
    # This reads the config before it calls the above, and `inputs` must redirect that too.
    _hook("transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained", "load", _SOURCE, refine=_loaded),
]
