"""Makes a load of a path read a checkpoint instead."""

import logging
import os
import threading
from collections.abc import Mapping

from ..records import Checkpoint
from ..store import Store

log = logging.getLogger("tensorkeep")


class Overrides:
    def __init__(self, store: Store, inputs: Mapping[str, str]) -> None:
        """Fails for a ref that names nothing: going on with another model would be worse."""
        self._store = store
        self.checkpoints = {os.path.abspath(path): store.get(ref) for path, ref in inputs.items()}
        self.used: set[str] = set()
        self._overwritten: set[str] = set()
        self._directory: str | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()

    def check_held(self) -> None:
        for checkpoint in self.checkpoints.values():
            self._store._engine.check_held(checkpoint.id)

    def find(self, path: str) -> Checkpoint | None:
        path = os.path.abspath(path)
        if path in self.checkpoints:
            self.used.add(path)
        return self.checkpoints.get(path)

    def substitute(self, path: str, suffix: str = "") -> tuple[str, Checkpoint] | None:
        """The files to read in place of `path`, written out on first use, and their checkpoint."""
        checkpoint = self.find(path)
        if checkpoint is None:
            return None
        import tempfile  # Slow to import, and seldom needed.

        with self._lock:
            self._directory = self._directory or tempfile.mkdtemp(prefix="tensorkeep-inputs-")
            copy = os.path.join(self._directory, checkpoint.id, os.path.basename(os.path.abspath(path)))
            if checkpoint.kind == "state" and not copy.endswith((suffix, ".safetensors")):
                copy += suffix
            if not os.path.exists(copy):
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                self._store._engine.write_out(checkpoint.id, copy)
        return copy, checkpoint

    def note_save(self, path: str | None) -> None:
        """A script that reads back its own save would get the input, and nothing would tell it so."""
        if path and (path := os.path.abspath(path)) in self.checkpoints and path not in self._overwritten:
            self._overwritten.add(path)
            log.warning(
                "%s was saved, but loads of it still read %r, which was given as its input\nhint: save to another path",
                path,
                self.checkpoints[path],
            )

    def close(self) -> None:
        if self._directory and os.getpid() == self._pid:
            import shutil

            shutil.rmtree(self._directory, ignore_errors=True)
