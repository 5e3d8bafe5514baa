"""Tells when a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that finds nothing itself. It calls `imported` once one of the `names` has been run."""

    def __init__(self, imported: Callable[[str], None]) -> None:
        self.names: set[str] = set()
        self.loading: set[str] = set()
        self._imported = imported

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.names or self not in sys.meta_path:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._run)  # type: ignore[assignment]
        return spec

    def _run(self, loader: Any, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = loader
        self.loading.add(name)
        try:
            loader.exec_module(module)
        finally:
            self.loading.discard(name)
        self._imported(name)


class _Loader:
    def __init__(self, loader: Any, run: Callable[[Any, Any], None]) -> None:
        self._loader, self._run = loader, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._run(self._loader, module)


def is_gone(name: str) -> bool:
    """Whether the module's package is imported, and has no such module."""
    package, *steps = name.split(".")
    path = getattr(sys.modules.get(package), "__path__", None)
    if path is None or name in sys.modules:
        return False
    for step in steps:
        spec = PathFinder.find_spec(step, list(path))
        if spec is None:
            return True
        # Listing the path of a namespace package would look for its parent, which may not be imported.
        path = [f"{folder}/{step}" for folder in path]
    return False
