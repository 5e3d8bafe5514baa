"""Hands tracking down to the Python processes that this one starts."""

import contextlib
import json
import os
from typing import Any

VARIABLE = "TENSORKEEP_TRACK"
"""A JSON object: the `store`, `run` and `attempt` to join, and optionally the plain arguments of `track`.

`tensorkeep run` adds `launcher`, a directory in which each process says what it tracks into, for the summary.
"""

_BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")


def inherited() -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(os.environ.get(VARIABLE) or "{}")
    return settings


def _tell(launcher: str, joined: dict[str, str]) -> None:
    # A daemon may outlive the launcher and its directory.
    with contextlib.suppress(OSError), open(os.path.join(launcher, "joined"), "a") as file:
        file.write(json.dumps(joined) + "\n")


class Bequest:
    """Sets the environment so that a child's `sitecustomize` joins the run."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._before = os.environ.get(VARIABLE)
        if launcher := inherited().get("launcher"):
            settings = settings | {"launcher": launcher}
            _tell(launcher, {key: settings[key] for key in ("store", "run", "attempt")})
        os.environ[VARIABLE] = json.dumps(settings)
        if self._before is None:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOTSTRAP, os.environ.get("PYTHONPATH")]))

    def withdraw(self) -> None:
        if self._before is not None:
            os.environ[VARIABLE] = self._before
            return
        os.environ.pop(VARIABLE, None)
        others = [path for path in os.environ.pop("PYTHONPATH", _BOOTSTRAP).split(os.pathsep) if path != _BOOTSTRAP]
        if others:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
