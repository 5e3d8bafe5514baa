"""Saves machine-learning training, and resumes it exactly.

The names that this package exports are public, and so are those in `tensorkeep.integrations`. Its other submodules are
private. Warnings and progress go to the logger `tensorkeep`.

In the signatures, a `Location` is a path or a bucket's URL. A `Ref` names a checkpoint, as `Store` describes. A
`Source` is a ref, a file, a directory or a URL. `Metrics` maps names to numbers, or to tensors with one element.

Every other example continues from this one, which saves three checkpoints into the run `gpt2`.

Example:
    import torch
    import tensorkeep

    model = torch.nn.Linear(4, 1)
    store = tensorkeep.Store("checkpoints")
    for step, loss in [(100, 0.9), (200, 0.4), (300, 0.6)]:
        store.save({"model": model.state_dict()}, "gpt2", step=step, metrics={"loss": loss})
"""

import importlib
import os
from typing import TYPE_CHECKING

from . import _engine
from .errors import (
    Conflict,
    Damaged,
    Mismatch,
    NotFound,
    Preempted,
    RunTakenOver,
    StorageError,
    TensorkeepError,
    Unsupported,
)

# Under `tensorkeep run` every Python imports this package, so each name is imported when it is first used.
_LAZY = {
    "batches": ["Batches"],
    "checkpointer": ["Checkpointer"],
    "keep": ["Keep"],
    "live.handles": ["Callback", "Global"],
    "records": ["Attempt", "Checkpoint", "ModelVersion", "Pending", "Repaired", "Report", "Restored", "Run"],
    "state.placeholder": ["Placeholder"],
    "store": ["Store"],
    "tracking.origins": ["origin"],
    "tracking.recorder": ["Event"],
    "tracking.run": ["TrackedRun", "add_hook", "track"],
}

if TYPE_CHECKING:
    from .batches import Batches
    from .checkpointer import Checkpointer
    from .keep import Keep
    from .live.handles import Callback, Global
    from .records import Attempt, Checkpoint, ModelVersion, Pending, Repaired, Report, Restored, Run
    from .state.placeholder import Placeholder
    from .store import Store
    from .tracking.origins import origin
    from .tracking.recorder import Event
    from .tracking.run import TrackedRun, add_hook, track
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = _engine.VERSION

if "TENSORKEEP_DRILL" in os.environ:
    importlib.import_module(".drill", __name__).start()
elif "TENSORKEEP_RESUME" in os.environ:
    importlib.import_module(".integrations._launch", __name__).install()

__all__ = [
    "Attempt",
    "Batches",
    "Callback",
    "Checkpoint",
    "Checkpointer",
    "Conflict",
    "Damaged",
    "Event",
    "Global",
    "Keep",
    "Mismatch",
    "ModelVersion",
    "NotFound",
    "Pending",
    "Placeholder",
    "Preempted",
    "Repaired",
    "Report",
    "Restored",
    "Run",
    "RunTakenOver",
    "StorageError",
    "Store",
    "TensorkeepError",
    "TrackedRun",
    "Unsupported",
    "add_hook",
    "origin",
    "track",
]
