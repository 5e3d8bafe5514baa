"""Follows the training loaders through an epoch, and brings them back to where a checkpoint left them."""

import contextlib
import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from ...batches import reach
from ...live import handles, rng
from .._saver import log
from ._patches import Patches

_PARTS = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")
_PLAIN = (str, bytes, int, float, bool, type(None))


class Position:
    """A loader with a state of its own gets that back. Any other gives its batches again, from the same streams."""

    def __init__(self, loop: Any, patches: Patches) -> None:
        self._loop, self._patches = loop, patches
        self._generators: dict[str, handles.Callback] = {}
        self._made: dict[str, Any] = {}
        """When the script made the loaders."""
        self._start: dict[str, Any] = {}
        self._fetches = 0
        self._streams: dict[int, Any] = {}
        """Those before each fetch that may have drawn an order, and before the last."""
        self._seeding: set[int] = set()
        self._lengths: list[int] = []
        self._checksum: int | None = None
        self._replayed: dict[int, Any] = {}
        self._before_setup: Any = None
        patches.around(loop, "setup_data", self._set_up)
        # This comes once the loaders are made, and before they are first iterated.
        patches.around(loop, "_load_combined_loader_states", self._follow)

    @property
    def loaders(self) -> list[Any]:
        return loaders_of(self._loop)

    def state(self, is_within_epoch: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"made": self._made, "generators": self._generator_states()}
        if is_within_epoch:
            fetcher = self._loop._data_fetcher
            state |= {"start": self._start, "fetches": self._fetches, "streams": dict(self._streams)}
            state |= {"checksum": self._checksum, "fetched": fetcher.fetched, "done": fetcher.done}
            if self._all_have_state() and _is_plain(ahead := getattr(fetcher, "batches", [])):
                state["ahead"] = list(ahead)
        return state

    def why_inexact(self) -> str | None:
        for loader in self.loaders:
            if not handles.is_a(loader, "torch.utils.data", "DataLoader"):
                continue
            if _has_state(loader) and (cause := reach.why_state_is_incomplete(loader.dataset)):
                return f"{cause}\nhint: train on tensorkeep.Batches(loader)"
            keeps_streams = loader.num_workers and (loader.persistent_workers or _has_state(loader))
            if keeps_streams and reach.seems_random(reach.walk({"data": loader.dataset, "collate": loader.collate_fn})):
                return (
                    "the dataset seems to draw random numbers in workers whose streams cannot be saved\n"
                    "hint: use a plain DataLoader without persistent_workers, or train on tensorkeep.Batches(loader)"
                )
        return None

    def set_up(self, state: dict[str, Any]) -> None:
        """Has the script make its loaders as it did then. This changes the global streams."""
        loop, made = self._loop, state["made"]
        if loop._last_train_dl_reload_epoch != made["epoch"]:
            loop._combined_loader = None
        with Patches() as patches:
            patches.set(loop.epoch_progress.current, "processed", made["epoch"])
            patches.set(loop.epoch_progress.current, "completed", made["epoch"])
            rng.set_host_streams(made["streams"])
            loop.setup_data()

    def restore(self, state: dict[str, Any], own_states: list[Any]) -> None:
        """`own_states` are those of the loaders that have one. This changes the global streams."""
        combined, fetcher = self._loop._combined_loader, self._loop._data_fetcher
        if "start" not in state:
            if own_states:
                combined._load_state_dicts(own_states)
                # Some loaders take their state only as they are iterated, and that must not be the next epoch.
                self._begin_without_fetching()
            self._set_generators(state["generators"])
            return
        if state["start"]["is_first"]:
            combined.reset()
        self._set_generators(state["start"]["generators"])
        rng.set_host_streams(state["start"]["streams"])
        if "ahead" in state:
            combined._load_state_dicts(own_states)
            self._begin_without_fetching()
            self._fetches = combined._iterator._idx = state["fetches"]
            if state["ahead"]:
                fetcher.batches = state["ahead"]
        else:
            self._replay(state)
            combined._load_state_dicts(own_states)
            for index, loader in enumerate(self.loaders):
                if _has_state(loader):
                    combined._iterator.iterators[index] = iter(loader)
        self._set_generators(state["generators"])
        fetcher.fetched, fetcher.done = state["fetched"], state["done"]

    def skip_trained(self) -> None:
        """On other ranks no saved position fits. With the same whole batch, this still leaves the unseen samples."""
        progress, fetcher = self._loop.epoch_loop.batch_progress, self._loop._data_fetcher
        # Only its last batch ends an epoch in full.
        excess = 0 if progress.is_last_batch else max(0, progress.current.ready + 1 - self._loop.max_batches)
        for name, count in vars(progress.current).items():
            setattr(progress.current, name, count - excess)
        iter(fetcher)
        for _ in range(progress.current.ready):
            next(getattr(fetcher, "iterator_wrapper", fetcher), None)

    def _begin_without_fetching(self) -> None:
        fetcher = self._loop._data_fetcher
        with Patches() as patches:
            if hasattr(fetcher, "prefetch_batches"):
                patches.set(fetcher, "prefetch_batches", 0)
            iter(fetcher)

    def _replay(self, state: dict[str, Any]) -> None:
        log.info("fetching %d batches again, to go on within the epoch", state["fetches"])
        fetcher, self._replayed = self._loop._data_fetcher, dict(state["streams"])
        iter(fetcher)
        # A `training_step` that takes `dataloader_iter` fetches by itself.
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        with contextlib.suppress(StopIteration):
            while self._fetches < state["fetches"]:
                next(batches)
        self._replayed = {}
        if (self._fetches, self._checksum) != (state["fetches"], state["checksum"]):
            log.warning(
                "the resume is not exact: the loader now gives another batch at the place where the epoch stopped\n"
                "hint: keep the data as it was, and seed what splits or shuffles it; or train on "
                "tensorkeep.Batches(loader)"
            )

    def _set_up(self, stock: Any) -> None:
        self._before_setup = rng.host_streams()
        stock()

    def _follow(self, stock: Any) -> None:
        stock()
        combined = self._loop._combined_loader
        self._made = {"epoch": self._loop.trainer.current_epoch, "streams": self._before_setup}
        roots = {f"{n}/{part}": getattr(one, part, None) for n, one in enumerate(self.loaders) for part in _PARTS}
        roots |= {f"{path}/generator": getattr(one, "generator", None) for path, one in roots.items()}
        found = reach.generators_in(reach.walk(roots, [self._loop.trainer, self._loop.trainer.lightning_module]))
        self._generators = {path: callback for path, one in found.items() if (callback := handles.as_callback(one))}
        if not hasattr(combined, "_unfollowed"):
            kind = type(combined)
            methods = {"__iter__": self._iterate, "__next__": self._fetch, "_unfollowed": kind}
            self._patches.set(combined, "__class__", type(kind.__name__, (kind,), methods))

    def _iterate(self) -> Any:
        combined = self._loop._combined_loader
        # Persistent workers get their seeds only once.
        is_first = all(getattr(one, "_iterator", None) is None for one in self.loaders)
        self._start = {"streams": rng.host_streams(), "generators": self._generator_states(), "is_first": is_first}
        self._fetches, self._streams, self._checksum, self._seeding = 0, {}, None, {0}
        self._lengths = [length for one in self.loaders if (length := _length(one))]
        return combined._unfollowed.__iter__(combined)

    def _fetch(self) -> Any:
        combined, number = self._loop._combined_loader, self._fetches
        if number in self._replayed:
            rng.set_host_streams(self._replayed[number])
        # The shorter of several loaders starts again within the epoch.
        if number and any(number % length == 0 for length in self._lengths):
            self._seeding = {0} | {number - number % length for length in self._lengths}
        self._streams = {one: streams for one, streams in self._streams.items() if one in self._seeding}
        self._streams[number], self._fetches = rng.host_streams(), number + 1
        self._checksum = None
        fetched = combined._unfollowed.__next__(combined)
        self._checksum = _checksum(fetched[0])
        return fetched

    def _all_have_state(self) -> bool:
        return all(map(_has_state, self.loaders))

    def _generator_states(self) -> dict[str, Any]:
        return {path: one.save() for path, one in self._generators.items()}

    def _set_generators(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self._generators.keys():
            state = states[path]
            self._generators[path].load(state.cpu() if handles.is_a(state, "torch", "Tensor") else state)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, dict | list | tuple):
        for item in batch.values() if isinstance(batch, dict) else batch:
            yield from _leaves(item)
    else:
        yield batch


def _is_plain(batch: Any) -> bool:
    return all(isinstance(one, (*_PLAIN, sys.modules["torch"].Tensor)) for one in _leaves(batch))


def _checksum(batch: Any) -> int:
    """Of a few values of the batch, so that it costs next to nothing."""
    torch, values = sys.modules["torch"], []
    for one in itertools.islice(_leaves(batch), 4):
        is_dense = type(one) is torch.Tensor and one.layout == torch.strided and not one.is_nested
        if is_dense and one.is_cpu and one.is_contiguous():
            values.append(one.view(-1)[:: one.numel() // 31 + 1].tolist())
    return zlib.crc32(repr(values).encode())
