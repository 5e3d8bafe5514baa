"""Values that are mere data, and have a class of their own: named tuples, enums, dataclasses and namespaces.

A class is looked for among the modules that are imported already, and its `__init__` is never called.
"""

import collections
import enum
import logging
from typing import TYPE_CHECKING, Any

from .._engine import Tagged
from . import objects
from .nodes import join
from .placeholder import Placeholder

if TYPE_CHECKING:
    from .decode import Decoder, Deferred
    from .encode import Encoder

TAGS = ("named_tuple", "enum_member", "record")


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and objects.may_make(kind)


def encode(value: Any, encoder: "Encoder", path: str) -> Tagged | None:
    kind = type(value)
    attrs: dict[str, Any] = {"class": objects.class_name(kind)}
    if _is_named_tuple(kind) and not objects.attributes(value):
        return encoder.tagged("named_tuple", tuple(value), attrs | {"fields": value._fields}, path)
    if not objects.is_setting(kind):
        return None
    if objects.find_class(attrs["class"]) is not kind:
        loss = f"will load as a Placeholder, since its class {kind.__qualname__} cannot be found by name"
        encoder.note_loss(path, loss, "define the class at the top of a module")
    if isinstance(value, enum.Enum):
        return encoder.tagged("enum_member", value.value, attrs, path)
    contents = dict(value.items()) if isinstance(value, dict) else objects.attributes(value)
    return Tagged(
        "record", {encoder.encode(k, path): encoder.encode(v, join(path, k)) for k, v in contents.items()}, attrs
    )


def is_class_for(node: Tagged, kind: type | None) -> bool:
    """A checkpoint must not be able to make anything but data, whichever class it names."""
    if kind is None or node.tag == "named_tuple":
        return kind is not None and _is_named_tuple(kind) and getattr(kind, "_fields", None) == node.attrs["fields"]
    return objects.is_setting(kind) and issubclass(kind, enum.Enum) == (node.tag == "enum_member")


def plan(node: Tagged, decoder: "Decoder", path: str) -> "Deferred":
    name, contents = node.attrs["class"], decoder.plan(node.value, path)
    kind = decoder.class_for(node, path)
    if kind and is_class_for(node, kind):
        return lambda: build(kind, contents())
    if node.tag == "named_tuple":
        look_alike: Any = collections.namedtuple("NamedTuple", node.attrs["fields"], rename=True)  # type: ignore[misc]
        return lambda: look_alike(*contents())
    decoder.lack_class(name, path)
    return lambda: Placeholder(name.replace(":", "."), contents())


def build(kind: Any, contents: Any) -> Any:
    if issubclass(kind, enum.Enum):
        return kind(contents)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, contents)
    made = objects.make_empty(kind)
    if isinstance(made, dict):
        dict.update(made, contents)
    else:
        objects.set_attributes(made, contents)
    return made


def warn_of_placeholder(name: str, path: str) -> None:
    logging.getLogger("tensorkeep").warning(
        "%s is loaded as a Placeholder: it was saved from a %s, and there is no such class here\n"
        "hint: import the module that defines it first",
        path or "the value",
        name,
    )
