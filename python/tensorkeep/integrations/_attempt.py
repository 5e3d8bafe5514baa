"""The `Checkpointer` behind a trainer. If the state is sharded, each rank has one, and repeats rank 0's calls."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from .. import internal
from .._engine import Reader
from ..checkpointer import Checkpointer
from ..records import Checkpoint, Pending
from ..store import Store
from ._logs import Logs

T = TypeVar("T")


class Channel(Protocol):
    """Takes rank 0's messages to the trainer's other processes."""

    rank: int

    def broadcast(self, message: bytes) -> bytes: ...

    def abort(self) -> None: ...


class Attempt:
    def __init__(self, store: Store, run: str, options: dict[str, Any]) -> None:
        self._store, self._run, self._options = store, run, options
        self._checkpointer: Checkpointer | None = None
        self._followers: Channel | None = None
        self.sharded: dict[str, object] | None = None
        """The objects that all ranks save together. With `None`, rank 0 is on its own."""
        self.parents: list[str] = []
        self.logs = Logs(run)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checkpointer": None, "_followers": None, "sharded": None}

    @property
    def is_open(self) -> bool:
        return self._checkpointer is not None

    def span(self, state: Mapping[str, object]) -> None:
        if self.sharded is None or any(state.get(name) is not obj for name, obj in self.sharded.items()):
            self.close(None)
        for name, obj in state.items():
            if self._checkpointer and name not in (self.sharded or {}):
                self._checkpointer.register(name, obj)
        self.sharded = dict(state)

    def lead(self, channel: Channel, work: Callable[[], str | None]) -> str | None:
        def with_followers() -> str | None:
            self._followers = channel
            try:
                return work()
            finally:
                self._followers = None
                channel.broadcast(b"")

        if self.sharded is None:
            return internal.from_leader(channel, work)
        while channel.rank and (message := channel.broadcast(b"")):
            name, arguments = pickle.loads(message)
            # These calls fail on all ranks or on none, and rank 0 decides what follows.
            with contextlib.suppress(Exception):
                getattr(self, name)(*arguments)
        return internal.from_leader(channel, with_followers)

    def _on_all_ranks(self, name: str, *arguments: object) -> None:
        if self._followers:
            self._followers.broadcast(pickle.dumps((name, arguments)))

    @property
    def _opened(self) -> Checkpointer:
        if self._checkpointer is None:
            raise RuntimeError("the attempt has not been opened")
        return self._checkpointer

    def open(self, settings: object, keep: object, anew: bool) -> None:
        if not self._checkpointer:
            self._on_all_ranks("open", settings, keep, anew)
            own = {"keep": keep, "rng": False, "restart": anew, "state": self.sharded}
            own["group"] = False if self.sharded is None else None
            self._checkpointer = internal.checkpointer(
                self._store, self._run, settings, self.parents, **self._options | own
            )

    def take_logs(self) -> None:
        self.logs.open(internal.points(self._opened))

    def resume(self, load: Callable[[Reader], T] | None = None) -> tuple[Checkpoint, T] | None:
        self._on_all_ranks("resume")
        return internal.resume(self._opened, functools.partial(self._load, load))

    def restore(self, checkpoint: str, load: Callable[[Reader], T] | None = None) -> T:
        self._on_all_ranks("restore", checkpoint)
        loaded: T = internal.restore(self._opened, checkpoint, functools.partial(self._load, load))
        return loaded

    def _load(self, load: Callable[[Reader], Any] | None, reader: Reader) -> Any:
        if self.sharded:
            internal.load_registered(self._opened, reader)
        elif self.sharded is not None:
            # The trainer has not sharded its model yet, and by then it is too late to fall back past damage.
            internal.check_share(self._opened, reader)
        return load(reader) if load else None

    def load_shards(self, location: str, checkpoint: str, names: list[str] | None) -> None:
        """Loads the sharded objects from any store, and leaves the run as it is."""
        self._on_all_ranks("load_shards", location, checkpoint, names)
        state = {name: obj for name, obj in (self.sharded or {}).items() if names is None or name in names}
        may_pickle = bool(self._options.get("allow_pickle"))
        with Checkpointer(
            location, self._run, state=state, rng=False, enabled=False, allow_pickle=may_pickle
        ) as reading:
            internal.restore(reading, checkpoint, functools.partial(internal.load_registered, reading))

    def continue_from(self, checkpoint: str) -> None:
        self._on_all_ranks("continue_from", checkpoint)
        internal.continue_from(self._opened, checkpoint)

    def reserve(self, size: int) -> None:
        self._on_all_ranks("reserve", size)
        internal.reserve(self._opened, None if self.sharded else size)

    def save(self, step: int | None, name: str | None, metrics: dict[str, float], entries: dict[str, Any]) -> Pending:
        self._on_all_ranks("save", step, name, metrics, entries)
        return self._opened.save(step, name=name, metrics=metrics, extras=entries)

    def wait(self) -> None:
        if self._checkpointer:
            self._on_all_ranks("wait")
            self._checkpointer.wait()

    def close(self, error: BaseException | None) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        self.logs.close()
        if checkpointer:
            self._on_all_ranks("close", error and SystemExit(1))
            checkpointer.__exit__(None, error, None)
