"""Finds the model that a trainer's model was loaded from."""

import os
import sys
from typing import Any

from ... import internal
from ...errors import TensorkeepError
from ...live.handles import is_a
from ...live.modules import unwrapped
from ...tracking.hook import Call, Use
from ...tracking.hooks import hub
from .._saver import Saver, log
from ._stored import StoredFolder, is_version_4


def base_of(model: Any, saver: Saver) -> list[str]:
    """The ids of the records of its base. A failure only warns, since lineage must not stop training."""
    loaded = [part for part in unwrapped(model).modules() if _was_loaded(part)]
    found = []
    for name, commit in {part.name_or_path: getattr(part.config, "_commit_hash", None) for part in loaded}.items():
        try:
            found.append(_record(str(name), commit, saver) if name else None)
        except (TensorkeepError, OSError, ValueError) as error:
            log.warning("the base model %s is not recorded in the lineage of run %r: %s", name, saver.run, error)
    return [one for one in found if one]


def _was_loaded(part: Any) -> bool:
    """The name does not tell, since a model that was made from a config has that config's name too."""
    if not is_version_4():
        return "_weight_conversions" in vars(part)
    if not is_a(part, "transformers.modeling_utils", "PreTrainedModel"):
        return False
    # Version 4 leaves no mark. But these layers initialize their weights in place, which loaded ones never were.
    nn = sys.modules["torch"].nn
    weights = (layer.weight for layer in part.modules() if isinstance(layer, nn.Linear | nn.Embedding))
    return any(weight.is_inference() or weight._version == 0 for weight in weights)


def _record(name: str, commit: str | None, saver: Saver) -> str | None:
    if stored := StoredFolder.at(name):
        internal.copy_record(saver.store, stored.store, stored.checkpoint.id)
        return stored.checkpoint.id
    use = Use(name, None, "transformers")
    hub.locate(Call({}, (), {"revision": commit}), use, ["config.json"])
    return internal.identify(saver.store, saver.run, os.fspath(use.target), use.url, use.name, "transformers")
