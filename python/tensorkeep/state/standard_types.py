"""The stored forms of the standard library's values that the engine has no node for."""

import collections
import datetime
import pathlib
from collections.abc import Callable
from typing import Any, TypeAlias

from .placeholder import Placeholder

Parts: TypeAlias = tuple[str, Any, dict[str, Any]]
"""A tag, the nearest plain value, and whatever else it takes to rebuild the value."""

_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}
_PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def take_apart(value: Any) -> Parts | None:
    """Subclasses have no stored form, since they would not come back as what they were."""
    kind = type(value)
    if kind is collections.OrderedDict:
        # A module's state dict carries its layers' versions in an attribute.
        return "ordered_dict", dict(value.items()), {"attributes": vars(value)} if vars(value) else {}
    if kind is collections.Counter:
        return "counter", dict(value), {}
    if kind is collections.defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        return "defaultdict", dict(value), {"factory": value.default_factory and value.default_factory.__name__}
    if kind is collections.deque:
        return "deque", list(value), {"maxlen": value.maxlen}
    if kind is set or kind is frozenset:
        return kind.__name__, None, {"items": list(value)}
    if kind is Placeholder:
        return "unknown", value.contents, {"class": value.name, "args": value.args}
    if kind is complex:
        return "complex", None, {"real": value.real, "imag": value.imag}
    if kind in _PATHS.values():
        return "path", str(value), {"type": kind.__name__}
    if kind is datetime.date:
        return "date", value.isoformat(), {}
    if kind is datetime.timedelta:
        return "timedelta", None, {"days": value.days, "seconds": value.seconds, "microseconds": value.microseconds}
    if (kind is datetime.datetime or kind is datetime.time) and (zone := _zone_of(value)) is not None:
        return kind.__name__, value.replace(tzinfo=None).isoformat(), zone | {"fold": value.fold}
    return None


def _zone_of(value: Any) -> dict[str, Any] | None:
    zone = value.tzinfo
    if zone is None:
        return {}
    if type(zone) is datetime.timezone:
        return {"offset": zone.utcoffset(None), "zone_name": zone.tzname(None)}
    if type(zone).__module__ == "zoneinfo" and zone.key:
        return {"zone": zone.key}
    return None


def _with_zone(value: Any, attrs: dict[str, Any]) -> Any:
    zone: datetime.tzinfo | None = None
    if "zone" in attrs:
        import zoneinfo

        zone = zoneinfo.ZoneInfo(attrs["zone"])
    elif "offset" in attrs:
        zone = datetime.timezone(attrs["offset"])
        if zone.tzname(None) != attrs["zone_name"]:
            zone = datetime.timezone(attrs["offset"], attrs["zone_name"])
    return value.replace(tzinfo=zone, fold=attrs["fold"])


def _ordered_dict(items: dict[Any, Any], attrs: dict[str, Any]) -> Any:
    result = collections.OrderedDict(items)
    vars(result).update(attrs.get("attributes", {}))
    return result


BUILDERS: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "int": lambda digits, _: int(digits, 16),
    "str": lambda data, _: data.decode(errors="surrogatepass"),
    "bytes": lambda data, _: bytes(data),
    "bytearray": lambda data, _: bytearray(data),
    "ordered_dict": _ordered_dict,
    "counter": lambda items, _: collections.Counter(items),
    "defaultdict": lambda items, attrs: collections.defaultdict(_FACTORIES.get(attrs["factory"]), items),
    "deque": lambda items, attrs: collections.deque(items, attrs["maxlen"]),
    "set": lambda _, attrs: set(attrs["items"]),
    "frozenset": lambda _, attrs: frozenset(attrs["items"]),
    "complex": lambda _, attrs: complex(attrs["real"], attrs["imag"]),
    "unknown": lambda contents, attrs: Placeholder(attrs["class"], contents, attrs.get("args", ())),
    "path": lambda text, attrs: _PATHS[attrs["type"]](text),
    "date": lambda text, _: datetime.date.fromisoformat(text),
    "timedelta": lambda _, attrs: datetime.timedelta(**attrs),
    "datetime": lambda text, attrs: _with_zone(datetime.datetime.fromisoformat(text), attrs),
    "time": lambda text, attrs: _with_zone(datetime.time.fromisoformat(text), attrs),
}
