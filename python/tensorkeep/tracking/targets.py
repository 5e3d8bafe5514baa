"""Finds the file behind a path or a file object, and tells when one that is open has been closed."""

import contextlib
import os
import stat
import weakref
from typing import Any


def path_of(target: Any) -> str | None:
    """`None` for a buffer, a pipe or the like."""
    if isinstance(target, (str, bytes)) or hasattr(target, "__fspath__"):
        return os.fsdecode(target).removeprefix("file://")
    descriptor = descriptor_of(target)
    if descriptor is None:
        return None
    name = getattr(target, "name", None)
    if isinstance(name, str | bytes | os.PathLike) and _identity(name) == _identity(descriptor):
        return os.fsdecode(name)
    with contextlib.suppress(OSError):
        link = os.readlink(f"/proc/self/fd/{descriptor}")
        return link if _identity(link) == _identity(descriptor) else None
    return None


def descriptor_of(target: Any) -> int | None:
    # Asking a SpooledTemporaryFile for its descriptor would move it to disk.
    if getattr(target, "_rolled", True) is False:
        return None
    try:
        descriptor: int = target.fileno()
        return descriptor if stat.S_ISREG(os.fstat(descriptor).st_mode) else None
    except (AttributeError, OSError, ValueError):
        return None


def _identity(file: Any) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino


class OpenFile:
    """Goes by the descriptor: a compressing wrapper is closed before the file under it has all its bytes."""

    def __init__(self, file: Any, descriptor: int) -> None:
        self._descriptor, self.identity = descriptor, _identity(descriptor)
        # A strong reference would keep `dump(model, open(path, "wb"))` from ever closing its file.
        self._file = weakref.ref(file)

    def is_closed(self) -> bool:
        return _identity(self._descriptor) != self.identity

    def is_at(self, path: str) -> bool:
        return _identity(path) == self.identity

    def flush(self) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            self._file().flush()  # type: ignore[union-attr]
