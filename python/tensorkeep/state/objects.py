"""Looking into plain objects, and making them, without running their code."""

import argparse
import collections
import dataclasses
import enum
import functools
import logging
import os
import sys
import sysconfig
import types
from typing import Any

from .libraries import is_a

CONTAINERS = (dict, list, tuple, set, collections.deque)

_SEE_THROUGH = (object, types.SimpleNamespace, *CONTAINERS, collections.OrderedDict, collections.defaultdict)
"""The classes written in C whose whole state we can reach."""

_CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.ModuleType,
    functools.partial,
    logging.Logger,
)


def is_code(obj: object) -> bool:
    """The script makes these again when it starts, so they are left as they are."""
    return isinstance(obj, _CODE) or is_a(obj, "tensorkeep", "Checkpointer")


def is_plain(kind: type) -> bool:
    """Whether all state of such an object is in its attributes and items."""
    has_attributes = any("__slots__" in vars(base) or "__dict__" in vars(base) for base in kind.__mro__)
    is_reachable = all(base in _SEE_THROUGH or _is_python(base) for base in kind.__mro__)
    return is_reachable and (has_attributes or issubclass(kind, CONTAINERS))


def _is_python(kind: type) -> bool:
    return "__new__" not in vars(kind) or isinstance(vars(kind)["__new__"], staticmethod)


def _slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _own_dict(obj: object) -> dict[str, Any] | None:
    try:
        found: dict[str, Any] = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return found


def attributes(obj: object) -> dict[str, Any]:
    own = _own_dict(obj)
    found = {} if own is None or own is obj else dict(own)
    for name, slot in _slots(type(obj)).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    return found


def can_hold(obj: object, name: str) -> bool:
    return _own_dict(obj) is not None or name in _slots(type(obj))


def set_attributes(obj: object, values: dict[str, Any]) -> None:
    """Works on frozen dataclasses too, and passes by properties."""
    slots, own = _slots(type(obj)), _own_dict(obj)
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(obj, value)
        elif own is not None:
            own[name] = value


def library_of(obj: object) -> str:
    """The top package of its class."""
    return str(type(obj).__module__).partition(".")[0]


@functools.cache
def is_library_file(path: str) -> bool:
    """Whether the code there is installed, and so is not the script's own."""
    roots = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return path.startswith((*roots, "<frozen", os.path.dirname(os.path.dirname(__file__))))


def is_of_script(obj: object) -> bool:
    module = type(obj).__module__
    path = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (path is not None and not is_library_file(path))


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str) -> type | None:
    """Only among the modules that are imported already."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def may_make(kind: type) -> bool:
    """A checkpoint must not be able to conjure up something that acts by itself, such as a temporary file."""
    is_harmless = kind in (types.SimpleNamespace, argparse.Namespace)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return is_plain(kind) and not hasattr(kind, "__del__") and (is_harmless or not is_standard)


def is_setting(kind: type) -> bool:
    """Whether such a value is mere data: an enum, a dataclass, a namespace, or Lightning's dict with attributes."""
    is_record = issubclass(kind, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(kind)
    is_dict = issubclass(kind, dict) and kind.__name__ == "AttributeDict"
    is_data = is_dict or (is_record and not issubclass(kind, CONTAINERS) and "__call__" not in dir(kind))
    return issubclass(kind, enum.Enum) or (is_data and may_make(kind))


def make_empty(kind: type) -> Any:
    base: Any = next(base for base in kind.__mro__ if base in _SEE_THROUGH)
    return base.__new__(kind)
