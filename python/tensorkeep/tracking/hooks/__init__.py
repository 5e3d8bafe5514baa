"""The hooks, in one module for each library. None of them imports its library."""

from ...errors import Invalid
from ..hook import Hook
from . import (
    accelerate,
    catboost,
    copies,
    dcp,
    diffusers,
    fastai,
    joblib,
    keras,
    lightgbm,
    lightning,
    numpy,
    peft,
    pickle,
    safetensors,
    sentence_transformers,
    tensorboard,
    tensorflow,
    torch,
    transformers,
    transformers_trainer,
    wandb,
    xgboost,
)

_LIBRARIES = (
    accelerate,
    catboost,
    copies,
    dcp,
    diffusers,
    fastai,
    joblib,
    keras,
    lightgbm,
    lightning,
    numpy,
    peft,
    pickle,
    safetensors,
    sentence_transformers,
    tensorboard,
    tensorflow,
    torch,
    transformers,
    transformers_trainer,
    wandb,
    xgboost,
)

ALL: list[Hook] = [hook for library in _LIBRARIES for hook in library.HOOKS]


_SPELLINGS = {
    "pytorch": "torch",
    "scikit-learn": "sklearn",
    "scikit_learn": "sklearn",
    "sentence_transformers": "sentence-transformers",
}


def frameworks(names: list[str], added: list[Hook]) -> list[str]:
    """The names as hooks report them. A misspelt one would silently record nothing, so it is refused."""
    known = {"sklearn"} | {hook.framework for hook in [*ALL, *added] if hook.framework}
    spelled = [name if name in known else _SPELLINGS.get(name.lower(), name.lower()) for name in names]
    for name in (name for name in spelled if name not in known):
        raise Invalid(f"there is no framework {name!r}\nhint: choose from {', '.join(sorted(known))}")
    return spelled
