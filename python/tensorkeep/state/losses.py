"""Warns of what a save does not keep, where the values that come back would not show it."""

import logging
from collections.abc import Iterable

from .arrays import Array

_given: set[str] = set()


def warn(path: str, loss: str, way_out: str) -> None:
    """Each kind of loss is named once in a process, with the first path that has it. The hint tells the kinds apart."""
    if way_out not in _given:
        _given.add(way_out)
        logging.getLogger("tensorkeep").warning("%s %s\nhint: %s", path or "the value", loss, way_out)


def warn_of_overlap(arrays: Iterable[tuple[Array, str]]) -> None:
    """Only an array without gaps is sure to hold the element at which another begins."""
    placed = [(place, array.size, path) for array, path in arrays if array.size and (place := array.place())]
    holder_device, holder_end, holder_path = "", 0, ""
    for place, size, path in sorted(placed, key=lambda one: (one[0].device, one[0].address, one[0].has_gaps)):
        if place.device == holder_device and place.address < holder_end:
            loss = f"shares memory with {holder_path or 'the value'}, and will load as a separate copy"
            warn(path, loss, "save only the whole, and take the view again after loading; or save a copy")
            return
        if not place.has_gaps:
            holder_device, holder_end, holder_path = place.device, place.address + size, path
