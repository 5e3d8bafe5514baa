"""Refuses the versions and settings of a `Trainer` that an attached one could not honour, or warns of them."""

import inspect
import threading
from typing import Any

from ...errors import Unsupported
from .._saver import log, require
from . import _sharded

_OLDEST = (4, 57)

_PRIVATE = {
    "_save_checkpoint": ("self", "model", "trial"),
    "_maybe_log_save_evaluate": ("self", "tr_loss"),
    "_get_output_dir": ("self", "trial"),
    "_save_optimizer_and_scheduler": ("self", "output_dir"),
    "_load_from_checkpoint": ("self", "resume_from_checkpoint"),
    "_load_optimizer_and_scheduler": ("self", "checkpoint"),
    "_load_rng_state": ("self", "checkpoint"),
    "_load_best_model": ("self",),
    "get_batch_samples": ("self",),
    "set_initial_training_values": ("self",),
    "train": ("self", "resume_from_checkpoint", "trial"),
}


def can_take_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def check(trainer: Any, library: Any) -> None:
    name = f"transformers {library.__version__}"
    if tuple(map(int, library.__version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise Unsupported(f"{name} is too old: tensorkeep needs {oldest} or later\nhint: upgrade transformers")
    for method, parameters in _PRIVATE.items():
        require(library.Trainer, method, *parameters, library=name)
    _refuse_bypass(trainer, library.Trainer)


def _refuse_bypass(trainer: Any, stock: type) -> None:
    settings = trainer.args
    refused = {
        "a model that Transformers has sharded": getattr(trainer, "is_distributed_loading_by_transformers", False),
        "XLA": settings.device.type == "xla",
        "save_on_each_node": settings.save_on_each_node,
    }
    for name in (name for name, is_used in refused.items() if is_used):
        raise Unsupported(
            f"cannot attach to a trainer with {name}, whose ranks write their own files\n"
            "hint: use DDP, FSDP or DeepSpeed, or record the files with tensorkeep.track"
        )
    if settings.push_to_hub and settings.hub_strategy != "end":
        raise Unsupported('checkpoints in a store cannot be pushed to the hub\nhint: set hub_strategy="end"')
    below = type(trainer).__mro__[: type(trainer).__mro__.index(stock)]
    for owner in (trainer, *below):
        method = vars(owner).get("_save_checkpoint")
        code = getattr(inspect.unwrap(method), "__code__", None) if method else None
        if method and (owner is trainer or not code or not {"super", "_save_checkpoint"} <= set(code.co_names)):
            raise Unsupported(
                f"{getattr(owner, '__name__', 'this trainer')} has a _save_checkpoint that would bypass tensorkeep\n"
                "hint: have a subclass call super()._save_checkpoint(model, trial)"
            )


def warn_of_unsaved(trainer: Any) -> None:
    """Some trainers hold state that their own checkpoints leave out."""
    settings = trainer.args
    reuses = (getattr(settings, "steps_per_generation", None) or 1) * (getattr(settings, "num_iterations", None) or 1)
    if settings.gradient_accumulation_steps % reuses:
        log.warning(
            "completions that are reused for several steps are not saved, so a resume may generate new ones\n"
            "hint: for an exact resume, have steps_per_generation * num_iterations divide gradient_accumulation_steps"
        )
    if getattr(settings, "sync_ref_model", False):
        log.warning(
            "the reference model changes with sync_ref_model and is not saved, so a resume goes back to the first one\n"
            "hint: for an exact resume, turn sync_ref_model off"
        )
    if not _sharded.kind_of(trainer):
        saved = {id(one) for one in trainer.model.parameters()}
        trained = (one for group in getattr(trainer.optimizer, "param_groups", ()) for one in group["params"])
        if others := [one for one in trained if id(one) not in saved and one.requires_grad]:
            log.warning(
                "%d of the optimizer's parameters are not in the model, so a resume does not restore them\n"
                "hint: if they belong to the loss, make it a submodule of the model, or use a loss without parameters",
                len(others),
            )
