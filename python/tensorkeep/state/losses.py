"""Warns of what a save does not keep, where the values that come back would not show it."""

import logging

_given: set[str] = set()


def warn(path: str, loss: str, way_out: str) -> None:
    """Each kind of loss is named once in a process, with the first path that has it. The hint tells the kinds apart."""
    if way_out not in _given:
        _given.add(way_out)
        logging.getLogger("tensorkeep").warning("%s %s\nhint: %s", path or "the value", loss, way_out)
