"""Tells models from data, and which library a model is of."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

_MODEL_CLASSES = {
    "keras.src.layers.layer.Layer": "keras",
    "torch.nn.modules.module.Module": "torch",
    "torch.export.exported_program.ExportedProgram": "torch",
    "xgboost.core.Booster": "xgboost",
    "xgboost.sklearn.XGBModel": "xgboost",
    "lightgbm.basic.Booster": "lightgbm",
    "lightgbm.sklearn.LGBMModel": "lightgbm",
    "catboost.core.CatBoost": "catboost",
    "fastai.learner.Learner": "fastai",
    "sklearn.base.BaseEstimator": "sklearn",
}
"""The first that fits wins: a Keras layer may be a torch module too, and a booster an estimator."""

_PARAMETER = re.compile(r"(^|[./_])(weight|bias|kernel)(_[a-z]+_l\d+)?$|\.\d+\.")
_MODEL_KEYS = frozenset(["state_dict", "model_state_dict", "param_groups"])
_MODEL_FILE = re.compile(r"(?<![a-z])(model|weights|checkpoint|ckpt)(?![a-z])")

_DEPTH, _BREADTH = 3, 32
"""How far into containers the rule looks, so that judging a large data file takes no time."""

_frameworks: dict[type, str | None] = {}

_data_outlines: set[tuple[object, ...]] = set()
"""The keys and types of flat dicts that were found to be data, as every sample of a dataset has the same."""


def _framework_of_class(kind: type) -> str | None:
    if kind not in _frameworks:
        bases = {f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__}
        _frameworks[kind] = next((framework for name, framework in _MODEL_CLASSES.items() if name in bases), None)
    return _frameworks[kind]


def _parts(obj: object) -> list[Any]:
    """Outer ones first. A dataset runs this for every sample, so it makes no call that it can avoid."""
    parts, start = [obj], 0
    for depth in range(_DEPTH):
        level, start = parts[start:], len(parts)
        for part in level:
            if isinstance(part, dict):
                parts += itertools.islice(part.values(), _BREADTH)
            elif isinstance(part, (list, tuple)):
                parts += itertools.islice(part, 2 if depth else _BREADTH)
    return parts


def framework_of(obj: object) -> str | None:
    """Of the first model object in `obj`. A pipeline or search counts as the booster in it, if there is one."""
    for part in _parts(obj):
        framework = _framework_of_class(type(part))
        if framework == "sklearn":
            return next((one for one in map(framework_of, _wrapped(part)) if one not in (None, "sklearn")), framework)
        if framework:
            return framework
    return None


def _wrapped(estimator: object) -> Iterator[object]:
    """The last step of a pipeline comes first, as it is the one that predicts."""
    for name in ("steps", "best_estimator_", "estimator", "regressor", "estimators"):
        inner = vars(estimator).get(name)
        yield from reversed(inner[-_BREADTH:]) if isinstance(inner, list) else [inner]


def are_parameters(names: Iterable[object]) -> bool:
    """Whether these look like the keys of a state dict. A lone `weight` is more likely that of a sample."""
    return _are_parameters(tuple([name for name in itertools.islice(names, _BREADTH) if isinstance(name, str)]))


@functools.lru_cache(maxsize=64)
def _are_parameters(keys: tuple[str, ...]) -> bool:
    """Remembered, since the samples of a dataset have the same keys."""
    found = [key for key in keys if _PARAMETER.search(key)]
    return any("." in key or "/" in key for key in found) or (bool(found) and len(found) == len(keys))


def is_model(obj: object, path: str | None) -> bool:
    if _holds_model(obj):
        return True
    name = path.rpartition("/")[2].lower() if path else ""
    # The expression alone would take several times as long.
    has_word = "model" in name or "weights" in name or "checkpoint" in name or "ckpt" in name
    return has_word and _MODEL_FILE.search(name) is not None


def _holds_model(obj: object) -> bool:
    outline = (*obj, *map(type, obj.values())) if type(obj) is dict and len(obj) <= _BREADTH else None
    if outline in _data_outlines:
        return False
    parts = _parts(obj)
    for part in parts:
        if _framework_of_class(type(part)) or (isinstance(part, dict) and _is_state_dict(part)):
            return True
    # An outline says nothing of what is inside a container.
    if (
        outline
        and len(_data_outlines) < _BREADTH
        and not any(isinstance(one, dict | list | tuple) for one in parts[1:])
    ):
        _data_outlines.add(outline)
    return False


def _is_state_dict(entries: dict[Any, Any]) -> bool:
    if "_metadata" in getattr(entries, "__dict__", ()) or not entries.keys().isdisjoint(_MODEL_KEYS):
        return True
    return are_parameters(entries) and hasattr(next(iter(entries.values())), "shape")


def step_of(obj: object) -> int | None:
    steps = (obj.get(key) for key in ("global_step", "step", "iteration")) if type(obj) is dict else ()
    return next((step for step in steps if type(step) is int and 0 <= step < 2**63), None)
