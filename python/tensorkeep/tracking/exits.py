"""Tells an exit handler whether the script failed. Python shows it an uncaught exception, but no exit status."""

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import patch


class Exits:
    """Hears the calls of `sys.exit` until `stop`."""

    def __init__(self) -> None:
        self._error_before = getattr(sys, "last_value", None)
        self._script: FrameType | None = None
        """The outermost frame, if the last call asked for a failure."""
        self.stop = patch.wrap(*patch.find(sys, "exit"), self._hear)

    def has_failed(self) -> bool:
        if getattr(sys, "last_value", None) is not self._error_before:
            return True
        # A script that caught the exit has run on to its end.
        script = self._script
        return script is not None and not dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN_")

    def _hear(self, leave: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.current_thread() is threading.main_thread():
            frame = sys._getframe()
            while frame.f_back:
                frame = frame.f_back
            is_success = not args or args[0] is None or (isinstance(args[0], int) and args[0] == 0)
            self._script = None if is_success else frame
        return leave(*args, **kwargs)
