"""safetensors."""

from typing import Any

from .. import models
from ..hook import Call, Hook, Use


def _opened(call: Call) -> Any:
    return call.args[1] if len(call.args) > 1 else call["filename"]


def _by_its_names(call: Call, use: Use) -> None:
    use.is_model = models.are_parameters(call.args[0].keys()) or None


HOOKS = [
    Hook("safetensors.torch:save_file", "save", "filename", "safetensors", obj="tensors"),
    Hook("safetensors.numpy:save_file", "save", "filename", "safetensors", obj="tensor_dict"),
    Hook("safetensors.flax:save_file", "save", "filename", "safetensors", obj="tensors"),
    *(Hook(f"safetensors.{one}:load_file", "load", "filename", "safetensors") for one in ("torch", "numpy", "flax")),
    Hook("safetensors.torch:save_model", "save", "filename", "safetensors", obj="model"),
    Hook("safetensors.torch:load_model", "load", "filename", "safetensors", obj="model"),
    # The file is open before `__init__` hears of it, so this cannot be redirected.
    Hook("safetensors:safe_open.__init__", "load", _opened, "safetensors", refine=_by_its_names),
]
