"""Restoring on all ranks: rank 0 chooses the checkpoint, and all load it or fall back together."""

import functools
from collections.abc import Callable
from typing import Any

from .. import _engine
from ..errors import Damaged
from ..live.restore import Loader
from .link import Channel

Outcome = tuple[str, Loader] | None


def lead(channel: Channel, attempt: _engine.Attempt, search: Callable[[Any], Outcome], loader: Loader) -> Outcome:
    """`search` calls what it is given with one checkpoint after another."""
    outcome: Outcome = None

    def load(reader: _engine.Reader) -> Loader:
        channel.broadcast_result(lambda: {"load": reader.checkpoint_id()})
        return _load(channel, lambda: reader, loader)

    def conclude() -> dict[str, Any]:
        nonlocal outcome
        outcome = search(load)
        return {"records": outcome and outcome[0], "position": attempt.position()}

    channel.broadcast_result(conclude)
    return outcome


def follow(channel: Channel, attempt: _engine.Attempt, source: Any, loader: Loader) -> Outcome:
    """`source` is opened only if it is files, which have no id."""
    failure: Exception | None = None
    while True:
        try:
            order: dict[str, Any] = channel.broadcast_result(dict)
        except Exception:
            if failure is None or isinstance(failure, Damaged):
                raise
            # It has its own type and traceback, which rank 0's account of it lacks.
            raise failure from None
        if "load" not in order:
            attempt.follow_restore(order["position"])
            return order["records"] and (order["records"], loader)
        try:
            _load(
                channel, functools.partial(attempt.follow_reader, (order["load"],) if order["load"] else source), loader
            )
        except Exception as error:
            failure = error


def _load(channel: Channel, open_reader: Callable[[], _engine.Reader], loader: Loader) -> Loader:
    has_heard = False

    def keep_in_step() -> None:
        nonlocal has_heard
        has_heard = True
        channel.agree()
        has_heard = False

    try:
        loader(open_reader(), keep_in_step)
    except BaseException as error:
        if not has_heard:
            channel.fail(error)
        raise
    channel.agree()
    return loader
