"""Loaders that can only be read in sequence: they resume from their own state, or are replayed."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils import data

from ..state import objects
from . import parts, reach
from .order import Samplers, sampler_parts
from .seeds import Streams, global_states, seed_streams
from .source import END, UNSAVED_HINT, Position, log, warn_once
from .workers import StandIn, Workers


class Streamed:
    """Reads an iterable dataset, or a loader with its own `__iter__`, through a shallow copy of the loader."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._loader = copy.copy(loader)
        self._workers = Workers(self._loader)
        self._streams = Streams()
        self._owner_key, self._owner = _state_owner(self._loader)
        self._samplers = Samplers(None, 0, 0)
        self._batches: Iterator[Any] | None = None
        # The batch that `ends_at` had to read.
        self._ahead: list[Any] = []
        # The owner's state at the current position, while the owner itself is somewhere else.
        self._held_state: Any = None
        self._just_restored = self._has_opened = False
        self._workers_changed = False
        self._warned = False
        self._warned_of: set[str] = set()
        self._own_generators: dict[str, Any] = {}
        self._after_last_read: dict[str, Any] = {}
        is_iterable = isinstance(self._dataset, data.IterableDataset)
        self._parts = parts.Parts({"dataset": self._dataset, "collate_fn": loader.collate_fn})
        self._sampler_parts = sampler_parts(
            None if is_iterable else loader.batch_sampler or loader.sampler, self._dataset
        )
        # Where a replay begins: the state of the dataset and the samplers as the epoch began.
        self._epoch_start: dict[str, Any] | None = None
        # With an owner, this instead: the generators and attributes that its state may leave out.
        self._held_parts: dict[str, Any] | None = None

        # torch shards and seeds a DataPipe only if it can see it.
        plain = isinstance(self._dataset, data.IterableDataset) and not isinstance(self._dataset, data.IterDataPipe)
        if loader.num_workers > 0 and self._owner is not None:
            self._loader.collate_fn = _WatchingStreams(loader.collate_fn)
        if plain and loader.num_workers > 0 and self._owner is None:
            vars(self._loader)["dataset"] = _SeededEpochs(self._dataset, loader)

    def fetch(self, at: Position) -> Any:
        if self._ahead:
            if self._ahead[0] is not END:
                self._held_state = self._held_parts = None
            return self._ahead.pop()
        try:
            batch = self._read(at, at.batch, self._batches if self._batches is not None else self._open(at))
            if batch is END and at.batch == 0 and self._just_restored:
                # Between epochs, some datasets still describe the end of the last one.
                self._workers.finish_epoch()
                batch = self._read(at, 0, self._open(at))
        except BaseException:
            self._abandon()
            raise
        self._just_restored = False
        return batch

    def ends_at(self, at: Position) -> bool:
        if not self._ahead:
            state, beside = self._own_state(), self._parts_beside_owner()
            self._ahead.append(self.fetch(at))
            if self._ahead[0] is not END:
                self._held_state, self._held_parts = state, beside
        return self._ahead[0] is END

    def finish_epoch(self) -> None:
        self._batches, self._ahead, self._epoch_start = None, [], None
        self._workers.finish_epoch()

    def state_dict(self, at: Position) -> dict[str, Any]:
        state: dict[str, Any] = {"num_workers": self._loader.num_workers}
        if self._owner is None:
            start = self._snapshot() if self._epoch_start is None else self._epoch_start
            if unsaved := self._sampler_parts.unsaved or self._parts.unsaved:
                warn_once(self._warned_of, f"{unsaved} changes, and cannot be saved", UNSAVED_HINT)
            if shared := parts.moved_since(self._own_generators, self._after_last_read):
                cause = f"the loop draws from {min(shared)} too, which a replay cannot repeat"
                warn_once(self._warned_of, cause, "give the dataset a generator of its own")
            return state | ({"epoch_start": start} if any(start.values()) else {})
        started = self._batches is not None or bool(self._ahead)
        # A dataset that has run out may have rewound itself, so its state cannot say this.
        if started and at.batch > 0 and self.ends_at(at):
            state["exhausted"] = True
        if self._held_state is not None:
            state[self._owner_key] = copy.deepcopy(self._held_state)
        elif started or at.batch == 0:
            if self._batches is None and self._owner is self._loader:
                # Left to itself, the loader would start the epoch unseeded.
                self._open(at)
            state[self._owner_key] = self._own_state()
        beside = self._parts_beside_owner() if self._held_parts is None else self._held_parts
        return state | ({"dataset_parts": beside} if beside else {})

    def load_state_dict(self, state: Mapping[str, Any], *, same_shape: bool) -> None:
        self._batches, self._ahead = None, [END] if state.get("exhausted") else []
        self._workers.stop()
        self._workers_changed = state.get("num_workers") != self._loader.num_workers
        usable = self._owner is not None and not self._workers_changed
        self._held_state = copy.deepcopy(state.get(self._owner_key)) if usable else None
        self._held_parts = state.get("dataset_parts") if usable else None
        self._epoch_start = state.get("epoch_start")

    def _snapshot(self) -> dict[str, Any]:
        return {"dataset": self._parts.snapshot(), "samplers": self._sampler_parts.snapshot()}

    def _parts_beside_owner(self) -> dict[str, Any]:
        return self._parts.snapshot() if self._owner is not None else {}

    def _open(self, at: Position) -> Iterator[Any]:
        if not self._has_opened:
            self._has_opened = True
            self._parts.begin()
        is_replayed_here = self._owner is None and self._loader.num_workers == 0
        self._own_generators = self._parts.generators() if is_replayed_here else {}
        if self._owner is None and self._epoch_start is None:
            self._epoch_start = self._snapshot()
        elif self._owner is None and self._epoch_start:
            self._parts.put_back(self._epoch_start["dataset"])
            self._sampler_parts.put_back(self._epoch_start["samplers"])
        self._samplers = Samplers(self._loader, at.seed, at.epoch)
        batches: Iterator[Any] = self._seeded(b"start", at, 0, self._start, at)
        self._just_restored = self._held_state is not None
        if not self._just_restored and at.batch > 0:
            self._warn_of_replay(at)
            for batch in range(at.batch):
                if self._read(at, batch, batches) is END:
                    break
        self._batches, self._held_state, self._held_parts = batches, None, None
        return batches

    def _start(self, at: Position) -> Iterator[Any]:
        self._samplers.set_epoch()
        if isinstance(self._loader.dataset, _SeededEpochs):
            self._loader.dataset.at = copy.copy(at)
        if isinstance(self._dataset, data.IterableDataset):
            _set_epoch(self._dataset, at.epoch)
        if self._held_state is not None:
            self._parts.put_back(self._held_parts or {})
            self._owner.load_state_dict(copy.deepcopy(self._held_state))
        return self._workers.start_epoch()

    def _read(self, at: Position, batch: int, batches: Iterator[Any]) -> Any:
        read = self._seeded(b"fetch", at, batch, next, batches, END)
        self._after_last_read = parts.states_of(self._own_generators)
        return read

    def _seeded(self, purpose: bytes, at: Position, batch: int, function: Callable[..., Any], *args: Any) -> Any:
        with self._samplers:
            return self._streams.call((purpose, at.seed, at.epoch, batch), function, *args)

    def _own_state(self) -> Any:
        return None if self._owner is None else copy.deepcopy(self._owner.state_dict())

    def _abandon(self) -> None:
        """A generator that raised looks finished, so the next fetch must start another."""
        opened, self._batches = self._batches is not None, None
        try:
            if opened:
                self._held_state = self._own_state()
        finally:
            self._workers.stop()

    def _warn_of_replay(self, at: Position) -> None:
        if self._warned:
            return
        self._warned = True
        if self._workers_changed:
            cause = "num_workers is not the saved one, so samples may be repeated or missed"
            hint = "resume an iterable dataset with the same num_workers"
        elif incomplete := reach.why_state_is_incomplete(self._dataset):
            cause, hint = incomplete, "the resume is still exact; to avoid the replay, shuffle and augment beforehand"
        elif isinstance(self._dataset, data.IterableDataset):
            cause = f"it has no state to resume {type(self._dataset).__name__} from"
            hint = "give the dataset state_dict and load_state_dict and, with workers, use a StatefulDataLoader"
        else:
            cause = f"{type(self._loader).__name__} has its own __iter__"
            hint = "give Batches a plain DataLoader, and do the extra work on each batch"
        log.warning("Batches is replaying %d batches of epoch %d: %s\nhint: %s", at.batch, at.epoch, cause, hint)


