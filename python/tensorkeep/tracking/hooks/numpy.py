"""NumPy. Its files are mostly data, so they are recorded only on request."""

import functools
import os
from typing import Any

from ..hook import Call, Hook


def _written(suffix: str, call: Call) -> Any:
    file = call["file"]
    if hasattr(file, "write") or not isinstance(file, str | os.PathLike):
        return file
    return os.fsdecode(file).removesuffix(suffix) + suffix


HOOKS = [
    Hook("numpy:save", "save", functools.partial(_written, ".npy"), "numpy"),
    Hook("numpy:savez", "save", functools.partial(_written, ".npz"), "numpy"),
    Hook("numpy:savez_compressed", "save", functools.partial(_written, ".npz"), "numpy"),
    Hook("numpy:load", "load", "file", "numpy"),
]
