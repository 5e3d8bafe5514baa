"""fastai. `Learner.save` and `load` work out the path, and then call `save_model` and `load_model`."""

import functools
import sys
from typing import Any

from ..hook import Call, Hook


def _is_main() -> bool:
    return not sys.modules["fastai.torch_core"].rank_distrib()


def _written(call: Call) -> Any:
    return call["file"] if _is_main() else None


def _exported(call: Call) -> Any:
    return call["self"].path / (call["fname"] or "export.pkl") if _is_main() else None


_hook = functools.partial(Hook, framework="fastai", is_model=True)

HOOKS = [
    _hook("fastai.learner:save_model", "save", _written),
    _hook("fastai.learner:load_model", "load", "file", obj="model", suffix=".pt"),
    _hook("fastai.text.learner:load_model_text", "load", "file", obj="model", suffix=".pt"),
    _hook("fastai.learner:Learner.export", "save", _exported),
    _hook("fastai.learner:load_learner", "load", "fname"),
    # `lr_find` puts the weights aside in a temporary file, which would become a parent of every later save.
    *(Hook(f"fastai.callback.schedule:LRFinder.{event}", "quiet") for event in ("before_fit", "after_fit")),
]
