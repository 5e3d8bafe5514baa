"""Makes a load of a path read a checkpoint instead."""

import os
import shutil
import tempfile
import threading
from collections.abc import Mapping

from ..records import Checkpoint
from ..store import Store


class Overrides:
    def __init__(self, store: Store, inputs: Mapping[str, str]) -> None:
        """Fails for a ref that names nothing to load: going on with another model would be worse."""
        self._store = store
        self.checkpoints = {os.path.abspath(path): store.get(ref) for path, ref in inputs.items()}
        for checkpoint in self.checkpoints.values():
            store._engine.check_held(checkpoint.id)
        self.used: set[str] = set()
        self._directory: str | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()

    def substitute(self, path: str) -> tuple[str, Checkpoint] | None:
        """The files to read in place of `path`, written out on first use, and their checkpoint."""
        path = os.path.abspath(path)
        checkpoint = self.checkpoints.get(path)
        if checkpoint is None:
            return None
        self.used.add(path)
        with self._lock:
            self._directory = self._directory or tempfile.mkdtemp(prefix="tensorkeep-inputs-")
            copy = os.path.join(self._directory, checkpoint.id, os.path.basename(path))
            if not os.path.exists(copy):
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                self._store.export(checkpoint, copy)
        return copy, checkpoint

    def close(self) -> None:
        if self._directory and os.getpid() == self._pid:
            shutil.rmtree(self._directory, ignore_errors=True)
