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


def redirect(trial: Trial) -> None:
    real_locations: dict[str, str] = {}

    def stand_in(location: Any) -> str:
        real = _engine.Store(location).location()
        if real.startswith(f"{trial.scratch}{os.sep}"):
            return real
        # A script may put the time into the name, but then it could not resume either.
        own = str(trial.work / f"store-{hashlib.sha256(os.fsencode(real)).hexdigest()[:12]}")
        real_locations[own] = real
        return own

    @around(Store, "__init__")
    def _(stock: Any, self: Store, location: Any = None) -> None:
        stock(self, stand_in(location))

    for module in (store, checkpointer, run):
        around(module, "location_of")(lambda stock, other: stand_in(stock(other)))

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
