"""Checkpoints that training can trust. The names exported here are the public ones; the submodules are not."""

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
