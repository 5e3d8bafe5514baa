"""Map-style datasets: each fetch is seeded from its position, so any batch can be made without those before it."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ..live.handles import as_callback
from . import parts
from .order import Order, Task, sampler_parts
from .prepared import Prepared, is_shard
from .seeds import Key, Streams, derive
from .source import END, UNSAVED_HINT, Position, log, warn_once
from .workers import StandIn, Workers


def can_index(loader: data.DataLoader[Any]) -> bool:
    """Tells whether the loader's attributes say all that it does. A subclass's own `__iter__` may do anything."""
    stock = type(loader).__iter__.__module__.partition(".")[0] in ("torch", "torchdata") or is_shard(loader)
    return stock and not isinstance(loader.dataset, data.IterableDataset)


class Indexed:
    """Reads a map-style dataset through a second loader with the same settings."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._prepared = Prepared(loader) if is_shard(loader) else None
        loader = self._prepared.base if self._prepared else loader
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._sampler_parts = sampler_parts(self._sampler, loader.dataset)
        self._epoch_start: dict[str, Any] | None = None
        """The samplers' state as the epoch began. A resume draws the epoch's order again from there."""
        self._shared: dict[str, Any] = {}
        """The saved states of those generators of the samplers that others draw from too."""
        self._warned: set[str] = set()
        self._streams = Streams()
        self._fetcher = _Fetcher(loader, self._streams)
        # With no workers and nothing to pin, the second loader would only add its overhead to that of seeding.
        self._direct = loader.num_workers == 0 and not loader.pin_memory
        self._tasks = _Tasks()
        self._generator = torch.Generator()
        self._workers = Workers(
            data.DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                generator=self._generator,
                num_workers=loader.num_workers,
                pin_memory=loader.pin_memory,
                pin_memory_device=loader.pin_memory_device,
                timeout=loader.timeout,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                prefetch_factor=loader.prefetch_factor,
                persistent_workers=loader.persistent_workers,
            )
        )
        self._order: Order | None = None
        self._batches: Iterator[Any] = iter(())
        self._saved_fingerprint: str | None = None

    def fetch(self, at: Position) -> Any:
        try:
            if self._order is None:
                self._open(at)
            batch = next(self._batches, END)
        except BaseException:
            # There is no telling whether the loader moved on, so the next call starts again from `at`.
            self._close()
            raise
        if type(batch) is _ChangedInWorker:
            cause = f"{batch.path} changes in the workers, whose copies are not saved"
            warn_once(self._warned, cause, "derive it from the index or the epoch, or use num_workers=0")
            batch = batch.batch
        if self._prepared and batch is not END:
            return self._prepared.deliver(batch, is_last=self.ends_at(replace(at, batch=at.batch + 1)))
        return batch

    def ends_at(self, at: Position) -> bool:
        return self._order is not None and self._order.ends_by(at.batch)

    def finish_epoch(self) -> None:
        self._order, self._batches, self._epoch_start = None, iter(()), None
        self._workers.finish_epoch()

    def state_dict(self, at: Position) -> dict[str, Any]:
        fingerprint = self._saved_fingerprint if self._order is None else self._order.fingerprint
        samplers = self._sampler_parts.snapshot() if self._epoch_start is None else self._epoch_start
        state = {"order_fingerprint": fingerprint, "samplers": self._sampler_parts.only_own(samplers)}
        state["shared_generators"] = self._order.drawn_by_others() if self._order else self._shared
        state |= self._fetcher.state_dict() | (self._prepared.save() if self._prepared else {})
        if unsaved := self._sampler_parts.unsaved or self._fetcher.parts.unsaved:
            warn_once(self._warned, f"{unsaved} changes, and cannot be saved", UNSAVED_HINT)
        return {name: part for name, part in state.items() if part or name == "sampler_seed"}

    def load_state_dict(self, state: Mapping[str, Any], *, same_shape: bool) -> None:
        self._close()
        self._saved_fingerprint = state.get("order_fingerprint") if same_shape else None
        self._epoch_start = state.get("samplers")
        self._sampler_parts.put_back(self._epoch_start or {})
        self._shared = state.get("shared_generators", {})
        self._sampler_parts.put_back({"generators": self._shared})
        if self._prepared:
            self._prepared.load(state)
        if cause := self._fetcher.load_state_dict(state):
            warn_once(self._warned, cause, "build the loader as the saved run did")

    def _open(self, at: Position) -> None:
        if self._epoch_start is None:
            self._epoch_start = self._sampler_parts.snapshot()
        # Drawing the order again must not take those generators back for the others.
        shared = {path: one for path, one in self._sampler_parts.generators().items() if path in self._shared}
        present, self._shared = parts.states_of(shared), {}
        self._sampler_parts.put_back(self._sampler_parts.only_own(self._epoch_start))
        order_seed = at.seed
        if self._prepared:
            self._prepared.begin_epoch(at.epoch)
            order_seed = self._prepared.common_seed(at.seed)
        order = Order(self._sampler, self._sampler_parts, self._streams, order_seed, at.epoch)
        saved, self._saved_fingerprint = self._saved_fingerprint, None
        if saved is not None and saved != order.fingerprint:
            log.warning(
                "Batches cannot resume exactly, because the sampler's order for epoch %d is not the saved one; "
                "it goes on from batch %d of the new order\n"
                "hint: keep the sampler as it was, and register it if the script changes it",
                at.epoch,
                at.batch,
            )
        order.skip(at.batch)
        self._sampler_parts.put_back({"generators": present} if present else {})
        self._order = self._tasks.order = order
        self._fetcher.begin(at.seed)
        if self._direct:
            self._batches = map(self._fetcher.__getitem__, order)
        elif not order.ends_by(at.batch):
            self._generator.manual_seed(derive((b"workers", at.seed, at.epoch, 0))[0])
            self._batches = self._workers.start_epoch()

    def _close(self) -> None:
        self._order, self._batches = None, iter(())
        self._workers.stop()


