"""joblib. What `Memory` and `Parallel` write for themselves is not the script's."""

from .. import models
from ..hook import Call, Hook, Use


def _framework(_: Call, use: Use) -> None:
    use.framework = models.framework_of(use.obj) or use.framework


HOOKS = [
    Hook("joblib.numpy_pickle:dump", "save", "filename", "joblib", obj="value", refine=_framework),
    Hook("joblib.numpy_pickle:load", "load", "filename", "joblib", refine=_framework),
    Hook("joblib._store_backends:StoreBackendMixin.dump_item", "quiet"),
    Hook("joblib._store_backends:StoreBackendMixin.load_item", "quiet"),
    Hook("joblib._memmapping_reducer:ArrayMemmapForwardReducer.__call__", "quiet"),
]
