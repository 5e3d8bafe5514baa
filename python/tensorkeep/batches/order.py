"""The order of an epoch: a sampler, drawn so that the same seed gives the same indices."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from numbers import Number
from typing import Any, Self

from .parts import Parts, moved_since, states_of
from .seeds import Key, Streams, seeded_like

# Batches drawn per seeding. Saved runs depend on it: a sampler may use the global streams as it goes.
BLOCK = 64

# What to fetch: the key to seed from, and the indices.
Task = tuple[Key, Any]


class Samplers:
    """A sampler and those nested in it. Inside `with`, their `generator` attributes are the epoch's own."""

    def __init__(self, outermost: object, seed: int, epoch: int) -> None:
        self._epoch = epoch
        self._samplers = _nested(outermost)
        self._generators = {
            depth: seeded
            for depth, sampler in enumerate(self._samplers)
            if (seeded := seeded_like(getattr(sampler, "generator", None), (b"generator", seed, epoch, depth)))
        }

    def set_epoch(self) -> None:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)

    def _swap(self, *_: object) -> None:
        for depth, generator in self._generators.items():
            sampler = self._samplers[depth]
            self._generators[depth], sampler.generator = sampler.generator, generator

    __enter__ = __exit__ = _swap


class Order:
    """The tasks of one epoch. The sampler may be endless, so it is drawn a block at a time."""

    def __init__(self, sampler: Iterable[Any], parts: Parts, streams: Streams, seed: int, epoch: int) -> None:
        self._parts, self._streams, self._seed, self._epoch = parts, streams, seed, epoch
        self._samplers = Samplers(sampler, seed, epoch)
        self._indices = _indices(sampler, self._samplers)
        self._waiting: deque[Task] = deque()
        self._drawn = 0
        self._complete = False
        self._first_block = self._draw()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Task:
        # One task ahead, so that the last is known to be the last.
        if len(self._waiting) < 2 and not self._complete:
            self._draw()
        if not self._waiting:
            raise StopIteration
        return self._waiting.popleft()

    def skip(self, batches: int) -> None:
        deque(islice(self, batches), maxlen=0)

    def ends_by(self, batch: int) -> bool:
        """Tells whether the epoch has at most `batch` batches, once that many were taken or skipped."""
        return self._complete and self._drawn <= batch

    def drawn_by_others(self) -> dict[str, Any]:
        """The states of the samplers' generators that the dataset or the loop has drawn from since the last block."""
        return moved_since(self._generators, self._after_last_draw)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first block."""
        return hashlib.blake2b(_spell(self._first_block).encode(), digest_size=8).hexdigest()

    def _draw(self) -> list[Any]:
        seed, epoch, first = self._seed, self._epoch, self._drawn
        with self._parts.noting_own_changes(), self._samplers:
            block: list[Any] = self._streams.call((b"order", seed, epoch, first), list, islice(self._indices, BLOCK))
        self._generators = self._parts.generators()
        self._after_last_draw = states_of(self._generators)
        self._waiting.extend(((b"fetch", seed, epoch, batch), indices) for batch, indices in enumerate(block, first))
        self._drawn += len(block)
        self._complete = len(block) < BLOCK
        return block


def _indices(sampler: Iterable[Any], samplers: Samplers) -> Iterator[Any]:
    samplers.set_epoch()
    for indices in sampler:
        # Some batch samplers refill one list.
        yield indices.copy() if isinstance(indices, list) else indices


def sampler_parts(sampler: object, dataset: object) -> Parts:
    """The state of the samplers, apart from what each epoch gives them anew."""
    nested = _nested(sampler)
    return Parts({"sampler": sampler}, [dataset, *(getattr(one, "generator", None) for one in nested)])


def _nested(outermost: object) -> list[Any]:
    found = [outermost]
    for sampler in found:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(sampler, name, None)
            if inner is not None and not any(inner is other for other in found):
                found.append(inner)
    return found


def _spell(indices: Any) -> str:
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if isinstance(indices, list | tuple | range):
        return f"[{','.join(map(_spell, indices))}]"
    # Any other object's text may hold its address.
    return ascii(indices) if isinstance(indices, int | str | Number) else "?"
