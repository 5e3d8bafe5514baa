"""CatBoost. `fit(init_model=path)` calls `load_model`."""

import functools
from typing import Any

from ..hook import Call, Hook


def _read(call: Call) -> Any:
    return call["stream"] if call["fname"] is None else call["fname"]


def _read_instead(call: Call, path: str) -> None:
    call["fname"], call["stream"] = path, None


_hook = functools.partial(Hook, framework="catboost", obj="self", is_model=True)

HOOKS = [
    _hook("catboost.core:CatBoost.save_model", "save", "fname"),
    _hook("catboost.core:CatBoost.load_model", "load", _read, redirect=_read_instead),
]
