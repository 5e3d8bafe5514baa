"""Turns the Python objects that users pass into the plain values that the engine takes."""

import dataclasses
import json
import math
import operator
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

from .errors import Invalid
from .records import Checkpoint, ModelVersion

Ref: TypeAlias = str | Checkpoint | ModelVersion
Source: TypeAlias = Ref | os.PathLike[str]
Metrics: TypeAlias = Mapping[str, Any]

_MAX_CONFIG_DEPTH = 32


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise Invalid(f"{what} is {value!r}, which is not text\nhint: give a str")
    if not is_unicode(value):
        raise Invalid(f"{what} is {value!r}, which is not valid Unicode\nhint: check how it was decoded")
    return value


def optional_text(what: str, value: object) -> str | None:
    return None if value is None else text(what, value)


def is_unicode(value: str) -> bool:
    """File names that are not UTF-8 reach Python as text with lone surrogates."""
    try:
        return value.isascii() or bool(value.encode())
    except UnicodeEncodeError:
        return False


def printable(value: str) -> str:
    return value.encode(errors="backslashreplace").decode()


def texts(what: str, values: str | Iterable[str]) -> list[str]:
    """One string counts as a list of one, never as its letters."""
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return [text(f"one of {what}", value) for value in ([values] if is_one else values)]


def ref(value: Ref) -> str:
    if isinstance(value, ModelVersion):
        return value.checkpoint.id  # In another store, its number may name something else.
    return value.id if isinstance(value, Checkpoint) else text("the ref", value)


def version(value: str | ModelVersion) -> str:
    return str(value) if isinstance(value, ModelVersion) else text("the version", value)


def source(value: Source) -> str | tuple[str] | Path:
    """Only plain text may be either a ref or a path."""
    if isinstance(value, Checkpoint | ModelVersion):
        return (ref(value),)
    return value if isinstance(value, str) and is_unicode(value) else Path(path("the source", value))


def path(what: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise Invalid(f"{what} is {value!r}\nhint: give a str or a Path")
    return os.fsdecode(value)


def count(what: str, value: Any, least: int = 0) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number < 2**63:
        raise Invalid(f"{what} is {value!r}\nhint: give a whole number, {least} or more")
    return number


def optional_count(what: str, value: Any, least: int = 0) -> int | None:
    return None if value is None else count(what, value, least)


def duration(what: str, value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if not isinstance(value, str):
        raise Invalid(f'{what} is {value!r}, which is not a duration\nhint: give a timedelta, or text like "4h"')
    return text(what, value)


def metrics(given: Metrics | None) -> dict[str, float]:
    """A metric that is `None` is left out."""
    if given is not None and not isinstance(given, Mapping):
        raise Invalid(f'metrics is {given!r}, which is not a dict\nhint: name each number, as in {{"loss": 0.5}}')
    pairs = given.items() if given else ()
    return {text("a metric's name", name): _number(name, value) for name, value in pairs if value is not None}


def _number(name: str, value: Any) -> float:
    try:
        plain = value.item() if hasattr(value, "item") else value
        if not isinstance(plain, str | bytes):
            return float(plain)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise Invalid(f"the metric {name!r} is {value!r}, which is not one number\nhint: give a float or a 0-d tensor")


def config(given: object) -> str:
    """As JSON. What JSON has no form for is recorded as text."""
    plain = _plain(given, 0)
    if not isinstance(plain, dict | None):
        raise Invalid(f"config is {given!r}\nhint: give a dict, a dataclass or a Namespace")
    return json.dumps(plain)


def _plain(value: Any, depth: int) -> Any:
    if depth > _MAX_CONFIG_DEPTH:
        raise Invalid(f"config holds itself, or nests more than {_MAX_CONFIG_DEPTH} deep\nhint: flatten it")
    if isinstance(value, getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace) | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    match value:
        case None | bool():
            return value
        case int() | float():
            return value if abs(value) < 2**63 or (isinstance(value, float) and math.isfinite(value)) else str(value)
        case str() | bytes() | os.PathLike():
            return printable(os.fsdecode(value))
        case Mapping():
            return {printable(str(key)): _plain(item, depth + 1) for key, item in value.items()}
        case Set():
            return sorted((_plain(item, depth + 1) for item in value), key=repr)
        case Sequence() if not isinstance(value, range):
            return [_plain(item, depth + 1) for item in value]
    # An address would differ at every start, and look like a change.
    shown = str(value)
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in shown else printable(shown)


def labels(given: Mapping[str, int] | None) -> str:
    """As JSON."""
    if given is None:
        return "null"
    try:
        return json.dumps({text("a label", name): operator.index(number) for name, number in given.items()})
    except (AttributeError, TypeError, Invalid):
        raise Invalid('labels must map class names to whole numbers\nhint: as in {"cat": 0, "dog": 1}') from None
