"""Accelerate, whose saves would otherwise be a record for each file."""

import functools
from typing import Any

from ..hook import Call, Hook, Use


def _written(parameter: str, call: Call) -> Any:
    return call[parameter] if call["self"].is_main_process else None


def _saved_state(call: Call, use: Use) -> None:
    accelerator = call["self"]
    if accelerator.is_main_process and accelerator.project_configuration.automatic_checkpoint_naming:
        use.target, use.whole = call.result, True


_ACCELERATOR = "accelerate.accelerator:Accelerator"
_hook = functools.partial(Hook, framework="accelerate", is_model=True)

HOOKS = [
    _hook(f"{_ACCELERATOR}.save_model", "save", functools.partial(_written, "save_directory")),
    _hook(f"{_ACCELERATOR}.save_state", "save", functools.partial(_written, "output_dir"), refine=_saved_state),
    # Only here is the directory known if `load_state` chose it. That reads more from it, so there is no redirecting.
    _hook("accelerate.checkpointing:load_accelerator_state", "load", lambda call: call["input_dir"]),
    Hook("accelerate.checkpointing:load_custom_state", "quiet"),
]
