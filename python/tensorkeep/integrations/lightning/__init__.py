"""Lightning, under both its names: `Trainer(plugins=[CheckpointIO(store, run)])`.

Importing this module also lets `load_from_checkpoint` read the files that the plugin writes.
"""

from . import _adapt
from ._load import load_pointer
from ._plugin import CheckpointIO

# Pointer files name this function by this module.
load_pointer.__module__ = __name__

__all__ = ["CheckpointIO"]

_adapt.when_imported(CheckpointIO)
