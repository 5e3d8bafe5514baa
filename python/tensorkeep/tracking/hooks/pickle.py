"""`pickle`. All sorts of things are pickled, so only a model object counts, whatever the file is called."""

from .. import models
from ..hook import Call, Hook, Use


def _framework(_: Call, use: Use) -> None:
    framework = models.framework_of(use.obj)
    use.framework, use.is_model = framework or use.framework, framework is not None


HOOKS = [
    Hook("pickle:dump", "save", "file", "pickle", obj="obj", refine=_framework),
    Hook("pickle:load", "load", "file", "pickle", refine=_framework),
]
