"""Turns the Python objects that users pass into the plain values that the engine takes."""

import dataclasses
import json
import math
import operator
import os
import reprlib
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
_MAX_CONFIG_REPEATS = 1_000_000

_TEXT_PER_VALUE = 64
"""In a config, this many characters count as one more value."""


class _Brief(reprlib.Repr):
    """The whole `repr` of shared containers can take exponential time."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 200, 200

    def repr_instance(self, value: Any, level: int) -> str:
        is_record = isinstance(value, _namespaces()) or dataclasses.is_dataclass(value)
        if is_record or (isinstance(value, Mapping | Sequence | Set) and not isinstance(value, str | bytes | range)):
            return f"{type(value).__name__}(...)"
        return super().repr_instance(value, level)


shown = _Brief().repr
"""A wrong argument, as messages spell it."""


def _namespaces() -> tuple[type, ...]:
    return SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise Invalid(f"{what} is {shown(value)}, which is not text\nhint: give a str")
    if not is_unicode(value):
        raise Invalid(f"{what} is {shown(value)}, which is not valid Unicode\nhint: check how it was decoded")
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
        raise Invalid(f"{what} is {shown(value)}\nhint: give a str or a Path")
    return os.fsdecode(value)


def count(what: str, value: Any, least: int = 0) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number < 2**63:
        raise Invalid(f"{what} is {shown(value)}\nhint: give a whole number, {least} or more")
    return number


def optional_count(what: str, value: Any, least: int = 0) -> int | None:
    return None if value is None else count(what, value, least)


def duration(what: str, value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if not isinstance(value, str):
        raise Invalid(f'{what} is {shown(value)}, which is not a duration\nhint: give a timedelta, or text like "4h"')
    return text(what, value)


def timeout(value: object) -> float | str | None:
    """Seconds, or a duration as text."""
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if value is None or isinstance(value, str) or (isinstance(value, int | float) and value >= 0):
        return value
    raise Invalid(f'timeout is {shown(value)}\nhint: give seconds, 0 or more, or text like "10m"')


def conditions(given: str | Iterable[str] | Metrics) -> list[str]:
    """A dict gives each metric a number to equal, a pair of bounds, or a comparison such as `">0.9"`."""
    if not isinstance(given, Mapping):
        return texts("metrics", given)
    found = []
    for name, value in given.items():
        if isinstance(value, tuple | list) and len(value) == 2:
            bounds = [
                f"{name}{sign}{_number(name, one)}"
                for sign, one in zip((">=", "<="), value, strict=True)
                if one is not None
            ]
            found += bounds or [name]
        elif isinstance(value, str) and value.lstrip()[:1] in tuple("<>=!"):
            found.append(f"{name}{value}")
        else:
            found.append(f"{name}={_number(name, value)}")
    return texts("metrics", found)


def metrics(given: Metrics | None) -> dict[str, float]:
    """A metric that is `None` is left out."""
    if given is not None and not isinstance(given, Mapping):
        raise Invalid(f'metrics is {shown(given)}, which is not a dict\nhint: name each number, as in {{"loss": 0.5}}')
    pairs = given.items() if given else ()
    return {text("a metric's name", name): _number(name, value) for name, value in pairs if value is not None}


def _number(name: str, value: Any) -> float:
    try:
        plain = value.item() if hasattr(value, "item") else value
        if not isinstance(plain, str | bytes):
            return float(plain)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise Invalid(f"the metric {name!r} is {shown(value)}, which is not one number\nhint: give a float or a 0-d tensor")


def config(given: object) -> str:
    """As JSON. What JSON has no form for is recorded as text."""
    plain = _Config().plain(given, 0)
    if not isinstance(plain, dict | None):
        raise Invalid(f"config is {shown(given)}\nhint: give a dict, a dataclass or a Namespace")
    return json.dumps(plain)


class _Config:
    """Converts each value once for each depth at which it is found, and counts what JSON would repeat."""

    def __init__(self) -> None:
        # Holding each value keeps its id from being reused.
        self._known: dict[tuple[int, int], tuple[object, Any, int]] = {}
        self._size = self._repeated = 0

    def plain(self, value: Any, depth: int) -> Any:
        if depth > _MAX_CONFIG_DEPTH:
            raise Invalid(f"config holds itself, or nests more than {_MAX_CONFIG_DEPTH} deep\nhint: flatten it")
        self._size += 1
        if type(value) in (type(None), bool, int, float) or (type(value) is str and len(value) < _TEXT_PER_VALUE):
            return _leaf(value)
        if known := self._known.get((id(value), depth)):
            self._size, self._repeated = self._size + known[2], self._repeated + known[2]
            if self._repeated > _MAX_CONFIG_REPEATS:
                raise Invalid(
                    f"shared values in config repeat too often: they make over {_MAX_CONFIG_REPEATS:,} more values\n"
                    "hint: give each in one place"
                )
            return known[1]
        before = self._size
        plain = self._convert(value, depth + 1)
        self._size += len(plain) // _TEXT_PER_VALUE if isinstance(plain, str) else 0
        self._known[id(value), depth] = (value, plain, self._size - before)
        return plain

    def _convert(self, value: Any, below: int) -> Any:
        if isinstance(value, _namespaces()):
            value = vars(value)
        elif type(value).__module__.startswith("omegaconf.") and isinstance(value, Mapping | Sequence):
            from .state.omegaconf_types import resolved

            value = resolved(value, call_resolvers=True)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif hasattr(value, "tolist") and not isinstance(value, type):
            value = value.tolist()
        match value:
            case Mapping():
                return {printable(str(key)): self.plain(item, below) for key, item in value.items()}
            case Set():
                return sorted((self.plain(item, below) for item in value), key=repr)
            case Sequence() if not isinstance(value, str | bytes | range | os.PathLike):
                return [self.plain(item, below) for item in value]
        return _leaf(value)


def _leaf(value: Any) -> Any:
    match value:
        case None | bool():
            return value
        case int() | float():
            return value if abs(value) < 2**63 or (isinstance(value, float) and math.isfinite(value)) else str(value)
        case str() | bytes() | os.PathLike():
            return printable(os.fsdecode(value))
    # An address would differ at every start, and look like a change.
    spelled = str(value)
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in spelled else printable(spelled)


def labels(given: Mapping[str, int] | None) -> str:
    """As JSON."""
    if given is None:
        return "null"
    try:
        return json.dumps({text("a label", name): operator.index(number) for name, number in given.items()})
    except (AttributeError, TypeError, Invalid):
        raise Invalid('labels must map class names to whole numbers\nhint: as in {"cat": 0, "dog": 1}') from None