class _Tasks:
    """The second loader's sampler: a loader keeps one for life, and the order changes every epoch."""

    order: Order

    def __iter__(self) -> Iterator[Task]:
        return self.order


class _ChangedInWorker(NamedTuple):
    """A batch, and the news that an attribute of the dataset has changed in the worker that made it."""

    batch: Any
    path: str


class _Fetcher(StandIn, data.Dataset[Any]):
    """The second loader's dataset: maps a task to its collated batch.

    Without workers, the dataset's own generators run on, and are saved. Workers have copies of them that nobody could
    save, so there they are seeded for each fetch, as the global streams are.
    """

    def __init__(self, loader: data.DataLoader[Any], streams: Streams) -> None:
        self.dataset = loader.dataset
        self.seed, self._has_begun = 0, False
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._has_workers = loader.num_workers > 0
        self._streams = streams
        stock_collate = self._collate in (data.default_collate, data.default_convert)
        self._may_draw = not (stock_collate and _only_looks_up(self.dataset))
        self.parts = self._find_parts()
        self._generators: dict[str, Any] = {}
        self._fetches = 0

    def _find_parts(self) -> parts.Parts:
        return parts.Parts(
            {"dataset": self.dataset, "collate_fn": self._collate} if self._may_draw else {}, has_caches=True
        )

    def begin(self, seed: int) -> None:
        if not self._has_begun:
            self.parts.begin()
        self.seed, self._has_begun = seed, True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parts": None}

    def state_dict(self) -> dict[str, Any]:
        snapshot = self.parts.snapshot()
        state: dict[str, Any] = {"dataset_parts": snapshot if self._has_begun else self.parts.only_own(snapshot)}
        if self._has_workers:
            state["seeds_generators"] = bool(state["dataset_parts"].pop("generators", None))
        if as_callback(self.dataset):
            state["dataset_state"] = copy.deepcopy(self.dataset.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        """Returns why the samples will not be the same, if they will not."""
        saved = state.get("dataset_parts", {})
        lacking = self.parts.put_back(saved)
        if "dataset_state" in state and as_callback(self.dataset):
            self.dataset.load_state_dict(copy.deepcopy(state["dataset_state"]))
        if lacking:
            return f"the generator {lacking[0]} is not there"
        if "generators" in saved if self._has_workers else state.get("seeds_generators"):
            return "the dataset's own generators give different numbers with workers than without"
        return None

    def __getitem__(self, task: Task) -> Any:
        (purpose, _, epoch, batch), indices = task
        key = purpose, self.seed, epoch, batch
        if not self._may_draw:
            return self._fetch(indices)
        if not self._has_workers:
            batch = self._streams.call(key, self._fetch, indices)
            self.parts.watch_caches()
            return batch
        return self._fetch_in_worker(key, indices)

    def _fetch_in_worker(self, key: Key, indices: Any) -> Any:
        self._fetches += 1
        if self._fetches == 1:
            self._generators = self._find_parts().generators()
        parts.seed_each(self._generators, key)
        batch = self._streams.call(key, self._fetch, indices)
        if self._fetches == 1:
            # What the first fetch sets up is no state. If that includes a generator, the fetch was not seeded.
            self.parts = self._find_parts()
            before, self._generators = self._generators, self.parts.generators()
            if self._generators.keys() - before.keys():
                parts.seed_each(self._generators, key)
                batch = self._streams.call(key, self._fetch, indices)
        elif self._fetches == 2 and (counter := self.parts.changed_state()):
            return _ChangedInWorker(batch, counter)
        return batch

    def _fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self._collate(dataset[indices])
        if get_many := getattr(dataset, "__getitems__", None):
            return self._collate(get_many(indices))
        return self._collate([dataset[index] for index in indices])


def _only_looks_up(dataset: object) -> bool:
    # Exact types, because a subclass may augment.
    if type(dataset) is data.TensorDataset:
        return all(type(tensor) is torch.Tensor for tensor in dataset.tensors)
    if type(dataset) is data.Subset:
        return _only_looks_up(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        return all(map(_only_looks_up, dataset.datasets))
    return False


def _unchanged(batch: Any) -> Any:
    return batch
