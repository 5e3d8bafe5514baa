"""Follows a prepared loader through its epochs, so that `for batch in loader` goes on where it stopped."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...batches.reach import why_state_is_incomplete
from ...errors import Conflict, Unsupported
from ...live import rng


@dataclass
class _Pass:
    """One time through the loader."""

    start: dict[str, Any]
    first_step: int
    batches: int = 0
    before_last: Any = None
    """The random streams before the last batch was taken, which is when the loader fetched the next."""
    is_at_end: bool = False
    left_at_step: int | None = None


class Position:
    """The batches that an epoch has given are fetched again, from the same random streams, and thrown away."""

    def __init__(self, loader: Any, step: Callable[[], int], is_in_batches: Callable[[Any], bool]) -> None:
        if not all(hasattr(loader, name) for name in ("iteration", "end_of_dataloader", "get_sampler")):
            raise Unsupported(
                f"cannot follow a {type(loader).__name__}: it is not what a supported Accelerate prepares\n"
                "hint: upgrade tensorkeep, or install a version that docs/reference/trainers.md names"
            )
        self._loader, self._step, self._is_in_batches = loader, step, is_in_batches
        self._pass: _Pass | None = None
        self._restored: dict[str, Any] | None = None
        self._last_step = 0
        stock = getattr(type(loader), "_unfollowed", type(loader))
        methods = {"__iter__": lambda own: self._follow(stock.__iter__(own)), "_unfollowed": stock}
        # The loader's `__class__` is a property, which makes it pass for a `DataLoader`.
        vars(object)["__class__"].__set__(loader, type(stock.__name__, (stock,), methods))
        if loader.use_stateful_dataloader:
            self._use_up_iterator()
        # Accelerate fetches a batch ahead. If that draws from this process's streams, only a replay is exact.
        is_iterable = isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)
        self._uses_own_state = loader.use_stateful_dataloader and (is_iterable or loader.num_workers > 0)
        self._uses_own_state &= not why_state_is_incomplete(loader.dataset)

    def state_dict(self) -> dict[str, Any]:
        if self._restored:
            return self._restored
        at, loader = self._pass, self._loader
        state: dict[str, Any] = {"start": self._order(), "batches": 0}
        if self._uses_own_state:
            state["own"] = loader.state_dict()
        if at and at.is_at_end:
            state["start"]["iteration"] = at.start["iteration"] + 1
        elif at and self._is_in_progress(at):
            state |= {"start": at.start, "batches": at.batches, "before_last": at.before_last}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass = self._restored = None
        if self._is_in_batches(self._loader):
            return
        if "own" in state and self._uses_own_state:
            self._loader.load_state_dict(state["own"])
            self._loader.dl_state_dict = state["own"]
            if not state["batches"]:
                self._use_up_iterator()
        self._set_order(state["start"])
        self._restored = state if state["batches"] else None

    def _use_up_iterator(self) -> None:
        """A stateful loader has one ready at first, and after a load. That pass would draw otherwise than the rest."""
        streams, order = rng.host_streams(), self._order()
        iter(self._loader.base_dataloader)
        rng.set_host_streams(streams)
        self._set_order(order)

    def _is_in_progress(self, at: _Pass) -> bool:
        """A pass that was left by `break` counts if training stopped there, and not if it was only a look."""
        return at.left_at_step is None or at.first_step != at.left_at_step == self._current_step()

    def _current_step(self) -> int:
        """The loader outlives its checkpointer, and may be copied into a forked process."""
        with contextlib.suppress(ReferenceError, Conflict):
            self._last_step = self._step()
        return self._last_step

    def _follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        loader, restored, self._restored = self._loader, self._restored, None
        at = self._pass = _Pass(self._order() | {"streams": rng.host_streams()}, self._current_step())
        put_back = None
        if restored:
            put_back = at.start["streams"]
            at.start, at.batches = restored["start"], restored["batches"]
            rng.set_host_streams(at.start["streams"])
            self._set_order(at.start)
            if "own" not in restored or not self._uses_own_state:
                self._replay(batches, restored)
                rng.set_host_streams(put_back)
                put_back = None
        try:
            while True:
                at.before_last = rng.host_streams() if loader.num_workers == 0 else None
                batch = next(batches, at)
                if put_back:
                    rng.set_host_streams(put_back)
                    put_back = None
                if batch is at:
                    break
                at.batches, at.is_at_end = at.batches + 1, loader.end_of_dataloader
                yield batch
        finally:
            at.left_at_step = self._current_step()
        if self._pass is at:
            self._pass = None

    def _replay(self, batches: Iterator[Any], restored: dict[str, Any]) -> None:
        for number in range(1, restored["batches"] + 1):
            if number == restored["batches"] and restored["before_last"]:
                rng.set_host_streams(restored["before_last"])
            next(batches, None)

    def _generators(self) -> dict[str, Any]:
        loader = self._loader
        found = {
            "loader": loader.generator,
            "sampler": getattr(loader.get_sampler(), "generator", None),
            "synchronized": getattr(loader, "synchronized_generator", None),
        }
        return {name: one for name, one in found.items() if isinstance(one, sys.modules["torch"].Generator)}

    def _order(self) -> dict[str, Any]:
        """What decides the order of the next epoch, besides the global streams."""
        return {
            "iteration": self._loader.iteration,
            "seed": getattr(self._loader.get_sampler(), "initial_seed", None),
            "generators": {name: one.get_state() for name, one in self._generators().items()},
        }

    def _set_order(self, order: dict[str, Any]) -> None:
        self._loader.iteration = order["iteration"]
        if order["seed"] is not None:
            self._loader.get_sampler().initial_seed = order["seed"]
        for name, generator in self._generators().items():
            if name in order["generators"]:
                generator.set_state(order["generators"][name].cpu())
