"""The script's side of `tensorkeep drill`: it sends all saves to scratch, reports each step, and ends the script.

Nothing here is imported in an ordinary run. `crates/tensorkeep-cli/src/drill` starts the trials and compares them.
"""

import json
import os
import sys
from collections.abc import Callable

from ..tracking.imports import ImportWatcher
from . import loop, stores, trainers
from .observer import Observer
from .trial import Trial


def start() -> None:
    trial = Trial(**json.loads(os.environ["TENSORKEEP_DRILL"]))
    observer = Observer(trial)
    stores.redirect(trial)
    loop.watch_checkpointers(trial, observer)
    adapters: dict[str, Callable[[], None]] = {
        "torch": observer.watch_torch,
        "accelerate.accelerator": trainers.silence_accelerate,
        "transformers.training_args": lambda: trainers.redirect_training_arguments(trial),
        "transformers.trainer": lambda: trainers.watch_transformers(trial, observer),
        "lightning.pytorch": lambda: trainers.watch_lightning("lightning.pytorch", trial, observer),
        "pytorch_lightning": lambda: trainers.watch_lightning("pytorch_lightning", trial, observer),
    }
    watcher = ImportWatcher(lambda name: adapters[name]())
    for name, adapt in adapters.items():
        if name in sys.modules:
            adapt()
        else:
            watcher.names.add(name)
    watcher.start()
