"""Finds the module that knows an array library's types, without importing a library that is not in use."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from ..errors import Unsupported
from .arrays import Array

if TYPE_CHECKING:
    from .decode import Decoder
    from .encode import Encoder

FRAMEWORKS = ("torch", "jax", "numpy")
"""The first of these in a state is its framework."""

NAMES = (*FRAMEWORKS, "omegaconf")
"""Each has a module `<name>_types`, and tags that begin with its name."""


class Library(Protocol):
    def encode(self, value: Any, encoder: "Encoder", path: str) -> Any:
        """The node for `value`, or `NotImplemented` if it is not of this library."""

    def plan(self, node: Any, decoder: "Decoder", path: str) -> Callable[[], Any]:
        """Asks for the node's tensors, and returns what builds the value once they are read."""

    def writable(self, value: Any) -> Array | None:
        """The memory of `value`, if that is an array of this library that can be overwritten."""


def in_use() -> list[tuple[str, Library]]:
    return [(name, _module(name)) for name in NAMES if sys.modules.get(name)]


def needed_for(name: str, path: str) -> Library:
    if not is_installed(name):
        raise Unsupported(f"{path or 'the value'} needs {name}, which is not installed\nhint: install {name}")
    return _module(name)


def is_installed(name: str) -> bool:
    return sys.modules[name] is not None if name in sys.modules else importlib.util.find_spec(name) is not None


def is_a(obj: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that may not be in use."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(obj, kind)


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def writable(value: object) -> Array | None:
    return next((array for _, library in in_use() if (array := library.writable(value))), None)


@functools.cache
def _module(name: str) -> Library:
    return cast(Library, importlib.import_module(f"{__package__}.{name}_types"))
