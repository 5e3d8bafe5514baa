"""Keras 3. Apart from `export`, a model's methods and the `ModelCheckpoint` callback all call `saving_api`."""

import functools
import json
import os
from pathlib import Path

from ..hook import Call, Hook, Use
from .paths import refuse_remote
from .tensorflow import as_saved_model


def _with_shards(call: Call, use: Use) -> None:
    """Sharded weights are an index and the files beside it that it names."""
    refuse_remote(call, use)
    if call["max_shard_size"] is None and not str(use.target).endswith(".weights.json"):
        return
    index = Path(os.path.abspath(use.target)).with_suffix(".json")
    places = json.loads(index.read_bytes())["weight_map"].values()
    shards = {shard for place in places for shard in ([place] if isinstance(place, str) else place)}
    use.target, use.name, use.files = index.parent, index.name, [index.name, *sorted(shards)]


_API = "keras.src.saving.saving_api"
_hook = functools.partial(Hook, path="filepath", framework="keras", is_model=True)

HOOKS = [
    _hook(f"{_API}:save_model", "save", refine=refuse_remote),
    _hook(f"{_API}:load_model", "load", refine=refuse_remote),
    _hook(f"{_API}:save_weights", "save", refine=_with_shards),
    _hook(f"{_API}:load_weights", "load", obj="model", refine=_with_shards),
    _hook("keras.src.models.model:Model.export", "save", refine=as_saved_model),
]
