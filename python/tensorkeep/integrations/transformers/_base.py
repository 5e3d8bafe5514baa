"""Finds the model that a trainer's model was loaded from."""

import os
from typing import Any

from ... import internal
from ...errors import TensorkeepError
from ...live.modules import unwrapped
from ...tracking.hook import Call, Use
from ...tracking.hooks import hub
from .._saver import Saver, log
from ._stored import StoredFolder


def base_of(model: Any, saver: Saver) -> list[str]:
    """The ids of the records of its base. A failure only warns, since lineage must not stop training."""
    # Only `from_pretrained` sets this. A model that was made from a config has that config's name too.
    loaded = [part for part in unwrapped(model).modules() if "_weight_conversions" in vars(part)]
    found = []
    for name, commit in {part.name_or_path: getattr(part.config, "_commit_hash", None) for part in loaded}.items():
        try:
            found.append(_record(str(name), commit, saver) if name else None)
        except (TensorkeepError, OSError, ValueError) as error:
            log.warning("the base model %s is not recorded in the lineage of run %r: %s", name, saver.run, error)
    return [one for one in found if one]


def _record(name: str, commit: str | None, saver: Saver) -> str | None:
    if stored := StoredFolder.at(name):
        internal.copy_record(saver.store, stored.store, stored.checkpoint.id)
        return stored.checkpoint.id
    use = Use(name, None, "transformers")
    hub.locate(Call({}, (), {"revision": commit}), use, ["config.json"])
    return internal.identify(saver.store, saver.run, os.fspath(use.target), use.url, use.name, "transformers")
