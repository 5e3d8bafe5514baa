"""The `Trainer` of Transformers: `attach(trainer, store, run)`, and then `train` as usual."""

import importlib
import inspect
from typing import Any, Literal

from ... import lineage_link
from ...errors import Conflict, Unsupported
from ...keep import Keep, rules_of
from ...store import Location, Store
from .._saver import Saver, require
from ._directories import is_pointer
from ._session import Session
from ._trainer import class_for

__all__ = ["attach"]

_PRIVATE = {
    "_save_checkpoint": ("self", "model", "trial"),
    "_get_output_dir": ("self", "trial"),
    "_load_best_model": ("self",),
    "_finalize_training": ("self",),
    "train": ("self", "resume_from_checkpoint", "trial"),
}

lineage_link.pointer_tests.append(is_pointer)


def attach(
    trainer: Any, store: Store | Location | None, run: str, *, keep: Keep | Literal["all"] | None = None, **options: Any
) -> None:
    """Makes `trainer` save its checkpoints into a run, in the background, and resume from there.

    Args:
        trainer: A `Trainer`, or an instance of a subclass.
        store: A directory or a `Store`.
        run: The run's name.
        keep: Takes the place of `save_total_limit`. The trainer's best checkpoint stays in any case.
        options: `background`, `mirror`, `restart`, `config`, `labels` and `tags`, as for a `Checkpointer`.
    """
    library = importlib.import_module("transformers")
    if not isinstance(trainer, library.Trainer):
        raise Unsupported(f"cannot attach to a {type(trainer).__name__}\nhint: give a Trainer of Transformers")
    if hasattr(trainer, "_tensorkeep"):
        raise Conflict("this trainer is attached already\nhint: attach each trainer once")
    for name, parameters in _PRIVATE.items():
        require(library.Trainer, name, *parameters, library=f"transformers {library.__version__}")
    _refuse_bypass(trainer, library.Trainer)
    if keep is not None:
        rules_of(keep)
    trainer._tensorkeep = Session(Saver(store, run, options), keep)
    trainer.__class__ = class_for(type(trainer), library)


def _refuse_bypass(trainer: Any, stock: type) -> None:
    settings = trainer.args
    refused = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        "a model that Transformers has sharded": getattr(trainer, "is_distributed_loading_by_transformers", False),
        "XLA": settings.device.type == "xla",
        "save_on_each_node": settings.save_on_each_node,
    }
    for name in (name for name, is_used in refused.items() if is_used):
        raise Unsupported(
            f"cannot attach to a trainer with {name}, whose ranks write their own files\n"
            "hint: use DDP or one device, or record the files with tensorkeep.track"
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
