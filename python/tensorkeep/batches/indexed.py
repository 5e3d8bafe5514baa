"""Map-style datasets: each fetch is seeded from its position, so any batch can be made without those before it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from .order import Order, Task
from .seeds import Streams, derive
from .source import END, Position, log
from .workers import StandIn, Workers


def can_index(loader: data.DataLoader[Any]) -> bool:
    """Tells whether the loader's attributes say all that it does. A subclass's own `__iter__` may do anything."""
    stock = type(loader).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")
    return stock and not isinstance(loader.dataset, data.IterableDataset)


class Indexed:
    """Reads a map-style dataset through a second loader with the same settings."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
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
            return next(self._batches, END)
        except BaseException:
            # There is no telling whether the loader moved on, so the next call starts again from `at`.
            self._close()
            raise

    def ends_at(self, at: Position) -> bool:
        return self._order is not None and self._order.ends_by(at.batch)

    def finish_epoch(self) -> None:
        self._order, self._batches = None, iter(())
        self._workers.finish_epoch()

    def state_dict(self, at: Position) -> dict[str, Any]:
        fingerprint = self._saved_fingerprint if self._order is None else self._order.fingerprint
        return {} if fingerprint is None else {"order_fingerprint": fingerprint}

    def load_state_dict(self, state: Mapping[str, Any], *, same_shape: bool) -> None:
        self._close()
        self._saved_fingerprint = state.get("order_fingerprint") if same_shape else None

    def _open(self, at: Position) -> None:
        order = Order(self._sampler, self._streams, at.seed, at.epoch)
        saved, self._saved_fingerprint = self._saved_fingerprint, None
        if saved is not None and saved != order.fingerprint:
            log.warning(
                "Batches cannot resume exactly, because the sampler's order for epoch %d is not the saved one; "
                "it goes on from batch %d of the new order\n"
                "hint: keep the sampler as it was, and let it draw only from the global streams, "
                "its `generator` attribute or what `set_epoch` gives it",
                at.epoch,
                at.batch,
            )
        order.skip(at.batch)
        self._order = self._tasks.order = order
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


class _Fetcher(StandIn, data.Dataset[Any]):
    """The second loader's dataset: maps a task to its collated batch."""

    def __init__(self, loader: data.DataLoader[Any], streams: Streams) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._streams = streams
        stock_collate = self._collate in (data.default_collate, data.default_convert)
        self._may_draw = not (stock_collate and _only_looks_up(self.dataset))

    def __getitem__(self, task: Task) -> Any:
        key, indices = task
        return self._streams.call(key, self._fetch, indices) if self._may_draw else self._fetch(indices)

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
