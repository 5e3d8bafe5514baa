"""Installs hooks as their libraries are imported, and removes them again."""

import functools
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from . import patch
from .hook import Call, Hook
from .imports import ImportWatcher, is_gone

Observer: TypeAlias = Callable[[Hook, Callable[..., Any], Call], Any]
"""Makes a call of a hooked function, and returns its result."""

log = logging.getLogger("tensorkeep")

WAITING, ACTIVE = "waiting", "active"


class Installer:
    def __init__(self, observe: Observer) -> None:
        self.status: dict[str, str] = {}
        self._observe = observe
        self._waiting: list[Hook] = []
        self._undo: dict[object, patch.Undo] = {}
        self._lock = threading.RLock()
        self._watcher = ImportWatcher(lambda _: self._install_imported())
        self._watcher.start()

    def add(self, hooks: Iterable[Hook]) -> None:
        with self._lock:
            for hook in (hook for hook in hooks if hook.function not in self.status):
                module = hook.function.partition(":")[0]
                self._watcher.names |= {module, module.partition(".")[0]}
                self._waiting.append(hook)
                self.status[hook.function] = WAITING
        self._install_imported()

    def remove(self) -> None:
        with self._lock:
            self._watcher.stop()
            self._waiting.clear()
            while self._undo:
                self._undo.popitem()[1]()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _install_imported(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
            for hook in waiting:
                try:
                    if self._install(hook):
                        self.status[hook.function] = ACTIVE
                    else:
                        self._waiting.append(hook)
                except Exception as error:
                    self._give_up(hook, error)

    def _install(self, hook: Hook) -> bool:
        """Returns `False` if it is too early."""
        name, _, attribute = hook.function.partition(":")
        module = sys.modules.get(name)
        if module is None:
            if is_gone(name):
                raise ImportError(f"there is no module {name}")
            return False
        if name in self._watcher.loading:
            return False
        owner, attribute, function = patch.find(module, attribute)
        positions = patch.positions(function)
        for parameter in (one for one in (hook.path, hook.obj) if isinstance(one, str)):
            if not patch.takes(function, parameter):
                raise TypeError(f"it has no parameter {parameter!r}")
        # One function may go by several names, and one that is written in C may be inherited by several classes.
        key = function if inspect.isfunction(function) else (owner, attribute)
        if key not in self._undo:
            self._undo[key] = patch.wrap(owner, attribute, function, functools.partial(self._call, hook, positions))
        return True

    def _call(self, hook: Hook, positions: dict[str, int], original: Any, args: Any, kwargs: Any) -> Any:
        if hook.note is None:
            return self._observe(hook, original, Call(positions, args, kwargs))
        try:
            hook.note(Call(positions, args, kwargs))
        except Exception as error:
            log.warning("records may lack details from %s: %s", hook.function, error)
        return original(*args, **kwargs)

    def _give_up(self, hook: Hook, error: Exception) -> None:
        if hook.optional:
            del self.status[hook.function]
            return
        self.status[hook.function] = f"failed: {error}"
        log.warning(
            "calls of %s are not tracked: %s\nhint: if the library has changed, upgrade tensorkeep",
            hook.function,
            error,
        )
