"""PEFT. `AutoPeftModel` has no hook, so that its loads of the base and of the adapter are both seen."""

import functools

from ..hook import Call, Hook, Use
from . import hub


def _loaded(call: Call, use: Use) -> None:
    hub.locate(call, use, ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])


def _no_model(_: Call, use: Use) -> None:
    use.target = None


_MODEL = "peft.peft_model:PeftModel"
_hook = functools.partial(Hook, framework="peft", is_model=True)

HOOKS = [
    _hook(f"{_MODEL}.save_pretrained", "save", hub.written),
    _hook(f"{_MODEL}.from_pretrained", "load", "model_id", refine=_loaded),
    _hook(f"{_MODEL}.load_adapter", "load", "model_id", obj="self", refine=_loaded),
    _hook("peft.mixed_model:PeftMixedModel.from_pretrained", "load", "model_id", refine=_loaded),
    # The config names the base, so `inputs` must redirect it too.
    _hook("peft.config:PeftConfigMixin.from_pretrained", "load", "pretrained_model_name_or_path", refine=_no_model),
]
