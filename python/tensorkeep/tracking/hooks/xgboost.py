"""XGBoost. `Booster(model_file=...)` and `train(xgb_model=...)` call `load_model`."""

import functools
import os

from ..hook import Call, Hook
from .paths import redirect_by


def _path(call: Call) -> str | None:
    name = call["fname"]
    return os.path.expanduser(name) if isinstance(name, str | os.PathLike) else None


_hook = functools.partial(Hook, path=_path, framework="xgboost", obj="self", is_model=True)
_CLASSES = ("xgboost.core:Booster", "xgboost.sklearn:XGBModel")

HOOKS = [
    *(_hook(f"{owner}.save_model", "save") for owner in _CLASSES),
    *(_hook(f"{owner}.load_model", "load", redirect=redirect_by("fname")) for owner in _CLASSES),
]
