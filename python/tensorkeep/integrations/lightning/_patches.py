"""Changes to a trainer's parts that last as long as one `fit`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    def around(self, obj: Any, name: str, function: Callable[..., Any]) -> None:
        """Replaces a method of this one object by `function`, which gets the method as its first argument."""
        if name in vars(obj):
            self.callback(setattr, obj, name, vars(obj)[name])
        else:
            self.callback(delattr, obj, name)
        setattr(obj, name, functools.partial(function, getattr(obj, name)))

    def skip(self, obj: Any, name: str) -> None:
        self.around(obj, name, lambda *_, **__: None)

    def set(self, obj: Any, name: str, value: Any) -> None:
        self.callback(setattr, obj, name, getattr(obj, name))
        setattr(obj, name, value)
