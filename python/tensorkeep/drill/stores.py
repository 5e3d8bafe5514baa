"""Gives each store and mirror that the script opens a stand-in in the scratch directory."""

import contextlib
import hashlib
import os
from typing import Any

from .. import _engine, arguments, checkpointer, lineage_link, store
from ..errors import NotFound
from ..store import Store
from ..tracking import run
from .trial import Trial, around


def _name_for(location: str | bytes) -> str:
    return f"store-{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}"


def _show_stand_ins(trial: Trial) -> None:
    """Many scripts restore only if their store's directory exists, or has anything in it."""
    names = set(os.listdir(trial.work))

    def look(stock: Any, path: Any = ".", **options: Any) -> Any:
        if isinstance(path, str | os.PathLike) and options.get("dir_fd") is None:
            name = _name_for(os.path.abspath(path))
            path = trial.work / name if name in names else path
        return stock(path, **options)

    for function in ("stat", "listdir"):
        around(os, function)(look)


def redirect(trial: Trial) -> None:
    real_locations: dict[str, str] = {}

    def stand_in(location: Any) -> str:
        real = _engine.Store(location).location()
        if real.startswith(f"{trial.scratch}{os.sep}"):
            return real
        # A script may put the time into the name, but then it could not resume either.
        own = str(trial.work / _name_for(real))
        real_locations[own] = real
        return own

    @around(Store, "__init__")
    def _(stock: Any, self: Store, location: Any = None) -> None:
        stock(self, stand_in(location))

    for module in (store, checkpointer, run):
        around(module, "location_of")(lambda stock, other: stand_in(stock(other)))

    if trial.resumes:
        _show_stand_ins(trial)

    def pull_if_lacking(own: Store, source: Any) -> None:
        """A script may start from a checkpoint that is in its real store. That is only ever read."""
        if own.location in real_locations and not (isinstance(source, os.PathLike) or os.path.exists(str(source))):
            with contextlib.suppress(NotFound, ValueError):
                try:
                    own._engine.get(arguments.ref(source))
                except NotFound:
                    own._engine.pull(arguments.ref(source), _engine.Store(real_locations[own.location]))

    @around(lineage_link, "overridden")
    def _(stock: Any, own: Store, source: Any) -> Any:
        pull_if_lacking(own, source)
        return stock(own, source)

    @around(Store, "export")
    def _(stock: Any, own: Store, ref: Any, *args: Any, **kwargs: Any) -> Any:
        pull_if_lacking(own, ref)
        return stock(own, ref, *args, **kwargs)
