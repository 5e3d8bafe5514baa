"""What several libraries do with the paths that they are given."""

import os
import re
from collections.abc import Callable

from ...errors import Unsupported
from ..hook import Call, Use


def refuse_remote(_: Call, use: Use) -> None:
    """For libraries that take URLs. The error becomes one warning for each scheme."""
    given = os.fspath(use.target) if isinstance(use.target, os.PathLike) else use.target
    scheme = re.match(r"(\w+)://", given) if isinstance(given, str) else None
    if scheme and scheme[1] != "file":
        raise Unsupported(f"models at {scheme[0]} are not recorded\nhint: only local files are")


def redirect_by(parameter: str) -> Callable[[Call, str], None]:
    return lambda call, path: call.__setitem__(parameter, path)
