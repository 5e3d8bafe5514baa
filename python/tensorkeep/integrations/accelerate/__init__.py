"""Accelerate: `checkpointer(accelerator, store, run)` takes the place of `save_state` and `load_state`."""

import contextlib
import importlib
import weakref
from typing import Any

from ...batches import Batches
from ...checkpointer import Checkpointer
from ...errors import Conflict, Unsupported
from ...live.handles import Callback
from ...store import Location, Store
from ._loaders import Position

__all__ = ["checkpointer"]

_PREPARED = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "loader": "_dataloaders",
    "object": "_custom_objects",
}

_INSIDE_ENGINE = ("DeepSpeedOptimizerWrapper", "DeepSpeedSchedulerWrapper")
"""What these wrap is saved with the DeepSpeed engine, which is the prepared model."""


def checkpointer(accelerator: Any, store: Store | Location | None, run: str, **options: Any) -> Checkpointer:
    """Returns a `Checkpointer` for everything that `accelerator` has prepared or registered for checkpointing.

    Call it after the last `prepare` and `register_for_checkpointing`. The objects get the names `model`, `optimizer`,
    `scheduler`, `loader`, `object` and `scaler`. A second model is `model_1`, and so on. The `options` are those of
    `Checkpointer`.

    Example:
        from accelerate import Accelerator
        from tensorkeep.integrations.accelerate import checkpointer

        accelerator = Accelerator()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with checkpointer(accelerator, "checkpoints", "demo", every=100) as ckpt:
            ckpt.restore()
            ckpt.tick(1)
        assert {"model", "optimizer"} <= store.load("demo").keys()
    """
    prepared = _prepared_by(accelerator)
    made = Checkpointer(store, run, **options)
    # A strong reference from what it holds would keep it from closing when it is forgotten.
    ckpt = weakref.proxy(made)

    def is_in_batches(loader: Any) -> bool:
        registered = (entry.obj for entry in ckpt._registry.entries.values())
        return any(isinstance(obj, Batches) and obj._loader is loader for obj in registered)

    def save_own() -> dict[str, int]:
        for name in _prepared_by(accelerator).keys() - prepared.keys():
            raise Conflict(
                f"{name!r} was prepared after the checkpointer was made, and would not be saved\n"
                "hint: call checkpointer() after the last prepare() and register_for_checkpointing()"
            )
        return {"step": accelerator.step}

    with contextlib.ExitStack() as on_failure:
        on_failure.push(made)
        for name, obj in prepared.items():
            if name.startswith("loader"):
                made.register(name, Position(obj, lambda: ckpt.step, is_in_batches), per_rank=True)
            else:
                made.register(name, obj.optimizer if name.startswith("optimizer") else obj)
        if accelerator.scaler is not None:
            made.register("scaler", accelerator.scaler)
        # `step` counts the batches towards the next update when gradients accumulate.
        made.register("accelerator", Callback(save_own, lambda state: setattr(accelerator, "step", state["step"])))
        on_failure.pop_all()
    return made


def _prepared_by(accelerator: Any) -> dict[str, Any]:
    library = importlib.import_module("accelerate")
    if not isinstance(accelerator, library.Accelerator):
        raise Unsupported(f"cannot checkpoint a {type(accelerator).__name__}\nhint: give an Accelerator")
    for attribute in (one for one in _PREPARED.values() if not isinstance(getattr(accelerator, one, None), list)):
        raise Unsupported(
            f"accelerate {library.__version__} is not supported: an Accelerator has no list {attribute}\n"
            "hint: upgrade tensorkeep, or install a version that docs/reference/trainers.md names"
        )
    kind = accelerator.distributed_type.value
    if name := {"MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}.get(kind):
        raise Unsupported(
            f"{name} keeps its state where a Checkpointer cannot reach it\n"
            "hint: use DDP, FSDP or DeepSpeed; or call save_state, and record its files with tensorkeep.track"
        )
    return {
        f"{name}_{index}" if index else name: obj
        for name, attribute in _PREPARED.items()
        for index, obj in enumerate(getattr(accelerator, attribute))
        if type(obj).__name__ not in _INSIDE_ENGINE
    }