class _SeededEpochs(StandIn, data.IterableDataset[Any]):
    """Starts each epoch in a worker as a new worker would, so that a replay matches persistent workers too."""

    at: Position

    def __init__(self, dataset: Any, loader: data.DataLoader[Any]) -> None:
        self.dataset, self._is_persistent = dataset, loader.persistent_workers
        self._has_worker_init = loader.worker_init_fn is not None
        self._parts: parts.Parts | None = None
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        info = data.get_worker_info()
        key = b"worker", self.at.seed, self.at.epoch, info.id if info else 0
        seed_streams(key)
        if self._is_persistent:
            # A resume starts new workers, so an epoch must not depend on what the one before has left in these.
            if self._parts and (counter := self._parts.changed_state()):
                warn_once(self._warned, f"{counter} changes in persistent workers, which are not saved", UNSAVED_HINT)
            # Workers that split one shuffled list between them must all draw alike, unless the script seeds each.
            generators = reach.generators_in(reach.walk({"dataset": self.dataset}))
            parts.seed_each(generators, key if self._has_worker_init else (*key[:3], 0))
        _set_epoch(self.dataset, self.at.epoch)
        self._parts = parts.Parts({"dataset": self.dataset}) if self._is_persistent else None
        self.at.epoch += 1
        samples: Iterator[Any] = iter(self.dataset)
        return samples


class _WatchingStreams:
    """Collates in a worker, and warns if the worker draws from a global stream. Its loader's state lacks those."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self._streams: list[Any] = []

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if len(self._streams) < 2:
            self._streams.append(global_states())
            if self._streams[0] != self._streams[-1]:
                cause = "the workers draw from global random streams, which the loader's state leaves out"
                warn_once(set(), cause, "draw from a generator that is in the dataset's state_dict")
        return batch


def _state_owner(loader: data.DataLoader[Any]) -> tuple[str, Any]:
    """Returns the object whose state says where the stream is, if there is one, and the key to save that under."""
    # A loader of Accelerate reads a batch ahead, and has a state only if it wraps a stateful one.
    is_prepared = objects.library_of(loader) == "accelerate" or hasattr(loader, "_unfollowed")
    if is_prepared and not getattr(loader, "use_stateful_dataloader", False):
        return "", None
    if isinstance(loader.dataset, data.IterableDataset) and not reach.why_state_is_incomplete(loader.dataset):
        if _has_state(loader):
            return "loader_state", loader
        # Workers advance their own copies of the dataset, never this one.
        if loader.num_workers == 0 and _has_state(loader.dataset):
            return "dataset_state", loader.dataset
    return "", None


def _has_state(owner: object) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def _set_epoch(dataset: object, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
