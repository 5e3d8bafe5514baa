"""Checkpoints that training can trust. The names exported here are the public ones; the submodules are not."""

from . import _engine
from .batches import Batches
from .checkpointer import Checkpointer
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
from .keep import Keep
from .live.handles import Callback, Global
from .records import Attempt, Checkpoint, ModelVersion, Pending, Repaired, Report, Restored, Run
from .state.placeholder import Placeholder
from .store import Store
from .tracking.origins import origin
from .tracking.recorder import Event
from .tracking.run import TrackedRun, add_hook, track

__version__ = _engine.VERSION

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
